"""OpenAI's routes, with TabbyAPI's additions.

This package is a plugin like the other protocols, and imports only `tabby_core.api`. It lives in the core because it
always loads, whatever `--plugins` names.
"""

import time
from functools import partial

from tabby_core.api import Route, Services, hookimpl
from tabby_core.openai.chat import complete_chat
from tabby_core.openai.chat_request import ChatRequest
from tabby_core.openai.completions import CompletionRequest, complete_text
from tabby_core.openai.model_list import list_models, retrieve_model
from tabby_core.openai.opencode import OpencodeCompaction


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    created = int(time.time())
    chat = partial(complete_chat, services, opencode=OpencodeCompaction(services.models))
    return [
        Route("POST", "/v1/chat/completions", chat, "user", ChatRequest),
        Route("POST", "/v1/completions", partial(complete_text, services), "user", CompletionRequest),
        Route("GET", "/v1/models", partial(list_models, services.models, created), "user"),
        Route("GET", "/v1/models/{id:path}", partial(retrieve_model, services.models, created), "user"),
    ]

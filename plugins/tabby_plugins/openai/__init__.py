"""OpenAI's routes, with TabbyAPI's and llama-server's additions."""

from functools import partial

from tabby_core.api import Route, Services, hookimpl
from tabby_plugins.openai import tokens
from tabby_plugins.openai.chat import complete_chat
from tabby_plugins.openai.chat_request import ChatRequest
from tabby_plugins.openai.completions import CompletionRequest, complete_text
from tabby_plugins.openai.model_list import list_models, retrieve_model
from tabby_plugins.openai.opencode import OpencodeCompaction


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    chat = partial(complete_chat, services, opencode=OpencodeCompaction(services.models))
    return [
        Route("POST", "/v1/chat/completions", chat, "user", ChatRequest),
        Route("POST", "/v1/completions", partial(complete_text, services), "user", CompletionRequest),
        Route("GET", "/v1/models", partial(list_models, services.models), "user"),
        Route("GET", "/v1/models/{id:path}", partial(retrieve_model, services.models), "user"),
        Route("POST", "/tokenize", partial(tokens.tokenize, services), "user", tokens.TokenizeRequest),
        Route("POST", "/detokenize", partial(tokens.detokenize, services), "user", tokens.DetokenizeRequest),
        Route("POST", "/apply-template", partial(tokens.apply_template, services), "user", ChatRequest),
    ]

"""OpenAI's routes, with TabbyAPI's additions.

This package is a plugin like the other protocols, and imports only `tabby_core.api`. It lives in the core because it
always loads, whatever `--plugins` names.
"""

import time
from functools import partial

from tabby_core.api import ApiError, HttpRequest, JsonObject, Route, Services, hookimpl
from tabby_core.openai.chat import complete_chat
from tabby_core.openai.chat_request import ChatRequest
from tabby_core.openai.completions import CompletionRequest, complete_text


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    created = int(time.time())
    return [
        Route("POST", "/v1/chat/completions", partial(complete_chat, services), "user", ChatRequest),
        Route("POST", "/v1/completions", partial(complete_text, services), "user", CompletionRequest),
        Route("GET", "/v1/models", partial(_list_models, services, created), "user"),
        Route("GET", "/v1/models/{id:path}", partial(_retrieve_model, services, created), "user"),
    ]


async def _list_models(services: Services, created: int, _request: HttpRequest) -> JsonObject:
    return {"object": "list", "data": _model_cards(services, created)}


async def _retrieve_model(services: Services, created: int, request: HttpRequest) -> JsonObject:
    name = request.path_params["id"]
    for card in _model_cards(services, created):
        if card["id"] == name:
            return card
    raise ApiError(
        f"there is no model {name!r:.200}: see /v1/models", status=404, code="model_not_found", param="model"
    )


def _model_cards(services: Services, created: int) -> list[JsonObject]:
    return [
        {"id": name, "object": "model", "created": created, "owned_by": "tabby-core"}
        | ({"max_model_len": length, "context_length": length} if length else {})
        for name, length in services.models.served().items()
    ]

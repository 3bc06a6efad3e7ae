"""OpenAI's routes, with TabbyAPI's additions."""

import time
from functools import partial

from tabby_core.api import ApiError, HttpRequest, JsonObject, Route
from tabby_core.http.openai.chat import complete_chat
from tabby_core.http.openai.chat_request import ChatRequest
from tabby_core.http.openai.completions import CompletionRequest, complete_text
from tabby_core.services import ServerServices


def openai_routes(services: ServerServices) -> list[Route]:
    created = int(time.time())
    return [
        Route("POST", "/v1/chat/completions", partial(complete_chat, services), "user", ChatRequest),
        Route("POST", "/v1/completions", partial(complete_text, services), "user", CompletionRequest),
        Route("GET", "/v1/models", partial(_list_models, services, created), "user"),
        Route("GET", "/v1/models/{id:path}", partial(_retrieve_model, services, created), "user"),
    ]


async def _list_models(services: ServerServices, created: int, _request: HttpRequest) -> JsonObject:
    return {"object": "list", "data": _model_cards(services, created)}


async def _retrieve_model(services: ServerServices, created: int, request: HttpRequest) -> JsonObject:
    name = request.path_params["id"]
    for card in _model_cards(services, created):
        if card["id"] == name:
            return card
    raise ApiError(
        f"there is no model {name!r:.200}: see /v1/models", status=404, code="model_not_found", param="model"
    )


def _model_cards(services: ServerServices, created: int) -> list[JsonObject]:
    registry, loading = services.registry, services.config.loading
    lengths = {model.name: model.engine.context_length for model in registry.loaded()}
    first = next(iter(lengths.values()), None)
    lengths |= dict.fromkeys(registry.on_demand())
    if loading.use_dummy_models:
        lengths |= {name: first for name in loading.dummy_model_names if name not in lengths}
    return [
        {"id": name, "object": "model", "created": created, "owned_by": "tabby-core"}
        | ({"max_model_len": length, "context_length": length} if length else {})
        for name, length in lengths.items()
    ]

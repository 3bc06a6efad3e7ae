"""Routes that identify the server, report a key's permissions, and answer for TabbyAPI features that it lacks."""

from functools import partial
from importlib import metadata

from tabby_core.api import ApiError, HttpRequest, JsonObject, Route

# Front ends fetch these lists when they connect, and give up on an error, so the routes return empty lists.
_ALWAYS_EMPTY = ("/v1/lora", "/v1/loras", "/v1/lora/list", "/v1/model/embedding/list")
_REFUSED = {
    "/v1/download": "this server does not download on request: put the model in model_dir, or its hub id in config.yml",
    "/v1/lora/load": "LoRA is not supported: merge the adapter into the model",
    "/v1/model/embedding/load": "embedding models are not supported",
}


def service_routes() -> list[Route]:
    return [
        Route("GET", "/.well-known/serviceinfo", _service_info, "user"),
        Route("GET", "/v1/auth/permission", _permission, "user"),
        *(Route("GET", path, _empty_list, "user") for path in _ALWAYS_EMPTY),
        *(Route("POST", path, partial(_refuse, reason), "admin") for path, reason in _REFUSED.items()),
    ]


async def _service_info(_request: HttpRequest) -> JsonObject:
    return {
        "version": 0.1,  # the version of this document's schema, not of the server
        "software": {"name": "tabby-core", "version": metadata.version("tabby-core")},
        "api": {"openai": {"name": "OpenAI API", "relative_url": "/v1", "version": 1}},
    }


async def _permission(request: HttpRequest) -> JsonObject:
    return {"permission": "admin" if request.access == "admin" else "api"}


async def _empty_list(_request: HttpRequest) -> JsonObject:
    return {"object": "list", "data": []}


async def _refuse(reason: str, _request: HttpRequest) -> None:
    raise ApiError(reason, code="not_supported")

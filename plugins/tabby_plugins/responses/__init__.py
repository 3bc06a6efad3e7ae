"""OpenAI's Responses API: POST /v1/responses, and the routes that fetch, list and delete what it has stored."""

from contextlib import AbstractAsyncContextManager
from functools import partial
from weakref import WeakValueDictionary

from msgspec import Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, Route, Services, hookimpl, openai_error, unsupported_field
from tabby_plugins.common.fields import NO_COMPACTION
from tabby_plugins.responses import stored
from tabby_plugins.responses.request import ResponsesRequest
from tabby_plugins.responses.responder import Responder
from tabby_plugins.responses.settings import StoreSettings
from tabby_plugins.responses.store import ResponseStore

_FIELD_NAMES = {"messages": "input", "logprobs": "top_logprobs"}
# A process may run several servers. Each store is kept alive only by its server's routes and lifespan, and is found by
# the id of that server's config, which the store refers to. A key that was a reference would keep the server in memory.
_stores: WeakValueDictionary[int, ResponseStore] = WeakValueDictionary()


@hookimpl
def tabby_config_sections() -> dict[str, type[Struct]]:
    return {"response_store": StoreSettings}


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    store = _store_of(services)
    responder = Responder(services, store)
    return [
        Route("POST", "/v1/responses", responder.respond, "user", ResponsesRequest, _error),
        Route("POST", "/v1/responses/input_tokens", responder.count_input_tokens, "user", ResponsesRequest, _error),
        Route("POST", "/v1/responses/compact", _refuse_to_compact, "user"),
        Route("GET", "/v1/responses/{id}", partial(stored.retrieve, store), "user"),
        Route("DELETE", "/v1/responses/{id}", partial(stored.delete, store), "user"),
        Route("GET", "/v1/responses/{id}/input_items", partial(stored.list_input_items, store), "user"),
    ]


@hookimpl
def tabby_lifespans(services: Services) -> list[AbstractAsyncContextManager[object]]:
    return [_store_of(services).lifespan()]


async def _refuse_to_compact(_request: HttpRequest) -> None:
    raise unsupported_field("/v1/responses/compact", NO_COMPACTION)


def _store_of(services: Services) -> ResponseStore:
    """Return the one store that a server's routes and its lifespan share."""
    config = services.config
    return _stores.get(id(config)) or _stores.setdefault(id(config), ResponseStore(config))


def _error(error: ApiError) -> JsonObject:
    """Return an error in OpenAI's shape. The core names fields as in chat completions, so `param` is translated."""
    if error.param not in _FIELD_NAMES:
        return openai_error(error)
    return openai_error(ApiError(error.message, status=error.status, code=error.code, param=_FIELD_NAMES[error.param]))

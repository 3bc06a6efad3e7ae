"""HTTP routes. The core enforces access and limits, and cancels a handler whose client leaves."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tabby_core.api.errors import ApiError
from tabby_core.api.requests import JsonObject

Access = Literal["public", "user", "admin"]

_encode = msgspec.json.Encoder().encode


class HttpRequest(Struct, frozen=True):
    body: Any  # an instance of the route's `body` type, or None
    query: Mapping[str, str]
    headers: Mapping[str, str]  # names in lower case
    access: Access  # what the caller's key allows
    path_params: Mapping[str, str] = {}  # the values of {id} and {id:path} in the route's path


class Response(Struct, frozen=True):
    body: bytes = b""
    status: int = 200
    media_type: str = "application/json"
    headers: Mapping[str, str] = {}


class EventStream(Struct, frozen=True):
    """Server-sent events, each framed by `sse`. The core adds keep-alive comments."""

    events: AsyncGenerator[bytes, None]


def sse(data: object, event: str | None = None) -> bytes:
    """Frame one server-sent event whose data is JSON."""
    frame = b"data: %b\n\n" % _encode(data)
    return b"event: %b\n%b" % (event.encode(), frame) if event else frame


def openai_error(error: ApiError) -> JsonObject:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class Route(Struct, frozen=True):
    """A handler returns a `Response`, an `EventStream` or anything that is JSON, or raises `ApiError`."""

    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str
    handler: Callable[[HttpRequest], Awaitable[object]]
    access: Access = "admin"
    body: Any = None  # the type that msgspec decodes the JSON body to; a mismatch is a 400 that names the field
    error_shape: Callable[[ApiError], object] = openai_error
    claims: frozenset[str] = frozenset()  # to share a path: take the bodies that have one of these keys, not null

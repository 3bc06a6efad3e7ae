"""The types with which a plugin adds HTTP routes.

The core checks the caller's key, enforces the limits on requests, and cancels a handler whose client disconnects.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tabby_core.api.errors import ApiError
from tabby_core.api.requests import JsonObject

Access = Literal["public", "user", "admin"]

_encode = msgspec.json.Encoder().encode
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


class HttpRequest(Struct, frozen=True):
    """One HTTP request, which the core has authorised and decoded, as a route's handler receives it."""

    body: Any  # an instance of the route's `body` type, or None
    query: Mapping[str, str]
    headers: Mapping[str, str]  # the names are in lower case
    access: Access  # the level of access that the caller's key gives
    path_params: Mapping[str, str] = {}  # the values of {id} and {id:path} in the route's path
    request_id: str = ""  # the response's x-request-id
    # A hash of the caller's key, which stays the same across restarts. It is empty if keys are off.
    key_id: str = ""
    key_name: str = ""  # the name that the operator gave that key, if any
    # A hash of the API key and the body's `cache_salt`. A plugin that caches a client's text adds it to its cache keys.
    cache_scope: str = ""


class Response(Struct, frozen=True):
    """A whole HTTP response, for a handler that needs to set the status, the media type or headers."""

    body: bytes = b""
    status: int = 200
    media_type: str = "application/json"
    headers: Mapping[str, str] = {}


class EventStream(Struct, frozen=True):
    """A response of server-sent events. Encode each event with `sse`. The core adds keep-alive comments."""

    events: AsyncGenerator[bytes, None]
    json_lines: bool = False  # if true, it is lines of JSON from `json_line`, without keep-alive comments


def sse(data: object, event: str | None = None) -> bytes:
    """Return the bytes of one server-sent event, with `data` as JSON and `event` as its optional name."""
    frame = b"data: %b\n\n" % _encode(data)
    return b"event: %b\n%b" % (event.encode(), frame) if event else frame


def json_line(data: object) -> bytes:
    """Return one line of JSON. Unicode's other line breaks are escaped, because some clients split lines at them."""
    line = _encode(data)
    for line_break, escape in _LINE_BREAKS:
        line = line.replace(line_break, escape)
    return line + b"\n"


def openai_error(error: ApiError) -> JsonObject:
    """Return the body of an error response in OpenAI's shape."""
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class Route(Struct, frozen=True):
    """One HTTP route. A plugin returns these from `tabby_routes`.

    The handler runs on the event loop, so it must not block. It returns a `Response`, an `EventStream` or any value
    that can be encoded as JSON, or it raises `ApiError`.
    """

    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str  # a segment may be {id}; the last may be {id:path}, which also matches slashes
    handler: Callable[[HttpRequest], Awaitable[object]]
    access: Access = "admin"  # the level of access that the caller needs
    body: Any = None  # the type to which msgspec decodes the JSON body; a mismatch is a 400 that names the field
    error_shape: Callable[[ApiError], object] = openai_error  # returns the JSON body for an error
    # Several routes may share a method and a path. This one gets the requests whose JSON body has a non-null value for
    # one of these keys.
    claims: frozenset[str] = frozenset()
    gives_way: bool = False  # if true, it is left out when another plugin has the same route, instead of clashing

"""Writes responses, errors and event streams."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import aclosing

import msgspec
from litestar.types import Send

from tabby_core.api import ApiError, EventStream, Response, Route, json_line, sse
from tabby_core.runtime.request_context import note_error

logger = logging.getLogger(__name__)

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_JSON_LINES_HEADERS = {"content-type": "application/x-ndjson"}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def _as_api_error(error: Exception, route: Route) -> ApiError:
    """Return the error that the client gets, and note it for the log. Any other exception becomes a 500."""
    if not isinstance(error, ApiError):
        logger.error("%s %s failed", route.method, route.path, exc_info=error)
        message = f"{route.path} failed with {type(error).__name__}; the server's log has the details"
        error = ApiError(message, status=500, code="internal_error")
    note_error(error)
    return error


def error_response(error: Exception, route: Route, methods: Sequence[str] = ()) -> Response:
    """Return the error in the shape of the route's API. A 405 lists `methods`, which are those of its path."""
    error = _as_api_error(error, route)
    headers = {"allow": ", ".join(methods)} if error.status == 405 else _ERROR_HEADERS.get(error.status, {})
    return Response(msgspec.json.encode(route.error_shape(error)), error.status, headers=headers)


async def send_response(send: Send, response: Response) -> None:
    headers = {"content-type": response.media_type, "content-length": str(len(response.body)), **response.headers}
    await _start(send, response.status, headers)
    await _end(send, response.body)


async def send_events(send: Send, stream: EventStream, route: Route, ping_interval: float) -> None:
    """Send the stream, with a comment whenever it has been silent for a while. An error is its last event."""
    frames_sent = 0
    is_sending = False

    async def keep_alive() -> None:
        while ping_interval and not stream.json_lines:
            frames_before = frames_sent
            await asyncio.sleep(ping_interval / 2)
            if frames_sent == frames_before and not is_sending:
                await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})

    await _start_stream(send, stream)
    last_frame = b""
    keeper = asyncio.create_task(keep_alive())
    try:
        async with aclosing(stream.events) as events:
            async for frame in events:
                is_sending = True
                await send({"type": "http.response.body", "body": frame, "more_body": True})
                is_sending = False
                frames_sent += 1
    except Exception as error:
        last_frame = _error_event(error, route, stream)
    finally:
        keeper.cancel()
    await _end(send, last_frame)


async def send_stream_head(send: Send, stream: EventStream) -> None:
    """Answer a HEAD request with the stream's headers. The stream is not read, since it may never end."""
    await stream.events.aclose()
    await _start_stream(send, stream)
    await _end(send, b"")


async def send_shutdown_error(send: Send, route: Route, stream: EventStream | None) -> None:
    if stream:
        await _end(send, _error_event(shutdown_error(), route, stream))
    else:
        await send_response(send, error_response(shutdown_error(), route))


def shutdown_error() -> ApiError:
    return ApiError("the server is shutting down: send the request again later", status=503, code="shutting_down")


def _error_event(error: Exception, route: Route, stream: EventStream) -> bytes:
    body = route.error_shape(_as_api_error(error, route))
    if stream.json_lines:
        return json_line(body)
    # A protocol whose errors have a `type` names its events after their types, and its SDK skips an event with no name.
    return sse(body, "error" if isinstance(body, dict) and body.get("type") == "error" else None)


async def _start_stream(send: Send, stream: EventStream) -> None:
    await _start(send, 200, _STREAM_HEADERS | (_JSON_LINES_HEADERS if stream.json_lines else {}))


async def _start(send: Send, status: int, headers: Mapping[str, str]) -> None:
    encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})


async def _end(send: Send, body: bytes) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": False})

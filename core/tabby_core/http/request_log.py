"""Gives each response its request's id, and logs each request that is refused or fails."""

import logging
import time
from collections.abc import Awaitable, Iterable
from typing import Any

from litestar.types import ASGIApp, Message, Receive, Scope, Send

from tabby_core.runtime.request_context import RequestContext, current_request

logger = logging.getLogger(__name__)

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's SDKs read the first, and Anthropic's the second

_CONTEXT = "tabby_core.context"
_LONGEST_PATH = 200
_LONGEST_REASON = 1000
_LEVELS_BY_EVENT = {"served": logging.INFO, "refused": logging.WARNING, "failed": logging.ERROR}


def context_of(scope: Any) -> RequestContext:
    """Return the context of the request that has this ASGI scope. It is made on the first call."""
    if _CONTEXT not in scope:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope.get("headers", ())}
        scope[_CONTEXT] = RequestContext(headers)
    context: RequestContext = scope[_CONTEXT]
    return context


async def serve_and_log(app: ASGIApp, scope: Scope, receive: Receive, send: Send, *, logs_all: bool) -> None:
    """Have the app serve one request, with its context set and its id in the response. Then log the outcome."""
    context = context_of(scope)
    current_request.set(context)
    status = 0  # none has been sent
    error_body = b""

    def pass_on(message: Message) -> Awaitable[None]:
        """This is no coroutine of its own, since each token of a stream passes through it."""
        nonlocal status, error_body
        if status == 200:
            return send(message)
        if message["type"] == "http.response.start":
            status = message["status"]
            message["headers"] = _with_added_headers(message.get("headers", ()), context)
        elif message["type"] == "http.response.body" and status >= 400:
            error_body = error_body or message["body"][: 4 * _LONGEST_REASON]  # a character has up to 4 bytes
        return send(message)

    try:
        await app(scope, receive, pass_on)
    finally:
        # A 503 from /health answers the question that was asked, and supervisors ask it often.
        is_health_report = status == 503 and scope["path"] == "/health"
        has_failed = context.error or (status >= 400 and not is_health_report)
        if context.is_open and (has_failed or logs_all):
            log_outcome(scope, status, error_body.decode(errors="replace"))
        context.is_open = False


def _with_added_headers(given: Iterable[tuple[bytes, bytes]], context: RequestContext) -> list[tuple[bytes, bytes]]:
    headers = [(name, value) for name, value in given if name.lower().decode() not in ID_HEADERS]
    headers += [(name.encode(), context.id.encode()) for name in ID_HEADERS]
    if context.omitted_images:
        headers.append((b"x-omitted-images", b"%d" % context.omitted_images))
    return headers


def log_outcome(scope: Any, status: int, body: str = "") -> None:
    """Log a request's one closing line. `body` is the reason for a status that came without an `ApiError`."""
    context = context_of(scope)
    error = context.error
    seconds = time.monotonic() - context.started
    # The query is left out, because some clients put their key in it.
    path = context.without_keys(scope.get("path", ""))[:_LONGEST_PATH]
    reason = context.without_keys(error.message if error else body)[:_LONGEST_REASON]
    client, _port = scope.get("client") or ("", 0)
    code = error.code if error else None
    fields = {"method": scope.get("method"), "path": path, "client": client, "status": status, "seconds": seconds}
    because = f" {code}: {reason}" if code else f": {reason}"
    if status >= 400:
        event = "refused" if status < 500 else "failed"
        outcome = f"{status}{because}"
    elif error:  # a stream began well, and then broke off
        event = "refused" if error.status < 500 else "failed"
        outcome = f"{status}, and then {error.status}{because}"
    else:
        event = "served"
        outcome = f"{status or 'the client left'} after {seconds:.2f} s"
    request = f"{scope['method']} {path}" if path else "A request"
    extra = context.log_fields() | fields | {"event": event, "code": code, "reason": reason or None}
    logger.log(_LEVELS_BY_EVENT[event], "%s from %s: %s", request, client, outcome, extra=extra)

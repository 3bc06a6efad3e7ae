"""Bounds what one client's connection may cost: the size of its headers, and how long it may send or read slowly."""

import asyncio
import logging
import socket
import struct
from contextlib import suppress
from http import HTTPStatus
from typing import Any, ClassVar

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tabby_core.api import ApiError, openai_error
from tabby_core.config.layers import Configuration
from tabby_core.config.settings import Limits
from tabby_core.http.request_log import context_of, log_outcome

logger = logging.getLogger(__name__)

SLOWEST_BYTES_PER_SECOND = 10_000  # an upload gets more time for each byte that has arrived
SECONDS_AFTER_REFUSAL = 5  # a client that is still sending gets this long to finish, and so to read the refusal

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER is on, with a time of 0 seconds


def connection_class(config: Configuration) -> type[HttpToolsProtocol]:
    logging.getLogger("uvicorn.error").addFilter(_is_not_logged_here)
    return type("LimitedConnection", (_LimitedConnection,), {"server_config": config})


def _is_not_logged_here(record: logging.LogRecord) -> bool:
    """Drop uvicorn's own line about invalid HTTP, because `_refuse` logs that."""
    return record.msg != "Invalid HTTP request received."


class _LimitedConnection(HttpToolsProtocol):
    """In uvicorn's base class, `cycle` is the latest request and its response, and `pipeline` has those that wait."""

    server_config: ClassVar[Configuration]

    _has_begun = False  # a request has begun to arrive, so `scope` is its own
    _in_body = False
    _header_bytes = 0
    _received_bytes = 0  # of the present request, with its headers
    _request_began = 0.0
    _read_timer: asyncio.TimerHandle | None = None  # is set while a request is awaited or arriving
    _write_timer: asyncio.TimerHandle | None = None  # runs while the client is not reading

    @property
    def limits(self) -> Limits:
        return self.server_config.limits

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so any byte that the client has not taken starts the write timer
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._read_timer, self._write_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._read_timer is None:
            self._await_request()
        # The data is parsed in steps, because it may hold the end of the headers and then a large body.
        limit = self.limits.max_header_bytes
        unparsed = memoryview(data)
        while unparsed and not self.transport.is_closing():
            step = unparsed if self._in_body else unparsed[: limit - self._header_bytes]
            unparsed = unparsed[len(step) :]
            self._received_bytes += len(step)
            self._header_bytes += len(step)  # the callbacks below reset it
            super().data_received(step)  # type: ignore[arg-type]
            if self._header_bytes >= limit:
                self._refuse(431, f"the headers are over {limit} bytes (limits.max_header_bytes)")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._has_begun = True
        if self._read_timer is None:
            self._await_request()

    def on_headers_complete(self) -> None:
        self._in_body = True
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0  # headers may also follow a chunked body
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._has_begun = False
        self._in_body = False
        self._header_bytes = 0
        self._set_read_timer(None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        # The response has ended while the body is still arriving, as after a refusal.
        if self._in_body and not self.pipeline:
            self._set_read_timer(self.loop.call_later(SECONDS_AFTER_REFUSAL, self._drop))
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP; a client that speaks HTTPS needs a proxy in front")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _await_request(self) -> None:
        self._request_began = self.loop.time()
        self._received_bytes = 0
        self._set_read_timer(self.loop.call_later(self.limits.max_request_seconds, self._check_upload))

    def _set_read_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = timer

    def _check_upload(self) -> None:
        """When the read timer fires, refuse a request that is overdue, or else set the timer again."""
        seconds = self.limits.max_request_seconds
        earned_seconds = min(self._received_bytes, self.limits.max_body_bytes) / SLOWEST_BYTES_PER_SECOND
        seconds_left = self._request_began + seconds + earned_seconds - self.loop.time()
        is_answering = self.pipeline or (self.cycle and not self._in_body and not self.cycle.response_complete)
        if is_answering:  # the server is not reading, since an earlier request on this connection is still open
            self._await_request()
        elif seconds_left > 0:
            self._set_read_timer(self.loop.call_later(seconds_left + 0.01, self._check_upload))
        else:
            self._refuse(408, f"the request did not arrive within {seconds:g} s (limits.max_request_seconds)")

    def _watch_reader(self) -> None:
        """Drop the client unless it takes some of the unsent bytes within each period of the limit."""
        unsent = self.transport.get_write_buffer_size()

        def check() -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._watch_reader()
            else:
                message = "Dropped a client that has stopped reading (limits.max_client_silence_seconds)"
                logger.warning(message, extra=context_of(self.cycle.scope).log_fields() if self.cycle else None)
                self._drop()

        self._write_timer = self.loop.call_later(self.limits.max_client_silence_seconds, check)

    def _refuse(self, status: int, message: str) -> None:
        """Close the connection. First send and log the error, unless the client sent nothing or has a response."""
        is_in_response = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        scope: Any = self.scope if self._has_begun else {"client": self.client}
        context = context_of(scope)
        can_answer = not is_in_response and context.is_open and not self.transport.is_closing()
        if self._received_bytes and can_answer:
            context.error = ApiError(message, status=status)
            log_outcome(scope, status)
            context.is_open = False  # the app may be waiting for the body, and must not log the request again
            body = msgspec.json.encode(openai_error(context.error))
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            head += f"x-request-id: {context.id}\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.close()

    def _drop(self) -> None:
        """Close the socket and discard what is unsent, for which an ordinary close would wait."""
        with suppress(OSError):
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()

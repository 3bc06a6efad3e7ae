"""Bounds what one client's connection may cost: the size of its headers, and how long it may send or read slowly."""

import asyncio
import logging
import socket
import struct
from contextlib import suppress
from http import HTTPStatus
from typing import ClassVar

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tabby_core.api import ApiError, openai_error
from tabby_core.config.settings import Limits

logger = logging.getLogger(__name__)

SLOWEST_BYTES_PER_SECOND = 10_000  # an upload gets more time for each byte that has arrived
SECONDS_AFTER_REFUSAL = 5  # a client that is still sending gets this long to finish, and so to read the refusal

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def connection_class(limits: Limits) -> type[HttpToolsProtocol]:
    """Return the class that uvicorn is to make for each connection."""
    return type("LimitedConnection", (_LimitedConnection,), {"limits": limits})


class _LimitedConnection(HttpToolsProtocol):
    limits: ClassVar[Limits]

    _in_body = False
    _header_bytes = 0
    _body_bytes = 0
    _request_began = 0.0
    _read_timer: asyncio.TimerHandle | None = None  # is set while a request is awaited or arriving
    _write_timer: asyncio.TimerHandle | None = None  # is set while the client is not reading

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
        limit, rest = self.limits.max_header_bytes, memoryview(data)
        while rest and not self.transport.is_closing():
            step = rest if self._in_body else rest[: limit - self._header_bytes]
            rest, self._body_bytes = rest[len(step) :], self._body_bytes + len(step)
            self._header_bytes += len(step)  # the callbacks below reset it
            super().data_received(step)  # type: ignore[arg-type]
            if self._header_bytes >= limit:
                self._refuse(431, f"the headers are over {limit} bytes (limits.max_header_bytes)")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._read_timer is None:
            self._await_request()

    def on_headers_complete(self) -> None:
        self._in_body, self._header_bytes = True, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0  # headers may also follow a chunked body
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body, self._header_bytes = False, 0
        self._set_read_timer(None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._in_body and not self.pipeline:
            self._set_read_timer(self.loop.call_later(SECONDS_AFTER_REFUSAL, self._drop))
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _await_request(self) -> None:
        self._request_began, self._body_bytes = self.loop.time(), 0
        self._set_read_timer(self.loop.call_later(self.limits.max_request_seconds, self._check_upload))

    def _set_read_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = timer

    def _check_upload(self) -> None:
        seconds = self.limits.max_request_seconds
        earned = min(self._body_bytes, self.limits.max_body_bytes) / SLOWEST_BYTES_PER_SECOND
        left = self._request_began + seconds + earned - self.loop.time()
        is_answering = self.pipeline or (self.cycle and not self._in_body and not self.cycle.response_complete)
        if is_answering:  # the server is not reading, since an earlier request on this connection is still open
            self._await_request()
        elif left > 0:
            self._set_read_timer(self.loop.call_later(left + 0.01, self._check_upload))
        else:
            self._refuse(408, f"the request did not arrive within {seconds:g} s (limits.max_request_seconds)")

    def _watch_reader(self) -> None:
        unsent = self.transport.get_write_buffer_size()

        def check() -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._watch_reader()
            else:
                logger.warning("Dropped a client that has stopped reading (limits.max_client_silence_seconds)")
                self._drop()

        self._write_timer = self.loop.call_later(self.limits.max_client_silence_seconds, check)

    def _refuse(self, status: int, message: str) -> None:
        is_in_response = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if self._body_bytes and not is_in_response:
            body = msgspec.json.encode(openai_error(ApiError(message, status=status)))
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.transport.close()

    def _drop(self) -> None:
        """Close the socket and discard what is unsent, for which an ordinary close would wait."""
        with suppress(OSError):
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()

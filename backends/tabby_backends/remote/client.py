"""Sends HTTP requests to a remote engine, and turns failures into errors that show neither its address nor its key."""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import TypeVar
from urllib.parse import SplitResult, quote, urlsplit

import aiohttp
import msgspec

from tabby_backends.remote.failures import DisconnectedError, read_refusal
from tabby_backends.remote.settings import RemoteSettings
from tabby_core.api import ApiError, EngineError, JsonObject, SetupError

T = TypeVar("T")

MAX_BODY_BYTES = 64 * 2**20  # of a whole answer, or of one event in a stream

_NO_SUCH_ROUTE = (404, 405, 501)
_SECONDS_BEFORE_RETRY = 0.1
_tls_context = cache(ssl.create_default_context)


class _Choice(msgspec.Struct):
    text: str


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Client:
    """The HTTP client for one engine. Each request has a session of its own, so any event loop may use the client."""

    def __init__(self, settings: RemoteSettings) -> None:
        url = _parse_url(settings.remote_url)
        self._settings = settings
        key = (settings.remote_api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise SetupError("remote_api_key must be one line of ASCII characters")
        self._tls = _tls_context() if url.scheme == "https" else True  # True is aiohttp's default
        self._origin = f"{url.scheme}://{url.netloc}"
        self._secrets = (key, url.netloc)
        path = quote(url.path, safe="/%:@").rstrip("/")
        # This is the path of OpenAI's routes. It is "/v1" for a URL with no path, or with "/v1/chat/completions".
        self.api = path.removesuffix("/completions").removesuffix("/chat") or "/v1"
        self.root = self.api.removesuffix("/v1")  # where the routes are that OpenAI does not have
        self.url = self._origin + self.api
        self._headers = {"User-Agent": "tabby-core", "Accept-Encoding": "identity", "Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    @asynccontextmanager
    async def request(
        self, path: str, body: JsonObject | None = None, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST the body, or GET without one. The block begins when the status is in, and its end disconnects."""
        settings = self._settings
        timeout = aiohttp.ClientTimeout(connect=settings.remote_connect_timeout, sock_read=settings.remote_read_timeout)
        method = "GET" if body is None else "POST"
        url = self._origin + path
        data = None if body is None else msgspec.json.encode(body)
        headers = {**self._headers, **(headers or {})}
        try:
            async with aiohttp.request(
                method, url, data=data, headers=headers, timeout=timeout, ssl=self._tls, allow_redirects=False
            ) as reply:
                yield reply
        except aiohttp.ClientError as error:
            raise _without_address(error, settings) from None

    async def fetch(self, path: str, shape: type[T], body: JsonObject | None = None) -> T | None:
        """Return a route's JSON answer, or None if the engine has no such route."""
        async with self.request(path, body) as response:
            answer = await read_body(response)
        if response.status in _NO_SUCH_ROUTE:
            return None
        if response.status != 200:
            raise self.refusal(answer, response.status)
        if not answer:  # the connection broke off, which `read_body` does not report
            raise DisconnectedError(f"The remote engine's answer to {path} is empty.")
        try:
            return msgspec.json.decode(answer, type=shape)
        except ValueError as error:
            raise EngineError(f"The remote engine's answer to {path} is not valid: {error}", status=502) from None

    async def serves(self, path: str, body: JsonObject) -> bool:
        """Return whether the engine has this route, whatever it makes of the body."""
        async with self.request(path, body) as response:
            return response.status not in _NO_SUCH_ROUTE

    async def complete(self, body: JsonObject) -> str:
        """Return the text of a completion that is not streamed, which is empty if the engine has no such route."""
        answer = await self.fetch(f"{self.api}/completions", _Completion, body)
        return "".join(choice.text for choice in answer.choices) if answer else ""

    async def tokenize(self, body: JsonObject) -> list[int] | None:
        answer = await self.fetch(f"{self.root}/tokenize", _Tokens, body)
        return answer.tokens if answer else None

    def refusal(self, body: bytes, status: int | None = None) -> ApiError:
        """Return the error that a response or an event stands for, without the secrets that it may quote."""
        return read_refusal(body.decode(errors="replace"), status, *self._secrets)


async def back_off(retries_so_far: int) -> None:
    await asyncio.sleep(_SECONDS_BEFORE_RETRY * 2**retries_so_far)


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    """Return as much of the body as arrives, up to a limit. The caller finds out whether it is whole."""
    body = bytearray()
    with suppress(aiohttp.ClientPayloadError):
        while len(body) <= MAX_BODY_BYTES and (data := await response.content.readany()):
            body += data
    return bytes(body)


def _without_address(error: aiohttp.ClientError, settings: RemoteSettings) -> EngineError:
    """Return our own words for an error, since those of aiohttp hold the engine's address."""
    match error:
        case aiohttp.ConnectionTimeoutError():
            message = f"The remote engine took no connection in {settings.remote_connect_timeout:g} s."
            return EngineError(message, status=504)
        case aiohttp.SocketTimeoutError():
            return EngineError(f"The remote engine sent nothing for {settings.remote_read_timeout:g} s.", status=504)
        case aiohttp.ClientConnectorCertificateError():
            cause = _cause(error.certificate_error)
        case aiohttp.ClientConnectorError():
            cause = _cause(error.os_error)
        case aiohttp.ClientResponseError():
            return EngineError("The remote engine's answer is not HTTP. Check remote_url.", status=502)
        case _:
            return DisconnectedError("The remote engine closed the connection before its answer ended.")
    return DisconnectedError(f"The remote engine cannot be reached: {cause}.", 503)


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, socket.gaierror):
        return "its host name is not known"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "no connection"


def _parse_url(text: str | None) -> SplitResult:
    """Return the checked URL. No error quotes it, since it may hold a password."""
    advice = "remote_url must be the engine's address, such as http://127.0.0.1:8000/v1"
    try:
        url = urlsplit((text or "").strip())
        # Reading a bad port raises `ValueError`, and so does encoding a bad host name.
        host = (url.hostname or "").encode("idna")
        valid = url.scheme in ("http", "https") and url.port != 0 and bool(host)
    except ValueError:
        valid = False
    if not valid or " " in url.netloc:
        raise SetupError(advice)
    if "@" in url.netloc or url.query:
        raise SetupError(f"{advice}, with no password or query; a key goes in remote_api_key")
    return url

"""Sends a command's requests to one server, with a key from that server's own file."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from tabby_core.api import Access, ApiError, JsonObject
from tabby_core.cli.servers.records import ServerRecord
from tabby_core.http.keys.file import keys_for

_SECONDS_TO_CONNECT = 5


class ServerClient:
    """A server that a command talks to. Every failure is an `ApiError`. No request goes through a proxy."""

    def __init__(self, record: ServerRecord) -> None:
        self.record = record
        self.url = record.url
        self.keys_file = Path(record.keys_file)

    def key(self, access: Access = "user") -> str | None:
        keys = keys_for(access, self.keys_file) if self.keys_file.exists() else []
        return keys[0].secret if keys else None

    async def get(self, path: str, access: Access = "user") -> Any:
        async with self._request("GET", path, access=access) as response:
            return await response.json()

    async def post(self, path: str, body: JsonObject) -> Any:
        async with self._request("POST", path, body) as response:
            return await response.json()

    async def events(self, path: str, body: JsonObject) -> AsyncGenerator[JsonObject, None]:
        """Yield the objects of a stream of server-sent events."""
        async with self._request("POST", path, body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = msgspec.json.decode(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise _error_in(event, 500)
                    yield event

    async def health(self) -> str | None:
        """Return "loading", "healthy" or "unhealthy", or None if no tabby-core answers. This sends no key."""
        timeout = aiohttp.ClientTimeout(total=_SECONDS_TO_CONNECT)
        try:
            async with aiohttp.request("GET", f"{self.url}/health", allow_redirects=False, timeout=timeout) as response:
                return msgspec.json.decode(await response.read(), type=_Health).status
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return None

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: JsonObject | None = None, access: Access = "user"
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Give a response that has succeeded. It may take any time, as a model may have to load."""
        headers = {"Authorization": f"Bearer {key}"} if (key := self.key(access)) else {}
        timeout = aiohttp.ClientTimeout(connect=_SECONDS_TO_CONNECT)
        try:
            async with aiohttp.request(
                method, self.url + path, json=body, headers=headers, allow_redirects=False, timeout=timeout
            ) as response:
                if response.status != 200:
                    raise self._refusal(await response.json(), response.status)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(f"the server at {self.url} does not answer: {error}", status=502) from None

    def _refusal(self, body: JsonObject, status: int) -> ApiError:
        error = _error_in(body, status)
        if status == 401 or error.code == "admin_key_required":
            message = f"the server at {self.url} takes no key from {self.keys_file} for this: {error.message}"
            return ApiError(message, status=status, code=error.code)
        return error


class _Health(msgspec.Struct):
    status: str
    issues: list[Any]  # it is required only so that another program's /health does not pass for ours


def _error_in(body: JsonObject, status: int) -> ApiError:
    error = body.get("error") or {}
    return ApiError(error.get("message") or f"the server answered {status}", status=status, code=error.get("code"))

"""Serves one path: admits the caller, decodes the body, and cancels the handler if the client leaves."""

import asyncio
import codecs
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from urllib.parse import parse_qsl

import msgspec
from litestar.types import Receive, Scope, Send

from tabby_core.api import Access, ApiError, EventStream, HttpRequest, Response, Route
from tabby_core.config.layers import Configuration
from tabby_core.generation.ownership import current_http_request, http_request_task
from tabby_core.http import body as bodies
from tabby_core.http.compression import decompressed
from tabby_core.http.keys.access import AccessCheck
from tabby_core.http.request_log import context_of
from tabby_core.http.sending import error_response, send_events, send_response, send_shutdown_error, send_stream_head
from tabby_core.plugins.route_paths import parameter_names
from tabby_core.runtime.cache_scope import scope_of
from tabby_core.runtime.surrogates import without_lone_surrogates
from tabby_core.runtime.threads import run_in_worker

logger = logging.getLogger(__name__)

_NULL = msgspec.Raw(b"null")
_LARGE_BODY = 2**19  # a body of more bytes is decoded on a worker thread


async def serve_path(
    routes: Sequence[Route], check: AccessCheck, config: Configuration, scope: Scope, receive: Receive, send: Send
) -> None:
    task = asyncio.current_task()
    assert task
    http_request_task.set(task)  # a generation that nobody closes ends with this task
    exchange = _Exchange(routes, check, config, scope)
    watcher = None
    result = None
    try:
        try:
            request = await exchange.request(receive)
            current_http_request.set(request)
            watcher = asyncio.create_task(_cancel_when_client_leaves(receive, task))
            result = await exchange.route.handler(request)
            if not isinstance(result, Response | EventStream):
                result = Response(msgspec.json.encode(result))
        except bodies.ClientLeftError:
            return
        except Exception as error:
            result = error_response(error, exchange.route, exchange.methods)
        if isinstance(result, EventStream) and scope.get("method") == "HEAD":
            await send_stream_head(send, result)
        elif isinstance(result, EventStream):
            await send_events(send, result, exchange.route, config.network.sse_ping_interval)
        else:
            await send_response(send, result)
    except asyncio.CancelledError:
        task.uncancel()
        client_has_left = watcher is not None and watcher.done()
        # Unless the client has left, only a shutdown cancels a request. A `Response` is already on its way.
        if not client_has_left and not isinstance(result, Response):
            with suppress(asyncio.CancelledError):
                await send_shutdown_error(send, exchange.route, result if isinstance(result, EventStream) else None)
    finally:
        if watcher:
            watcher.cancel()


class _Exchange:
    """Reads one request, and finds which of the path's routes it is for."""

    def __init__(self, routes: Sequence[Route], access_check: AccessCheck, config: Configuration, scope: Scope) -> None:
        self._scope = scope
        self._access_check = access_check
        self._config = config
        self._method = scope.get("method")
        self._cache_salt = ""
        route_method = "GET" if self._method == "HEAD" else self._method  # uvicorn leaves out the body
        self._routes = [route for route in routes if route.method == route_method]
        self.methods = sorted({route.method for route in routes})  # all that the path takes
        self.route = min(self._routes or routes, key=lambda route: len(route.claims))  # until the body says otherwise

    async def request(self, receive: Receive) -> HttpRequest:
        scope = self._scope
        context = context_of(scope)
        if not self._routes:
            message = f"{scope['path']} takes {' or '.join(self.methods)}, not {self._method}"
            raise ApiError(message, status=405, code="method_not_allowed")
        access = self._access_check.admit(context, self.route.access)
        takes_body = any(route.body is not None for route in self._routes)
        raw = await self._read_body(receive, context.headers, access) if takes_body else b""
        if self._config.logging.log_requests:
            logger.info("%s %s", self._method, context.without_keys(f"{scope['path']} {raw.decode(errors='replace')}"))
        body = None
        if takes_body:
            body = await run_in_worker(lambda: self._decode(raw)) if len(raw) > _LARGE_BODY else self._decode(raw)
        if self.route.claims:  # the body may have chosen another route, which may need more access
            access = self._access_check.admit(context, self.route.access)
        cache_owner = "" if self._config.limits.share_prompt_cache else context.key_id
        context.cache_scope = scope_of(cache_owner, self._cache_salt)
        return HttpRequest(
            body=body,
            query=dict(parse_qsl(scope["query_string"].decode(errors="replace"), keep_blank_values=True)),
            headers=context.headers,
            access=access,
            path_params=self._path_params(),
            request_id=context.id,
            key_id=context.key_id,
            key_name=context.key_name,
            cache_scope=context.cache_scope,
        )

    def _path_params(self) -> dict[str, str]:
        # Litestar knows the parameters as p0, p1 and so on, because routes of one path may differ in names.
        return {
            name: str(self._scope["path_params"][f"p{index}"]).removeprefix("/")
            for index, name in enumerate(parameter_names(self.route.path))
        }

    async def _read_body(self, receive: Receive, headers: Mapping[str, str], access: Access) -> bytes:
        """Read the body of a route that takes one. Any other body is dropped as it arrives."""
        setting = "max_keyless_body_bytes" if access == "public" else "max_body_bytes"
        limit = bodies.SizeLimit(setting, getattr(self._config.limits, setting))
        raw = await bodies.read_body(receive, headers, limit)
        encoding = headers.get("content-encoding")
        return await run_in_worker(lambda: decompressed(raw, encoding, limit)) if encoding else raw

    def _decode(self, raw: bytes) -> object:
        """Return the body as the route's type. On the way, read its `cache_salt`, and let its keys choose the route."""
        raw = without_lone_surrogates(raw.removeprefix(codecs.BOM_UTF8) or b"{}")
        bodies.check_depth(raw, self._config.limits.max_json_depth)
        self._cache_salt = bodies.cache_salt_in(raw)
        if len(self._routes) > 1:
            fields = bodies.decode(raw, dict[str, msgspec.Raw])
            given_keys = {key for key, value in fields.items() if value != _NULL}
            self.route = next((route for route in self._routes if route.claims & given_keys), self.route)
        return None if self.route.body is None else bodies.decode(raw, self.route.body)


async def _cancel_when_client_leaves(receive: Receive, task: asyncio.Task[object]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()

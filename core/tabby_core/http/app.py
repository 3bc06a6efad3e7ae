"""The Litestar app: the routes of the core and of the plugins, all behind the same access check."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from litestar import Litestar, Request, asgi
from litestar import Response as LitestarResponse
from litestar.config.cors import CORSConfig
from litestar.exceptions import HTTPException
from litestar.handlers import ASGIRouteHandler, HTTPRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send

from tabby_core.api import ApiError, HttpRequest, Response, Route, SetupError, openai_error
from tabby_core.config.layers import Configuration
from tabby_core.http.endpoint import Endpoint
from tabby_core.http.keys.access import AccessCheck
from tabby_core.http.openapi import describe_routes
from tabby_core.http.request_log import ID_HEADERS, RequestLog
from tabby_core.plugins.loading import Plugins
from tabby_core.plugins.route_paths import path_pattern, route_suggestion
from tabby_core.runtime.request_context import note_error
from tabby_core.services.server import ServerServices

_LONGEST_SHOWN_PATH = 200


class App:
    """The ASGI app that uvicorn runs. `Server` makes it, and it is used on the event loop.

    Litestar fixes its routes and its allowed origins as it is made, so `build` makes a new one when those change.
    Requests that are open finish on the old one.
    """

    def __init__(self, services: ServerServices, plugins: Plugins, keys_file: Path) -> None:
        self._services = services
        self._plugins = plugins
        services.pipeline.filters = plugins.request_filters(services)
        self.routes = _with_own_routes(services, plugins.routes(services))
        self.access_check = AccessCheck(services.config, keys_file)

    def build(self) -> None:
        """Start to serve the routes of the plugins that have not failed, under the config that is now in force."""
        self.routes = _with_own_routes(self._services, self._plugins.working_routes())
        self._litestar = _create_litestar(self.routes, self.access_check, self._services.config)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with RequestLog(scope, send, self._services.config.network.access_log) as log:
            await self._litestar(scope, receive, log.send)


def _with_own_routes(services: ServerServices, of_plugins: list[Route]) -> list[Route]:
    """Return the core's routes, and then the plugins'.

    Routes may share a path only through `claims`, which are the keys of a request's body that choose one of them.
    """

    async def health(_request: HttpRequest) -> Response:
        registry = services.registry
        if registry.starting:
            issues = ["the models are loading"]
            status = "loading"
        else:
            issues = registry.faults()
            status = "unhealthy" if issues else "healthy"
        body = {"status": status, "issues": [{"description": issue} for issue in issues]}
        return Response(msgspec.json.encode(body), 503 if issues else 200)

    async def document(_request: HttpRequest) -> object:
        return describe_routes(routes)

    routes = [
        Route("GET", "/health", health, "public"),
        Route("GET", "/openapi.json", document, "user"),
    ]
    core_patterns = {(route.method, path_pattern(route.path)) for route in routes}
    for route in of_plugins:
        if (route.method, path_pattern(route.path)) in core_patterns and not route.claims:
            raise SetupError(
                f"a plugin declares {route.method} {route.path}, which is the core's; to share it, give claims"
            )
        routes.append(route)
    return routes


def _create_litestar(routes: list[Route], access_check: AccessCheck, config: Configuration) -> Litestar:
    by_path = defaultdict(list)
    for route in routes:
        by_path[path_pattern(route.path)].append(route)
    cors = None
    if origins := list(config.network.allowed_origins):
        cors = CORSConfig(allow_origins=origins, expose_headers=[*ID_HEADERS, "x-omitted-images"])
    return Litestar(
        [_mount(path, Endpoint(shared, access_check, config)) for path, shared in by_path.items()],
        cors_config=cors,
        exception_handlers={HTTPException: partial(_no_such_route, routes, config.plugins)},
        openapi_config=None,
        logging_config=None,
    )


def _mount(path: str, endpoint: Endpoint) -> ASGIRouteHandler | HTTPRouteHandler:
    """Return Litestar's handler for one path, which passes every method on to the endpoint."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        await endpoint(scope, receive, send)

    if "{" not in path:
        return asgi(path, copy_scope=False)(handle)

    # Litestar's ASGI routes fail on a path with parameters, but an ordinary route may return an ASGI app.
    @HTTPRouteHandler(path, http_method=["GET", "HEAD", "POST", "PUT", "DELETE"])
    async def delegate() -> ASGIApp:
        return handle

    return delegate


def _no_such_route(
    routes: list[Route], plugins: Plugins, request: Request[Any, Any, Any], error: HTTPException
) -> LitestarResponse[object]:
    """Answer, in OpenAI's shape, a request that Litestar has refused for its path or its method."""
    path = request.scope["path"][:_LONGEST_SHOWN_PATH]
    hint = route_suggestion(request.method, path, routes)
    missing = f"there is no route {path!r}{hint}{plugins.left_out_note('tabby_routes')}"
    message = missing if error.status_code == 404 else error.detail
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    refusal = ApiError(message, status=error.status_code, code=code)
    note_error(refusal)
    return LitestarResponse(openai_error(refusal), status_code=error.status_code)

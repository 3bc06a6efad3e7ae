"""The Litestar app: the routes of the core and of the plugins, all behind the same access check."""

from collections import defaultdict
from typing import Any

import msgspec
from litestar import Litestar, Request, asgi
from litestar import Response as LitestarResponse
from litestar.config.cors import CORSConfig
from litestar.exceptions import HTTPException
from litestar.handlers import ASGIRouteHandler, HTTPRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send

from tabby_core.api import ApiError, HttpRequest, Response, Route, SetupError, openai_error
from tabby_core.http.access import AccessCheck
from tabby_core.http.endpoint import Endpoint
from tabby_core.http.openapi import describe_routes
from tabby_core.plugins import Plugins
from tabby_core.route_paths import path_pattern
from tabby_core.services import ServerServices


def all_routes(services: ServerServices, plugins: Plugins) -> list[Route]:
    async def health(_request: HttpRequest) -> Response:
        registry = services.registry
        issues = ["the models are loading"] if registry.starting else registry.faults()
        status = "loading" if registry.starting else "unhealthy" if issues else "healthy"
        body = {"status": status, "issues": [{"description": issue} for issue in issues]}
        return Response(msgspec.json.encode(body), 503 if issues else 200)

    async def document(_request: HttpRequest) -> object:
        return describe_routes(routes)

    routes = [
        Route("GET", "/health", health, "public"),
        Route("GET", "/openapi.json", document, "user"),
    ]
    services.pipeline.filters = plugins.request_filters(services)
    own = {(route.method, path_pattern(route.path)) for route in routes}
    for route in plugins.routes(services):
        if (route.method, path_pattern(route.path)) in own and not route.claims:
            raise SetupError(
                f"a plugin declares {route.method} {route.path}, which is the core's; to share it, give claims"
            )
        routes.append(route)
    return routes


def create_app(services: ServerServices, routes: list[Route]) -> Litestar:
    config = services.config
    access_check = AccessCheck(config.network)
    by_path = defaultdict(list)
    for route in routes:
        by_path[path_pattern(route.path)].append(route)
    origins = list(config.network.allowed_origins)
    return Litestar(
        [_mount(path, Endpoint(shared, access_check, config)) for path, shared in by_path.items()],
        cors_config=CORSConfig(allow_origins=origins) if origins else None,
        exception_handlers={HTTPException: _no_such_route},
        openapi_config=None,
        logging_config=None,
    )


def _mount(path: str, endpoint: Endpoint) -> ASGIRouteHandler | HTTPRouteHandler:
    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        await endpoint(scope, receive, send)

    if "{" not in path:
        return asgi(path, copy_scope=False)(handle)

    # Litestar's ASGI routes fail on a path with parameters, but an ordinary route may return an ASGI app.
    @HTTPRouteHandler(path, http_method=["GET", "POST", "PUT", "DELETE"])
    async def delegate() -> ASGIApp:
        return handle

    return delegate


def _no_such_route(request: Request[Any, Any, Any], error: HTTPException) -> LitestarResponse[object]:
    message = f"there is no route {request.scope['path']!r:.200}" if error.status_code == 404 else error.detail
    return LitestarResponse(
        openai_error(ApiError(message, status=error.status_code, code="not_found")), status_code=error.status_code
    )

"""The Litestar app: the routes of the core and of the plugins, all behind the same access check."""

from collections import defaultdict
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
from tabby_core.http.endpoint import serve_path
from tabby_core.http.keys.access import AccessCheck
from tabby_core.http.openapi import describe_routes
from tabby_core.http.request_log import ID_HEADERS, serve_and_log
from tabby_core.plugins.route_paths import path_pattern, route_suggestion
from tabby_core.runtime.request_context import note_error
from tabby_core.services.server import ServerServices

_LONGEST_SHOWN_PATH = 200


class App:
    """The ASGI app that uvicorn runs. A Litestar's routes and origins are fixed, so `build` makes a new one."""

    def __init__(self, services: ServerServices, keys_file: Path) -> None:
        self._config = services.config
        self._registry = services.registry
        services.create_filters()
        self.routes = self._with_own_routes(self._config.plugins.routes(services))
        self.access_check = AccessCheck(self._config, keys_file)

    def build(self) -> None:
        """Serve the working plugins' routes under the present config. Open requests finish on the old Litestar."""
        self.routes = self._with_own_routes(self._config.plugins.working_routes())
        by_path = defaultdict(list)
        for route in self.routes:
            by_path[path_pattern(route.path)].append(route)
        origins = list(self._config.network.allowed_origins)
        cors = CORSConfig(allow_origins=origins, expose_headers=[*ID_HEADERS, "x-omitted-images"])
        self._litestar = Litestar(
            [self._mount(path, routes) for path, routes in by_path.items()],
            cors_config=cors if origins else None,
            exception_handlers={HTTPException: self._no_such_route},
            openapi_config=None,
            logging_config=None,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await serve_and_log(self._litestar, scope, receive, send, logs_all=self._config.network.access_log)

    def _with_own_routes(self, of_plugins: list[Route]) -> list[Route]:
        own = [Route("GET", "/health", self._health, "public"), Route("GET", "/openapi.json", self._openapi, "user")]
        taken = {(route.method, route.path) for route in own}
        for route in of_plugins:
            if (route.method, route.path) in taken and not route.claims:
                message = f"a plugin declares {route.method} {route.path}, which is the core's"
                raise SetupError(f"{message}; to share it, give claims")
        return own + of_plugins

    async def _health(self, _request: HttpRequest) -> Response:
        if self._registry.starting:
            issues = ["the models are loading"]
            status = "loading"
        else:
            issues = self._registry.faults()
            status = "unhealthy" if issues else "healthy"
        body = {"status": status, "issues": [{"description": issue} for issue in issues]}
        return Response(msgspec.json.encode(body), 503 if issues else 200)

    async def _openapi(self, _request: HttpRequest) -> object:
        return describe_routes(self.routes)

    def _mount(self, path: str, routes: list[Route]) -> ASGIRouteHandler | HTTPRouteHandler:
        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            await serve_path(routes, self.access_check, self._config, scope, receive, send)

        if "{" not in path:
            return asgi(path, copy_scope=False)(handle)

        # Litestar's ASGI routes fail on a path with parameters, but an ordinary route may return an ASGI app.
        @HTTPRouteHandler(path, http_method=["GET", "HEAD", "POST", "PUT", "DELETE"])
        async def delegate() -> ASGIApp:
            return handle

        return delegate

    def _no_such_route(self, request: Request[Any, Any, Any], error: HTTPException) -> LitestarResponse[object]:
        """Answer, in OpenAI's shape, a request that Litestar has refused for its path or its method."""
        path = request.scope["path"][:_LONGEST_SHOWN_PATH]
        hint = route_suggestion(request.method, path, self.routes)
        missing = f"there is no route {path!r}{hint}{self._config.plugins.left_out_note('tabby_routes')}"
        message = missing if error.status_code == 404 else error.detail
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        refusal = ApiError(message, status=error.status_code, code=code)
        note_error(refusal)
        return LitestarResponse(openai_error(refusal), status_code=error.status_code)

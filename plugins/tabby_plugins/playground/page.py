"""Serves the home page and the playground's files. They reveal nothing about this server, so they need no key."""

from functools import partial
from pathlib import Path

from tabby_core.api import HttpRequest, Response, Route

_STATIC = Path(__file__).parent / "static"
_PAGES = {"home.html": "/", "index.html": "/playground"}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # attached images are data: URLs
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next line, this stops scripts from turning strings into HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_routes() -> list[Route]:
    files = [file for file in sorted(_STATIC.rglob("*")) if file.suffix in _MEDIA_TYPES]
    return [Route("GET", _path_of(file), partial(_send, file), "public") for file in files]


def _path_of(file: Path) -> str:
    return _PAGES.get(file.name, f"/playground/static/{file.relative_to(_STATIC).as_posix()}")


async def _send(file: Path, _request: HttpRequest) -> Response:
    body = file.read_bytes()  # noqa: ASYNC240 (a few kilobytes)
    return Response(body, media_type=f"{_MEDIA_TYPES[file.suffix]}; charset=utf-8", headers=_HEADERS)

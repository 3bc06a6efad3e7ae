"""A page at /playground that shows a chat beside its exact prompt and its raw output."""

from tabby_core.api import Route, Services, hookimpl
from tabby_plugins.playground.page import page_routes
from tabby_plugins.playground.routes import api_routes


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    return [*page_routes(), *api_routes(services)]

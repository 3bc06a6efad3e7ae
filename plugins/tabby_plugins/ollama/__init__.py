"""Ollama's API under /api: chat, generate, embed, and the routes that describe the models."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

from tabby_core.api import HttpRequest, Route, Services, hookimpl
from tabby_plugins.ollama import catalog, embedding, generating
from tabby_plugins.ollama.request import ChatRequest, GenerateRequest
from tabby_plugins.ollama.wire import ollama_error

Handler = Callable[[Services, HttpRequest], Awaitable[object]]


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    def route(method: Literal["GET", "POST", "DELETE"], name: str, handler: Handler, body: type | None = None) -> Route:
        return Route(method, f"/api/{name}", partial(handler, services), "user", body, ollama_error)

    return [
        route("POST", "chat", generating.answer, ChatRequest),
        route("POST", "generate", generating.answer, GenerateRequest),
        route("POST", "embed", embedding.embed, embedding.EmbedRequest),
        route("POST", "embeddings", embedding.embed_prompt, embedding.PromptRequest),
        route("GET", "version", catalog.version),
        route("GET", "tags", catalog.tags),
        route("GET", "ps", catalog.running),
        route("POST", "show", catalog.show, catalog.ModelRequest),
        route("POST", "pull", catalog.pull, catalog.ModelRequest),
        *(route(method, name, partial(catalog.refuse, reason)) for method, name, reason in catalog.UNSUPPORTED),
    ]

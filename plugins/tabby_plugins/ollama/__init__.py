"""Ollama's API under /api: chat, generate, embed, and the routes that describe the models."""

from collections.abc import Awaitable, Callable
from functools import partial

from tabby_core.api import HttpRequest, Route, Services, hookimpl
from tabby_plugins.ollama import catalog, embedding, generating
from tabby_plugins.ollama.request import ChatRequest, GenerateRequest
from tabby_plugins.ollama.wire import ollama_error

Handler = Callable[[Services, HttpRequest], Awaitable[object]]


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    def get(name: str, handler: Handler) -> Route:
        return Route("GET", f"/api/{name}", partial(handler, services), "user", None, ollama_error)

    def post(name: str, handler: Handler, body: type | None = None) -> Route:
        return Route("POST", f"/api/{name}", partial(handler, services), "user", body, ollama_error)

    return [
        post("chat", generating.answer, ChatRequest),
        post("generate", generating.answer, GenerateRequest),
        post("embed", embedding.embed, embedding.EmbedRequest),
        post("embeddings", embedding.embed_prompt, embedding.PromptRequest),
        get("version", catalog.version),
        get("tags", catalog.tags),
        get("ps", catalog.running),
        post("show", catalog.show, catalog.ModelRequest),
        post("pull", catalog.pull, catalog.ModelRequest),
        *(
            Route(method, path, partial(catalog.refuse, reason), "user", None, ollama_error)
            for method, path, reason in catalog.UNSUPPORTED
        ),
    ]

"""Serves /v1/embeddings and /v1/rerank, and TabbyAPI's routes that manage the embedding model."""

from tabby_core.api import Route, Services, hookimpl
from tabby_plugins.embeddings.embed import EmbeddingRoute
from tabby_plugins.embeddings.management import ManagementRoutes
from tabby_plugins.embeddings.rerank import RerankRoute


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    return [*EmbeddingRoute(services).routes(), *RerankRoute(services).routes(), *ManagementRoutes(services).routes()]

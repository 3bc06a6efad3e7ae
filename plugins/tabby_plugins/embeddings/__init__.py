"""Serves /v1/embeddings and /v1/rerank, and TabbyAPI's routes that manage the embedding model."""

from functools import partial

from tabby_core.api import Route, Services, hookimpl
from tabby_plugins.embeddings.embed import EmbeddingRequest, embed
from tabby_plugins.embeddings.management import ManagementRoutes
from tabby_plugins.embeddings.rerank import RerankRequest, rerank


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    rerank_paths = ("/v1/rerank", "/v2/rerank", "/rerank")
    return [
        Route("POST", "/v1/embeddings", partial(embed, services), "user", EmbeddingRequest),
        *(Route("POST", path, partial(rerank, services), "user", RerankRequest) for path in rerank_paths),
        *ManagementRoutes(services).routes(),
    ]

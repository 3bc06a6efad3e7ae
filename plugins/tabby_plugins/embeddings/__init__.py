"""Serves /v1/embeddings and /v1/rerank, and TabbyAPI's routes that manage the embedding model."""

from functools import partial

from tabby_core.api import Route, Services, hookimpl
from tabby_plugins.embeddings.embed import EmbeddingRequest, embed
from tabby_plugins.embeddings.management import ManagementRoutes
from tabby_plugins.embeddings.rerank import RerankRequest, rerank


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    return [
        Route("POST", "/v1/embeddings", partial(embed, services), "user", EmbeddingRequest),
        *(Route("POST", f"{to}/rerank", partial(rerank, services), "user", RerankRequest) for to in ("/v1", "/v2", "")),
        *ManagementRoutes(services).routes(),
    ]

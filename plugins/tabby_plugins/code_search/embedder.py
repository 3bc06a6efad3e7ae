"""The embedding model of `code_search.embedding_model`, as the indexer and the search use it."""

from collections.abc import Sequence

from msgspec import Struct

from tabby_core.api import ApiError, Services
from tabby_plugins.common.embedding import DOCUMENT_PROMPTS, QUERY_PROMPTS, prompt_among

# The vectors of this text identify a model. A name would not, because its weights can be replaced.
PROBE = "read the config file"


class Embedder(Struct, frozen=True):
    """Embeds questions and definitions, each with the model's prompt for that purpose. Use it on the event loop."""

    services: Services
    model: str
    prompt_names: frozenset[str]

    @classmethod
    async def open(cls, services: Services, name: str) -> "Embedder":
        """Load the model if need be. Raise `ApiError` if there is none of this name that can embed."""
        model = await services.models.get(name, "embed")  # only a loaded model knows its prompts
        return cls(services, model.name, model.prompt_names)

    async def queries(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        return await self._embed(texts, QUERY_PROMPTS)

    async def documents(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        return await self._embed(texts, DOCUMENT_PROMPTS)

    async def _embed(self, texts: Sequence[str], prompts: Sequence[str]) -> Sequence[Sequence[float]]:
        # A definition that is too long is found by its start, which has its signature and its comment.
        result = await self.services.embed(texts, self.model, prompt_name=prompt_among(prompts, self.prompt_names))
        if result.model != self.model:  # the vectors of two models cannot be compared
            raise ApiError(f"'{self.model}' has been replaced by '{result.model}'", status=503, code="model_replaced")
        return result.vectors

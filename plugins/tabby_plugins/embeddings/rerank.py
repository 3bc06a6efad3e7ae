"""`POST /v1/rerank`, in the shape that the APIs of Cohere, Jina, vLLM and llama-server share."""

from typing import Annotated

from msgspec import Meta, Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, Services
from tabby_plugins.embeddings.embed import MOST_INPUTS
from tabby_plugins.embeddings.truncation import TruncationFields


class Document(Struct):
    """The longer way to write a document."""

    text: str


class RerankRequest(TruncationFields, kw_only=True):
    """The body of a request."""

    query: Annotated[str, Meta(min_length=1)]
    documents: list[str | Document]
    model: str | None = None
    top_n: Annotated[int, Meta(ge=0)] | None = None  # As in vLLM, 0 means all.
    return_documents: bool | None = None


async def rerank(services: Services, request: HttpRequest) -> JsonObject:
    body: RerankRequest = request.body
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    if len(texts) > MOST_INPUTS:
        raise ApiError(f"documents has {len(texts)} items, and the limit is {MOST_INPUTS}", param="documents")
    ranking = await services.rank(body.query, texts, body.model or "")
    report = body.check_truncation(ranking, "documents[{}]")
    best_first = sorted(range(len(texts)), key=lambda index: -ranking.scores[index])[: body.top_n or None]
    results: list[JsonObject] = [{"index": index, "relevance_score": ranking.scores[index]} for index in best_first]
    if body.return_documents:
        results = [result | {"document": {"text": texts[result["index"]]}} for result in results]
    usage = {"prompt_tokens": ranking.prompt_tokens, "total_tokens": ranking.prompt_tokens}
    reply = {"id": request.request_id, "object": "list", "model": ranking.model, "results": results, "usage": usage}
    return reply | report

"""Serves `GET /v1beta/search`, from the first search provider that has an index."""

from collections.abc import Mapping

from tabby_core.api import ApiError, HttpRequest, JsonObject, SearchHit, Services, run_in_worker
from tabby_plugins.code_completion.settings import CompletionSettings


async def search(services: Services, settings: CompletionSettings, request: HttpRequest) -> JsonObject:
    if (query := request.query.get("q")) is None:
        raise ApiError("The query parameter `q` is missing.", param="q")
    limit = _whole_number(request.query, "limit", 20, settings.max_search_limit)
    offset = _whole_number(request.query, "offset", 0, settings.max_search_offset)
    if not services.search_providers:
        raise ApiError("No search provider is enabled. The bundled one needs the `search` extra.", status=501)
    for provider in services.search_providers:
        if (result := await run_in_worker(provider.search, query, limit, offset)) is not None:
            return {"num_hits": result.total, "hits": [_wire_hit(hit) for hit in result.hits]}
    raise ApiError("Nothing is indexed yet. Run `tabby-core index`.", status=501)


def _whole_number(query: Mapping[str, str], name: str, default: int, most: int) -> int:
    """Read a query parameter. A value above `most` is lowered to that."""
    text = query.get(name, "")
    if text in ("", "null"):
        return default
    if not (text.isascii() and text.isdigit()):
        raise ApiError(f"`{name}` must be a whole number, 0 or more.", param=name)
    return int(min(float(text), most))  # parsed as a float, because int() refuses a text of thousands of digits


def _wire_hit(hit: SearchHit) -> JsonObject:
    fields = ("body", "filepath", "git_url", "kind", "language", "name")
    return {"id": hit.id, "score": hit.score, "doc": {field: getattr(hit, field) for field in fields}}

"""Queries the search providers, for `GET /v1beta/search` and for the snippets in a completion's prompt.

The providers are asked in order, and the first that has a result is used.
"""

import logging
from collections.abc import Mapping

from msgspec import Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, SearchHit, SearchProvider, Services, run_in_worker
from tabby_plugins.code_completion.wire import Snippet

logger = logging.getLogger(__name__)

_RECENT_CHARACTERS = 4000
_HITS_FOR_LINES_ABOVE = 6
_HITS_FOR_CALL = 3


class RetrievedSnippets(Struct, frozen=True):
    """The snippets that a search found for one completion."""

    above: list[Snippet]  # related to the lines above the cursor
    call: list[Snippet]  # related to the last function call on the cursor's line


class SearchClient:
    """The handler of the search route, and the source of a completion's snippets.

    `tabby_routes` makes one. It runs on the event loop, and calls the providers on worker threads.
    """

    def __init__(self, services: Services, max_limit: int, max_offset: int) -> None:
        self._services = services
        self._max_limit = max_limit
        self._max_offset = max_offset
        self._complaints: dict[str, str] = {}

    async def answer(self, request: HttpRequest) -> JsonObject:
        if (query := request.query.get("q")) is None:
            raise ApiError("The query parameter `q` is missing.", param="q")
        limit = _whole_number(request.query, "limit", 20, self._max_limit)
        offset = _whole_number(request.query, "offset", 0, self._max_offset)
        if not (providers := self._services.search_providers):
            raise ApiError("No search provider is enabled. The bundled one needs the `search` extra.", status=501)
        for provider in providers:
            if (result := await run_in_worker(provider.search, query, limit, offset)) is not None:
                return {"num_hits": result.total, "hits": [_wire_hit(hit) for hit in result.hits]}
        raise ApiError("Nothing is indexed yet. Run `tabby-core index`.", status=501)

    async def retrieve(self, prefix: str, language: str) -> RetrievedSnippets | None:
        """Return the snippets that are related to the code before the cursor, or None if there are none.

        A provider that fails is logged and skipped, so that the completion still succeeds.
        """
        line_start = prefix.rfind("\n") + 1
        call_start = prefix.rfind("(", line_start) + 1
        above, call = (prefix[max(0, end - _RECENT_CHARACTERS) : end] for end in (line_start, call_start))
        for provider in self._services.search_providers:
            try:
                found = await run_in_worker(_retrieve, provider, above, call, language)
            except Exception as error:
                # A repeated error is logged only once, because every keystroke may cause a request.
                if self._complaints.get(provider.name) != str(error):
                    self._complaints[provider.name] = str(error)
                    logger.warning("Completing without snippets from %s: %r", provider.name, error)
                continue
            if found.above or found.call:
                return found
        return None


def _retrieve(provider: SearchProvider, above: str, call: str, language: str) -> RetrievedSnippets:
    def snippets(code: str, limit: int) -> list[Snippet]:
        hits = provider.related(code, language, limit) if code else []
        return [Snippet(hit.filepath, hit.body, hit.score) for hit in hits]

    return RetrievedSnippets(snippets(above, _HITS_FOR_LINES_ABOVE), snippets(call, _HITS_FOR_CALL))


def _whole_number(query: Mapping[str, str], name: str, default: int, most: int) -> int:
    text = query.get(name, "")
    if text in ("", "null"):
        return default
    if not (text.isascii() and text.isdigit()):
        raise ApiError(f"`{name}` must be a whole number, 0 or more.", param=name)
    return int(min(float(text), most))  # parsed as a float, because int() refuses a text of thousands of digits


def _wire_hit(hit: SearchHit) -> JsonObject:
    fields = ("body", "filepath", "git_url", "kind", "language", "name")
    return {"id": hit.id, "score": hit.score, "doc": {field: getattr(hit, field) for field in fields}}

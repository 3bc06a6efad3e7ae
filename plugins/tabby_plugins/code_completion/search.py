"""Queries the search providers, for `GET /v1beta/search` and for the signature in a completion's prompt.

The providers are asked in order, and the first that has a result is used.
"""

import logging
from collections.abc import Mapping

from tabby_core.api import ApiError, HttpRequest, JsonObject, SearchHit, Services, run_in_worker
from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.signatures import signature_for, up_to_open_call
from tabby_plugins.code_completion.wire import Snippet

logger = logging.getLogger(__name__)

_RECENT_CHARACTERS = 4000
_HITS_FOR_CALL = 3


class SearchClient:
    """The handler of the search route, and the source of a completion's signature.

    `tabby_routes` makes one. It runs on the event loop, and calls the providers on worker threads.
    """

    def __init__(self, services: Services, max_limit: int, max_offset: int) -> None:
        self._services = services
        self._max_limit = max_limit
        self._max_offset = max_offset
        self._complaints: dict[str, str] = {}  # the last error that was logged for each provider

    async def answer(self, request: HttpRequest) -> JsonObject:
        """Serve `GET /v1beta/search`. A provider returns None if it has no index."""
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

    async def signature(self, cursor: Cursor, language: str) -> Snippet | None:
        """Return the signature of the function whose call is open at the cursor, if it is known.

        A provider that fails is logged and skipped, so that the completion still succeeds.
        """
        if not (call := up_to_open_call(cursor.typed)):
            return None
        above = cursor.above[-_RECENT_CHARACTERS:]
        for provider in self._services.search_providers:
            try:
                hits = await run_in_worker(provider.related, above + call, language, _HITS_FOR_CALL)
            except Exception as error:
                # A repeated error is logged only once, because every keystroke may cause a request.
                if self._complaints.get(provider.name) != str(error):
                    self._complaints[provider.name] = str(error)
                    logger.warning("Completing without snippets from %s: %r", provider.name, error)
                continue
            if hits:
                return signature_for(call, above, hits)
        return None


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

"""Takes a request through the plugins' filters, and tells each filter once when that request has ended."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from tabby_core.api import FinishedRequest, GenerationRequest, RequestFilter
from tabby_core.generation.ownership import current_http_request

logger = logging.getLogger(__name__)


class FilteredRequest:
    """A request as the filters have left it. It ends when its last user has let go. It is used on the event loop."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.users = 1  # the block of `through_filters`, and each open generation
        self.results: list[FinishedRequest] = []
        self._caller = current_http_request.get()
        self._applied: list[tuple[RequestFilter, GenerationRequest]] = []

    async def apply(self, request_filter: RequestFilter) -> None:
        self.request = await request_filter.apply(self.request, self._caller)
        self._applied.append((request_filter, self.request))

    def release(self) -> None:
        self.users -= 1
        while self._applied and not self.users:
            request_filter, request = self._applied.pop()
            try:
                request_filter.on_end(request, self._caller, self.results)
            except Exception:
                logger.exception("%s.on_end failed", type(request_filter).__name__)


@asynccontextmanager
async def through_filters(
    request: GenerationRequest, filters: Iterable[RequestFilter]
) -> AsyncIterator[FilteredRequest]:
    filtered = FilteredRequest(request)
    try:
        for request_filter in filters:
            await filtered.apply(request_filter)
        yield filtered
    finally:
        filtered.release()

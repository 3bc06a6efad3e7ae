"""Takes a request through the plugins' filters, and tells each filter once when that request has ended."""

import logging
from collections.abc import Iterable

from tabby_core.api import FinishedRequest, GenerationRequest, RequestFilter
from tabby_core.generation.ownership import current_http_request

logger = logging.getLogger(__name__)


class FilteredRequest:
    """A request as the filters have left it. It ends when its last user has let go. It is used on the event loop."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.users = 1  # whoever made it, and each open generation
        self.results: list[FinishedRequest] = []
        self._caller = current_http_request.get()
        self._applied: list[tuple[RequestFilter, GenerationRequest]] = []

    async def apply(self, filters: Iterable[RequestFilter]) -> None:
        for request_filter in filters:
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

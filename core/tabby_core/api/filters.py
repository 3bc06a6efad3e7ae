"""A plugin's chance to change or refuse each request, whichever protocol it came in."""

from abc import ABC, abstractmethod

from tabby_core.api.requests import GenerationRequest
from tabby_core.api.routes import HttpRequest


class RequestFilter(ABC):
    """`tabby_request_filters` returns these. They run on the event loop, in the order of their plugins' names."""

    @abstractmethod
    async def apply(self, request: GenerationRequest, caller: HttpRequest | None) -> GenerationRequest:
        """Return the request to serve, or raise `ApiError`. `caller` is None outside an HTTP request."""

"""Request filters, with which a plugin changes or refuses requests of every protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from tabby_core.api.requests import GenerationRequest
from tabby_core.api.routes import HttpRequest
from tabby_core.api.services import FinishedRequest, ModelInfo


class RequestFilter(ABC):
    """A step that sees each generation request before its prompt is built.

    A plugin subclasses it and returns instances from `tabby_request_filters`. Filters run on the event loop, in the
    order of their plugins' names.
    """

    @abstractmethod
    async def apply(self, request: GenerationRequest, caller: HttpRequest | None) -> GenerationRequest:
        """Return the request to serve, changed or not, or raise `ApiError` to refuse it.

        `caller` is the HTTP request that led to this one, or None if there is none.
        """

    def on_end(
        self, request: GenerationRequest, caller: HttpRequest | None, results: Sequence[FinishedRequest]
    ) -> None:
        """Override this to be told exactly once that a request which `apply` returned has ended, for whatever reason.

        `results` has one entry for each generation that was started, so a refused or only counted prompt has none.
        """
        return

    def capabilities(self, model: ModelInfo) -> Iterable[str]:
        """Return what this filter lets the model do, such as "infill". `Models.describe` adds it to the model's own."""
        return ()

    def notes(self, model: ModelInfo) -> Mapping[str, str]:
        """Return what an operator should know of how this filter treats the model, as lines by their short labels.

        `tabby-core inspect` prints them, and the log has them when the model loads.
        """
        return {}

"""Makes the request that fills in the code at a cursor. TabbyML's route, /infill and the `suffix` field share it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tabby_core.api import GenerationRequest, ModelInfo, RawPrompt, Services, Span, Trimmer
from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.ending import Ending
from tabby_plugins.code_completion.languages import CommentSyntax
from tabby_plugins.code_completion.layouts import PromptLayout, escape_markers, with_stop_tokens
from tabby_plugins.code_completion.prompt import CodePromptBuilder
from tabby_plugins.code_completion.recent import KnownText, RecentSuggestions
from tabby_plugins.code_completion.tokens import TokenCounter


class Gap(NamedTuple):
    """A place to fill in, and the model that does it."""

    cursor: Cursor
    model: ModelInfo
    layout: PromptLayout
    cache_scope: str
    least_indent: int = 0  # a new line that is indented less ends the suggestion


class Filler:
    """Makes prompt builders and requests, and holds their caches. Each route has one, on the event loop."""

    def __init__(self, services: Services) -> None:
        self._counter = TokenCounter(services)
        self._recent = RecentSuggestions()

    def builder(
        self, gap: Gap, comments: CommentSyntax | None = None, path: str | None = None, git_url: str | None = None
    ) -> CodePromptBuilder:
        count = partial(self._counter.count, gap.cache_scope, gap.model)
        return CodePromptBuilder(gap.cursor, path, git_url, gap.layout, comments, count, gap.model.heals_tokens)

    def request(self, request: GenerationRequest, gap: Gap, spans: list[Span]) -> GenerationRequest:
        """Return the request with these spans as its prompt, and with the rules that end a suggestion."""
        assert isinstance(request.prompt, RawPrompt)
        prompt = replace(request.prompt, spans=tuple(escape_markers(gap.model, spans)), suffix="", ends_at_cursor=True)
        # A constraint must hold for the whole answer, so such an answer is not cut.
        trimmer = None if request.constraint else self._trimmers(request, gap)
        return with_stop_tokens(replace(request, prompt=prompt, trimmer=trimmer), gap.model, gap.layout)

    def _trimmers(self, request: GenerationRequest, gap: Gap) -> Callable[[], Trimmer]:
        """Return the maker of trimmers. If the user is typing a recent suggestion, the first choice gets its rest."""
        fields = (gap.model.name, gap.least_indent, request.max_tokens, request.stop, request.sampling)
        settings = msgspec.json.encode(fields)
        remember = partial(self._recent.add, gap.cache_scope, settings, gap.cursor)
        # A seed must give the same text whatever came before, and logprobs must be those of the text.
        may_reuse = request.sampling.seed is None and request.logprobs is None
        untyped = self._recent.rest(gap.cache_scope, settings, gap.cursor) if may_reuse else ""
        reusable = [KnownText(untyped.replace("\n", gap.cursor.line_ending))] if untyped else []
        return lambda: reusable.pop() if reusable else Ending(gap.cursor, gap.least_indent, remember)

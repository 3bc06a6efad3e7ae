"""Drafts tokens for speculative decoding, with no second model.

Most of what an agent writes has been written before: it is the syntax of a call, or a copy of something in the prompt
or in an earlier reply. `sources` collects those texts, `drafter` finds where the reply's end occurs in them and
proposes what follows there, and `chances` learns how often such a proposal is right.
"""

import threading
from collections.abc import Sequence

from cachetools import LRUCache

from tabby_core.api import Drafter, Tokenizer, Tool, ToolFormat
from tabby_core.speculation.chances import AcceptanceRates
from tabby_core.speculation.drafter import CopyingDrafter
from tabby_core.speculation.sources import Source, call_skeletons, prompt_sources

REMEMBERED_BYTES = 2**16  # of each scope's latest replies
REMEMBERED_SCOPES = 256


class _Experience:
    """What the earlier jobs of one cache scope have taught. The engine's thread adds to it."""

    def __init__(self) -> None:
        self.rates = AcceptanceRates()
        self.replies = b""

    def remember(self, reply: bytes) -> None:
        self.replies = (self.replies + b"\0" + reply)[-REMEMBERED_BYTES:]


class ModelDrafting:
    """Makes the drafters of one model. `Model` makes it, and any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Scopes share nothing, because a reply's speed and its counts of drafts would show what another had been told.
        self._experience: LRUCache[str, _Experience] = LRUCache(REMEMBERED_SCOPES)
        self._lock = threading.Lock()

    def drafters(
        self, prompt: str, format_: ToolFormat | None, tools: Sequence[Tool], scope: str, count: int
    ) -> list[Drafter]:
        """Return a drafter for each of a request's jobs. This blocks for a time that follows the prompt's length."""
        with self._lock:
            own = self._experience.setdefault(scope, _Experience())
        sources = [*prompt_sources(prompt), Source("reply", own.replies)]
        if format_ and tools:
            sources.append(call_skeletons(format_, tools))
        return [CopyingDrafter(prompt, sources, self._tokenizer, own.rates, own.remember) for _ in range(count)]

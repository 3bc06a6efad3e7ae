"""Drafts tokens for speculative decoding, with no second model.

Most of what an agent writes has been written before: it is the syntax of a call, or a copy of something in the prompt
or in an earlier reply. `sources` collects those texts, `drafter` finds where the reply's end occurs in them and
proposes what follows there, and `chances` learns how often such a proposal is right.
"""

import threading
from collections.abc import Sequence

from cachetools import LRUCache

from tabby_core.api import Drafter, Tokenizer, Tool, ToolFormat
from tabby_core.drafting.chances import AcceptanceRates
from tabby_core.drafting.drafter import CopyingDrafter
from tabby_core.drafting.sources import Source, call_skeletons, prompt_sources

REMEMBERED_BYTES = 2**16  # of each caller's latest replies
REMEMBERED_CALLERS = 256


class ModelDrafting:
    """What the drafters of one model share. `Model` makes it, and any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rates = AcceptanceRates()
        # Callers do not share replies, because the speed of a reply would show what another caller had been told.
        self._replies: LRUCache[str, bytes] = LRUCache(REMEMBERED_CALLERS)
        self._lock = threading.Lock()

    def drafters(
        self, prompt: str, format_: ToolFormat | None, tools: Sequence[Tool], caller: str, count: int
    ) -> list[Drafter]:
        """Return a drafter for each of a request's jobs. This blocks for a time that follows the prompt's length."""

        def remember(reply: bytes) -> None:
            with self._lock:
                self._replies[caller] = (self._replies.get(caller, b"") + b"\0" + reply)[-REMEMBERED_BYTES:]

        with self._lock:
            replies = self._replies.get(caller, b"")
        sources = [*prompt_sources(prompt), Source("reply", replies)]
        if format_ and tools:
            sources.append(Source("syntax", call_skeletons(format_, tools)))
        return [CopyingDrafter(prompt, sources, self._tokenizer, self._rates, remember) for _ in range(count)]

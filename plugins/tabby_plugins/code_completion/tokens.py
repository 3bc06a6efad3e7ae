"""Counts the tokens of short texts. The counts are cached, since most texts recur from one keystroke to the next."""

import math
from pathlib import Path

from cachetools import LRUCache

from tabby_core.api import ModelInfo, RawPrompt, Services, Span

_REMEMBERED = 4096
_BYTES_PER_TOKEN = 3  # real code has more, so an estimate errs towards too many tokens


class TokenCounter:
    """Counts tokens, or estimates them for a model without a tokenizer. It is used on the event loop."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._counts: LRUCache[tuple[str, Path, str, Span], int] = LRUCache(_REMEMBERED)

    async def count(self, cache_scope: str, model: ModelInfo, span: Span) -> int:
        # Counting would load a model before the request filters have run, so one that is not loaded gets an estimate.
        if not (model.loaded and model.has_tokenizer and span.text):
            return math.ceil(len(span.text.encode()) / _BYTES_PER_TOKEN)
        key = (cache_scope, model.folder, model.name, span)
        if (count := self._counts.get(key)) is None:
            token_ids = await self._services.tokenize(RawPrompt((span,), add_bos=False), model.name)
            count = self._counts[key] = len(token_ids)
        return count

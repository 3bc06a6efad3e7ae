"""A runner that computes one sequence at a time, each with the model's own cache. It suits every architecture."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch

from tabby_backends.transformers.runner import TorchRunner
from tabby_core.stepping.runner import Feed, Logits
from tabby_core.stepping.settings import Sizes


class InterleavedRunner(TorchRunner[Any]):
    """Runs a forward pass for each feed in turn. `build_runner` makes it on the thread that computes.

    With `token_by_token`, it reads all but a sequence's first feed one token at a time.
    """

    rewinds = False

    def __init__(self, model: Any, sizes: Sizes, *, token_by_token: bool = False) -> None:
        super().__init__(model, sizes)
        self._token_by_token = token_by_token

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        rows = []
        for feed in feeds:
            stride = 1 if self._token_by_token and feed.position else len(feed.tokens)
            for start in range(0, len(feed.tokens), stride):
                part = Feed(feed.slot, feed.position + start, feed.tokens[start : start + stride], True)
                cache = self.slots.get(feed.slot)
                result = self.model(**self.inputs([part]), cache=cache, use_cache=True, logits_to_keep=1)
                self.slots[feed.slot] = result.cache
            if feed.wants_logits:
                rows.append(result.logits[0, -1].float().cpu().numpy())
        return rows

    def truncate(self, slot: int, length: int) -> None:
        self.slots.pop(slot, None)

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        self.slots[target] = deepcopy(self.slots[source])

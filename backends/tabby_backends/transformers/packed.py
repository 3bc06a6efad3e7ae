"""A runner that lays all sequences end to end in one pass, so that the weights are read once and nothing is padded.

That is correct only if tokens affect each other through plain causal attention alone. `probes.can_pack` tests for it.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from transformers import AttentionInterface

from tabby_backends.transformers.attention import BLOCK, LayerCache, PackedPass, Segment, packed_attention
from tabby_backends.transformers.runner import LOGIT_ROWS, TorchRunner
from tabby_core.stepping.runner import Feed, Logits
from tabby_core.stepping.settings import Sizes

ATTENTION = "tabby_packed"
AttentionInterface.register(ATTENTION, packed_attention)


class PackedRunner(TorchRunner[list[LayerCache]]):
    """Runs all feeds in one forward pass."""

    rewinds = True
    max_logit_rows = LOGIT_ROWS
    can_save = True

    def __init__(self, model: Any, sizes: Sizes) -> None:
        super().__init__(model, sizes)
        model.config.get_text_config()._attn_implementation = ATTENTION
        self._lengths: dict[int, int] = {}  # A slot's tensors have spare room past its tokens.

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        segments = [
            Segment(self.slots.setdefault(feed.slot, []), feed.position, len(feed.tokens), self.torch_device)
            for feed in feeds
        ]
        ends = accumulate(segment.length for segment in segments)
        wanted_rows: list[int] = []
        for feed, end in zip(feeds, ends, strict=True):
            if feed.wants_logits:
                wanted_rows += range(end - feed.logit_rows, end)
        result = self.model(
            **self.inputs(feeds),
            use_cache=False,  # The segments keep the keys and values.
            logits_to_keep=torch.tensor(wanted_rows or [0], device=self.torch_device),
            packed_pass=PackedPass(segments),
        )
        self._lengths |= {feed.slot: feed.position + len(feed.tokens) for feed in feeds}
        return list(result.logits[0, : len(wanted_rows)].float().cpu().numpy())

    def truncate(self, slot: int, length: int) -> None:
        super().truncate(slot, length)
        self._lengths[slot] = length
        # Freeing room takes a copy of the whole slot, which is too slow to follow every rejected draft.
        if length and any(layer.keys.shape[2] >= length + 2 * BLOCK for layer in self.slots[slot]):
            self.copy(slot, slot, length)  # The copy has no spare blocks.

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        super().copy(source, target, length)
        self.slots[target] = [layer.resized(length, length) for layer in self.slots[source]]
        self._lengths[target] = length

    @torch.inference_mode()
    def save(self, slot: int) -> bytes:
        length = self._lengths[slot]
        return self.dump(slot, [(layer.keys[:, :, :length], layer.values[:, :, :length]) for layer in self.slots[slot]])

    @torch.inference_mode()
    def restore(self, slot: int, state: bytes) -> None:
        self.slots[slot] = [LayerCache(keys, values) for keys, values in self.load(slot, state)]
        self._lengths[slot] = self.slots[slot][0].keys.shape[2]

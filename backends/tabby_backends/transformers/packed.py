"""A runner that lays all sequences end to end in one pass, so that the weights are read once and nothing is padded.

That is correct only if tokens affect each other through plain causal attention alone. `probes.can_pack` tests for it.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from transformers import AttentionInterface

from tabby_backends.transformers.attention import LayerCache, PackedPass, Segment, packed_attention
from tabby_backends.transformers.runner import TorchRunner
from tabby_core.stepping.runner import Feed, Logits
from tabby_core.stepping.settings import Sizes

ATTENTION = "tabby_packed"
AttentionInterface.register(ATTENTION, packed_attention)


class PackedRunner(TorchRunner[list[LayerCache]]):
    """Runs all feeds in one forward pass. `build_runner` makes it on the thread that computes."""

    rewinds = True

    def __init__(self, model: Any, sizes: Sizes) -> None:
        super().__init__(model, sizes)
        model.config.get_text_config()._attn_implementation = ATTENTION

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        segments = [
            Segment(self.slots.setdefault(feed.slot, []), feed.position, len(feed.tokens), self.torch_device)
            for feed in feeds
        ]
        ends = accumulate(segment.length for segment in segments)
        wanted = [end - 1 for feed, end in zip(feeds, ends, strict=True) if feed.wants_logits]
        result = self.model(
            **self.inputs(feeds),
            use_cache=False,
            logits_to_keep=torch.tensor(wanted or [0], device=self.torch_device),
            packed_pass=PackedPass(segments),
        )
        return list(result.logits[0, : len(wanted)].float().cpu().numpy())

    def truncate(self, slot: int, length: int) -> None:
        if length == 0:
            self.slots.pop(slot, None)
        else:
            self.copy(slot, slot, length)

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        self.slots[target] = [layer.resized(length, length) for layer in self.slots[source]]

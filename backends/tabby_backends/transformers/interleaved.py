"""A runner that computes one sequence at a time, each with the model's own cache. It suits every architecture.

Sliding-window and recurrent layers forget what they no longer need. During a pass that has drafted tokens they are
told to record it instead, so that `truncate` can take the rejected tokens back.
"""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from msgspec import structs

from tabby_backends.transformers.runner import TorchRunner
from tabby_core.stepping.runner import Feed, Logits
from tabby_core.stepping.settings import Sizes


class InterleavedRunner(TorchRunner[Any]):
    """Runs a pass for each feed, or with `token_by_token` for each token after a sequence's first feed."""

    rewinds = False

    def __init__(self, model: Any, sizes: Sizes, *, token_by_token: bool = False) -> None:
        super().__init__(model, sizes)
        self._token_by_token = token_by_token
        self._recording: dict[int, int] = {}  # the length of each slot whose last pass can still be taken back

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        rows: list[Logits] = []
        for feed in feeds:
            self._stop_recording(feed.slot)
            logits_by_part = [self._read(part) for part in self._parts(feed)]
            if feed.wants_logits:
                # Each part gives at least one row, so the wanted rows are among those of as many parts.
                logits = torch.cat(logits_by_part[-feed.logit_rows :])
                rows += list(logits[-feed.logit_rows :].float().cpu().numpy())
        return rows

    @torch.inference_mode()
    def truncate(self, slot: int, length: int) -> None:
        """Empty a slot, or take back drafted tokens of its last pass. The step loop asks for no other length."""
        super().truncate(slot, length)
        if length == 0:
            self._recording.pop(slot, None)
        else:
            self._stop_recording(slot, rejected=self._recording[slot] - length)

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        super().copy(source, target, length)
        self._stop_recording(source)
        self.slots[target] = deepcopy(self.slots[source])

    @torch.inference_mode()
    def save(self, slot: int) -> bytes:
        self._stop_recording(slot)
        cache = self.slots[slot]
        # The cache and its layers are saved as their attributes. `restore` gets the classes from the model.
        own = {name: value for name, value in vars(cache).items() if name != "layers" and not isinstance(value, type)}
        return self.dump(slot, [own, *map(vars, cache.layers)])

    @torch.inference_mode()
    def restore(self, slot: int, state: bytes) -> None:
        saved = self.load(slot, state)
        # The model makes a cache of its own classes for one token, because a file must not choose a class.
        self._read(Feed(slot, 0, [0], wants_logits=False))
        cache = self.slots[slot]
        for holder, attributes in zip([cache, *cache.layers], saved, strict=True):
            vars(holder).update(attributes)

    def _parts(self, feed: Feed) -> list[Feed]:
        """Cut a feed into the pieces that the model reads in one call each."""
        if feed.media:  # An image is read whole.
            return [feed]
        end = len(feed.tokens)
        cuts: Sequence[int] = (0, end)
        if self._token_by_token and feed.position:
            cuts = range(end + 1)
        elif feed.logit_rows > 1 and not feed.position:  # Only a cache that exists can be told to record.
            draft_length = feed.logit_rows - 1
            cuts = (0, end - draft_length, end)  # So the draft follows in a call of its own.
        return [
            structs.replace(feed, position=feed.position + start, tokens=feed.tokens[start:stop])
            for start, stop in pairwise(cuts)
        ]

    def _read(self, part: Feed) -> Any:
        """Run the model once, and return the part's last rows of logits."""
        cache = self.slots.get(part.slot)
        if part.logit_rows > 1 and cache is not None:
            cache.activate_past_recording(recurrent_states_to_keep=part.logit_rows)
            self._recording[part.slot] = part.position + len(part.tokens)
        result = self.model(**self.inputs([part]), cache=cache, use_cache=True, logits_to_keep=part.logit_rows)
        self.slots[part.slot] = result.cache
        return result.logits[0, -part.logit_rows :]

    def _stop_recording(self, slot: int, rejected: int = 0) -> None:
        """If a slot is recording, drop its last `rejected` tokens and all that it kept only to be able to do that."""
        if self._recording.pop(slot, None) is None:
            return
        self.slots[slot].crop(-rejected)
        # transformers has no call that ends the recording, which would make each later pass copy every state.
        for layer in self.slots[slot].layers:
            if hasattr(layer, "record_past"):
                layer.record_past = False

"""Runs the step loop's passes on one of mlx-lm's models.

Each slot has a cache of its own. The feeds that have one token share a call of the model, for which mlx-lm merges their
caches into a batch and pads them to the longest. Merging copies them, so a batch lasts while the same slots decode.
Any other feed, such as a chunk of a prompt or a draft, gets a call to itself.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tabby_backends.mlx import caches
from tabby_backends.mlx.caches import Cache
from tabby_backends.mlx.head import Head
from tabby_backends.mlx.library import cache as library
from tabby_backends.mlx.library import device_name, mx
from tabby_core.stepping.runner import Feed, Logits, Runner
from tabby_core.stepping.settings import Sizes

LOGIT_ROWS = 32  # the most rows of logits that a feed may ask for, which bounds the length of a draft
PADDING_SHARE = 0.25  # The padding of all batches takes at most this share of the cache's size, on top of it.
_LENGTH_BYTES = 4  # A saved state begins with its number of tokens.


class MlxRunner(Runner):
    """Holds a model and the caches of its slots. `load_runner` makes it on the thread that computes."""

    can_save = True
    max_logit_rows = LOGIT_ROWS

    def __init__(self, model: Any, sizes: Sizes) -> None:
        self.sizes = sizes
        self.device = device_name()
        self.can_batch = True
        self._model = model
        self._lengths: dict[int, int] = {}
        # A slot that holds tokens is in exactly one of these two. A batch's key has its slots in the order of its rows.
        self._unbatched: dict[int, Cache] = {}
        self._batches: dict[tuple[int, ...], Cache] = {}

        cache = library.make_prompt_cache(model)
        self.rewinds = all(map(caches.is_full_attention, caches.layers_of(cache)))
        # A recurrent layer cannot take a rejected draft back. The 1 has the step loop copy the slot before a draft.
        self.max_undoable_feed = None if caches.can_cut(cache, 0) else 1
        self.vocab_size = model(mx.array([[0]]), cache=cache).shape[-1]
        self._head = Head(model, self.vocab_size)

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        groups = self._groups(feeds)
        for slots in [slots for slots in self._batches if slots not in groups]:
            self._split(slots)
        rows: dict[int, Logits] = {}
        for slots, group in groups.items():
            rows.update(self._run(group, self._cache_for(slots)))
        return [row for feed in feeds if feed.wants_logits for row in rows[feed.slot]]

    def can_rewind(self, slot: int, length: int) -> bool:
        return caches.can_cut(self._view(slot), length)

    def truncate(self, slot: int, length: int) -> None:
        if slots := self._batch_of(slot):
            self._split(slots)
        if not length:
            self._unbatched.pop(slot, None)
        elif self._lengths[slot] - length < LOGIT_ROWS:  # A rejected draft is not worth a copy to free its memory.
            caches.cut(self._unbatched[slot], length)
        else:
            self._unbatched[slot] = caches.first_tokens(self._unbatched[slot], length)
        self._lengths[slot] = length

    def copy(self, source: int, target: int, length: int) -> None:
        self._unbatched[target] = caches.first_tokens(self._view(source), length)
        self._lengths[target] = length

    def save(self, slot: int) -> bytes:
        length = self._lengths[slot]
        return length.to_bytes(_LENGTH_BYTES) + caches.to_bytes(caches.first_tokens(self._view(slot), length))

    def restore(self, slot: int, state: bytes) -> None:
        self._unbatched[slot] = caches.from_bytes(state[_LENGTH_BYTES:])
        self._lengths[slot] = int.from_bytes(state[:_LENGTH_BYTES])

    def state_size(self, slot: int) -> int:
        return sum(layer.nbytes for layer in self._view(slot))

    def close(self) -> None:
        self._model = None
        self.discard_slots()

    def discard_slots(self) -> None:
        self._unbatched.clear()
        self._batches.clear()
        mx.clear_cache()

    def _groups(self, feeds: Sequence[Feed]) -> dict[tuple[int, ...], list[Feed]]:
        """Return the feeds of each call of the model, by their slots. A batch is padded to its first, longest slot."""
        groups: list[list[Feed]] = []
        batch: list[Feed] = []
        spare = self.sizes.cache * PADDING_SHARE
        for feed in sorted(feeds, key=lambda feed: (-feed.position, feed.slot)):
            padding = batch[0].position - feed.position if batch else 0
            if not (self.can_batch and feed.position > 0 and len(feed.tokens) == 1):  # At 0 there is no cache to merge.
                groups.append([feed])
            elif batch and padding <= spare:
                batch.append(feed)
                spare -= padding
            else:
                batch = [feed]
                groups.append(batch)
        return {tuple(feed.slot for feed in group): group for group in groups}

    def _run(self, group: list[Feed], cache: Cache) -> dict[int, Logits]:
        """Call the model once, and return each slot's rows. MLX is lazy, so logits that no feed wants cost nothing."""
        self._head.rows = count = group[0].logit_rows
        logits = self._model(mx.array([list(feed.tokens) for feed in group]), cache=cache)
        wanted = {
            feed.slot: logits[index, -count:].astype(mx.float32)
            for index, feed in enumerate(group)
            if feed.wants_logits
        }
        caches.compute(cache, wanted)
        self._lengths.update({feed.slot: feed.position + len(feed.tokens) for feed in group})
        return {slot: np.asarray(rows) for slot, rows in wanted.items()}

    def _cache_for(self, slots: tuple[int, ...]) -> Cache:
        if len(slots) == 1:
            [slot] = slots
            if slot not in self._unbatched:
                self._unbatched[slot] = library.make_prompt_cache(self._model)
            return self._unbatched[slot]
        if slots not in self._batches:
            layers = zip(*(self._unbatched[slot] for slot in slots), strict=True)
            self._batches[slots] = [parts[0].merge(parts) for parts in layers]
            for slot in slots:
                del self._unbatched[slot]
        return self._batches[slots]

    def _split(self, slots: tuple[int, ...]) -> None:
        """Give each slot of a batch its own cache again, a layer at a time so that the whole never exists twice."""
        self._unbatched.update({slot: self._view(slot) for slot in slots})
        del self._batches[slots]
        for layer in zip(*(self._unbatched[slot] for slot in slots), strict=True):
            caches.compute(list(layer))  # MLX is lazy, so only this makes the copies.

    def _view(self, slot: int) -> Cache:
        """Return a slot's cache for reading, and leave its batch as it is."""
        if slots := self._batch_of(slot):
            return caches.extract(self._batches[slots], slots.index(slot))
        return self._unbatched[slot]

    def _batch_of(self, slot: int) -> tuple[int, ...] | None:
        return next((slots for slots in self._batches if slot in slots), None)

"""Knows which tokens each of the runner's slots holds, and finds the best start for a prompt.

A slot is busy while a sequence runs in it, and afterwards idle until its room is needed. The least recently used go
first. All slots together never hold more than `sizes.cache` tokens.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import count, islice, pairwise

import numpy as np
from msgspec import Struct

from tabby_core.stepping.runner import Runner

# A later turn often rewrites the last few tokens of a prompt or a reply, so these are not worth keeping.
LOOSE_END = 8
EVICTION_STEP = 256


class CacheSlot:
    def __init__(self, number: int) -> None:
        self.number = number
        self.tokens = array("i")
        self.cells = array("q")  # names the memory behind each token; slots that share a prefix have the same names
        self.is_checkpoint = False


class Match(Struct, frozen=True):
    slot: CacheSlot | None = None
    length: int = 0  # how many tokens can be taken from it
    seen: int = 0  # the longest prefix in any slot, even one that cannot rewind to it


class PrefixCache:
    def __init__(self, runner: Runner) -> None:
        self.used = 0
        self._runner = runner
        self._empty = [CacheSlot(number) for number in reversed(range(runner.sizes.slots))]
        self._idle: list[CacheSlot] = []
        self._busy: list[CacheSlot] = []
        self._cell_names = count()

    def match(self, tokens: "array[int]") -> Match:
        """The last token is always left to compute, since its logits are needed."""
        best, length, seen = None, 0, 0
        # Of equal matches the first wins: a short idle slot can be taken over, where others must be copied.
        for slot in (*sorted(self._idle, key=lambda slot: len(slot.tokens)), *self._busy):
            common = min(common_prefix(slot.tokens, tokens), len(tokens) - 1)
            seen = max(seen, common)
            if common > length and (self._runner.rewinds or common == len(slot.tokens)):
                best, length = slot, common
        return Match(best, length, seen)

    def busy_room(self, match: Match) -> int:
        """The room that busy slots would take, once this match is acquired."""
        shared = 0
        if match.slot is not None and self._runner.shares_copies:
            shared = max((common_prefix(match.slot.cells, slot.cells) for slot in self._busy), default=0)
        return _room(self._busy) + max(match.length - shared, 0)

    def acquire(self, match: Match) -> CacheSlot:
        """A busy slot that holds the matched tokens. `busy_room` must fit the cache."""
        source, length = match.slot, match.length
        if source is None:
            self._spare_a_slot(None)
            slot = self._empty.pop()
        else:
            continues = len(source.tokens) - length <= LOOSE_END and not source.is_checkpoint
            copy = None if continues and source in self._idle else self._copy(source, length)
            slot = copy or self._take_over(source, length)
        self._busy.append(slot)
        return slot

    def release(self, slot: CacheSlot) -> None:
        self._busy.remove(slot)
        (self._idle if slot.tokens else self._empty).append(slot)

    def checkpoint(self, slot: CacheSlot) -> None:
        """Keep a busy slot's present state, if there is room, for a model that cannot rewind to it later."""
        if copy := self._copy(slot, len(slot.tokens)):
            copy.is_checkpoint = True
            self._idle.append(copy)

    def extend(self, slot: CacheSlot, tokens: Sequence[int]) -> None:
        """Note tokens that a forward pass has added."""
        slot.tokens.extend(tokens)
        slot.cells.extend(islice(self._cell_names, len(tokens)))
        self.used += len(tokens)

    def roll_back(self, slot: CacheSlot) -> None:
        """Drop whatever a failed forward pass may have left."""
        self._truncate(slot, len(slot.tokens) if self._runner.rewinds else 0)

    def make_room(self, tokens: int, keep: CacheSlot | None = None) -> bool:
        """Evict until that many more tokens fit, and say whether they do."""
        while (lacking := self.used + tokens - self._runner.sizes.cache) > 0:
            oldest = self._oldest(keep)
            if oldest is None:
                return False
            self._evict(oldest, max(lacking, EVICTION_STEP) if self._runner.rewinds else len(oldest.tokens))
        return True

    def _copy(self, source: CacheSlot, length: int) -> CacheSlot | None:
        needed = 0 if self._runner.shares_copies else length
        if _room({*self._busy, source}) + needed > self._runner.sizes.cache:
            return None
        self.make_room(needed, keep=source)
        self._spare_a_slot(source)
        self._runner.copy(source.number, self._empty[-1].number, length)
        copy = self._empty.pop()
        copy.tokens = source.tokens[:length]
        copy.cells = array("q", islice(self._cell_names, length)) if needed else source.cells[:length]
        self.used += needed
        if source in self._idle and 2 * length > len(source.tokens):  # a shared BOS alone is no sign of use
            self._idle.remove(source)
            self._idle.append(source)
        return copy

    def _take_over(self, slot: CacheSlot, length: int) -> CacheSlot:
        if length < len(slot.tokens):
            self._truncate(slot, length)
        self._idle.remove(slot)
        slot.is_checkpoint = False
        return slot

    def _spare_a_slot(self, keep: CacheSlot | None) -> None:
        if not self._empty and (oldest := self._oldest(keep)):
            self._evict(oldest, len(oldest.tokens))

    def _oldest(self, keep: CacheSlot | None) -> CacheSlot | None:
        return next((slot for slot in self._idle if slot is not keep), None)

    def _evict(self, slot: CacheSlot, tokens: int) -> None:
        self._truncate(slot, max(len(slot.tokens) - tokens, 0))
        if not slot.tokens:
            slot.is_checkpoint = False
            self._idle.remove(slot)
            self._empty.append(slot)

    def _truncate(self, slot: CacheSlot, length: int) -> None:
        self._runner.truncate(slot.number, length)
        del slot.tokens[length:], slot.cells[length:]
        self.used = _room((*self._busy, *self._idle))


def common_prefix(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    differs = np.asarray(first)[:length] != np.asarray(second)[:length]
    return int(differs.argmax()) if differs.any() else length


def _room(slots: Iterable[CacheSlot]) -> int:
    """How many distinct cells there are. Once sorted, each slot shares the most with its neighbour."""
    runs = sorted(slot.cells for slot in slots)
    return sum(map(len, runs)) - sum(common_prefix(*pair) for pair in pairwise(runs))


Slot = CacheSlot  # its name in the first release

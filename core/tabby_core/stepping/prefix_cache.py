"""Tracks which tokens each of the runner's slots holds, and finds the longest reusable prefix for a prompt.

A slot is busy while a job runs in it. Afterwards it is idle, and keeps its tokens until their room is needed; the least
recently used slot is evicted first. All slots together never hold more than `sizes.cache` tokens. A slot
serves only prompts of the cache scope that filled it. What is evicted goes to the `stores`, from which it can return.
"""

from array import array
from collections.abc import Collection, Iterable, Sequence
from itertools import count, islice, pairwise

from msgspec import Struct

from tabby_core.runtime.prefixes import common_prefix
from tabby_core.stepping.runner import Runner
from tabby_core.stepping.stores.base import WORTH_STORING
from tabby_core.stepping.stores.disk import DiskCache
from tabby_core.stepping.stores.ram import RamCache

# A later turn often rewrites the last few tokens of a prompt or a reply, so these are not worth keeping.
LOOSE_END = 8
WORTH_SHARING = 16  # a common prefix of this many tokens is worth a wait or a checkpoint
EVICTION_STEP = 256  # a slot that can be cut loses at least this many tokens at a time
WORTH_HOLDING = 256  # an evicted slot with fewer tokens of its own is not copied to RAM
# A state is written whole, and jobs wait for that. So it is written again only once this share of it is new.
SHARE_WORTH_SAVING = 0.08
_TOKENS_READ_FOR_ONE_COMPUTED = 20  # a long stored state is not worth reading for a small part of it


class CacheSlot:
    """The record of what one of the runner's slots holds. `PrefixCache` makes it, on the engine's thread."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.scope = ""
        self.tokens = array("i")
        # Each token has the id of the memory cell that stores it. Slots that share a prefix's memory have equal ids.
        self.cells = array("q")
        self.is_checkpoint = False
        self.is_lasting = False  # it is a checkpoint that later turns may still need after they have passed it


class Match(Struct, frozen=True):
    """The slot from which a prompt can take the most tokens."""

    slot: CacheSlot | None = None
    length: int = 0  # how many tokens can be taken from it
    seen: int = 0  # the longest prefix in any slot, even one that cannot rewind to it
    scope: str = ""  # that of the prompt


class PrefixCache:
    """Assigns the runner's slots to jobs. The scheduler makes it, and uses it only on the engine's thread."""

    def __init__(self, runner: Runner, disk: DiskCache | None = None, ram: RamCache | None = None) -> None:
        self.used = 0  # the tokens in all slots, with shared ones counted once
        self.disk = disk
        self._ram = ram
        self._runner = runner
        self._empty = [CacheSlot(number) for number in reversed(range(runner.sizes.slots))]
        self._idle: list[CacheSlot] = []  # the next to be evicted is first
        self._busy: list[CacheSlot] = []
        self._cell_names = count()

    def match(self, tokens: "array[int]", scope: str = "") -> Match:
        """Return the best match. It never includes the last token, because the job needs that token's logits."""
        best = None
        best_length = seen = 0
        # The first of equal matches wins. Short idle slots come first, because they can be taken over without a copy.
        for slot in (*sorted(self._idle, key=lambda slot: len(slot.tokens)), *self._busy):
            if slot.scope != scope:
                continue
            common = min(common_prefix(slot.tokens, tokens), len(tokens) - 1)
            seen = max(seen, common)
            if common > best_length and self._can_keep(slot, common):
                best, best_length = slot, common
        return Match(best, best_length, seen, scope)

    def restore_for(self, tokens: "array[int]", scope: str = "") -> None:
        """Bring a stored state into an idle slot, if it covers more of these tokens than the slots do."""
        offers = {store: store.best_for(tokens[:-1], scope) for store in (self._ram, self.disk) if store}
        if not any(offer.name for offer in offers.values()):
            return
        store = max(offers, key=lambda store: offers[store].common)
        best = offers[store]
        gain = best.common - self.match(tokens, scope).length
        if gain < max(WORTH_STORING, len(best.tokens) // _TOKENS_READ_FOR_ONE_COMPUTED):
            return
        if _room(self._busy) + len(best.tokens) > self._runner.sizes.cache:
            return
        self.make_room(len(best.tokens))
        self._spare_a_slot(keep=None)
        best = store.best_for(tokens[:-1], scope)  # what was just evicted may have taken its place
        fits = self.used + len(best.tokens) <= self._runner.sizes.cache
        if best.name and fits and self._empty and store.restore(best.name, self._empty[-1].number):
            slot = self._empty.pop()
            self._idle.append(slot)
            slot.scope = scope
            # As a checkpoint it is copied and not taken over, so the next prompt with this start need not restore it.
            slot.is_checkpoint = slot.is_lasting = not self._runner.rewinds
            self.extend(slot, best.tokens)

    def save_idle(self, share: float = 0) -> None:
        """Store each idle slot of which the disk lacks more than this share."""
        if self.disk and self.disk.keeps_conversations:
            # If the runner rewinds, a stored state serves its prefixes too. With the longest first, they need no file.
            for slot in sorted(self._idle, key=lambda slot: len(slot.tokens), reverse=self._runner.rewinds):
                self.disk.save(slot.number, slot.tokens, scope=slot.scope, share=share)

    def save_preamble(self, slot: CacheSlot) -> None:
        """Store a busy slot that holds a prompt's instructions and tools, and nothing after them."""
        if self.disk:
            share = SHARE_WORTH_SAVING if self._runner.rewinds else 0
            self.disk.save(slot.number, slot.tokens, scope=slot.scope, share=share)

    def busy_room(self, match: Match) -> int:
        """Return how many tokens of the cache the busy slots would take after acquiring this match."""
        shared = 0  # the matched slot's cells that a busy slot has too, and that are thus counted already
        if match.slot is not None and self._runner.shares_copies:
            shared = max((common_prefix(match.slot.cells, slot.cells) for slot in self._busy), default=0)
        return _room(self._busy) + max(match.length - shared, 0)

    def acquire(self, match: Match) -> CacheSlot:
        """Return a busy slot that holds the matched tokens. The caller must check that `busy_room` fits the cache."""
        source, length = match.slot, match.length
        if source is None:
            self._spare_a_slot(keep=None)
            slot = self._empty.pop()
        elif len(source.tokens) - length <= LOOSE_END and not source.is_checkpoint and source in self._idle:
            slot = self._take_over(source, length)  # the prompt goes on from this idle slot's end
        else:  # after a copy, the source can still serve the prompts that need the rest of it
            slot = self._copy(source, length) or self._take_over(source, length)
        slot.scope = match.scope
        self._busy.append(slot)
        return slot

    def release(self, slot: CacheSlot) -> None:
        self._busy.remove(slot)
        (self._idle if slot.tokens else self._empty).append(slot)

    def checkpoint(self, slot: CacheSlot, *, is_lasting: bool) -> None:
        """Keep a copy of a busy slot if there is room, for a model that may be unable to rewind to this point."""
        if copy := self._copy(slot, len(slot.tokens)):
            copy.is_checkpoint, copy.is_lasting = True, is_lasting
            self._idle.append(copy)

    def fork(self, slot: CacheSlot) -> CacheSlot | None:
        """Return a busy copy of a busy slot, if there is room. One of the two must be discarded within the step."""
        if copy := self._copy(slot, len(slot.tokens)):
            self._busy.append(copy)
        return copy

    def discard(self, slot: CacheSlot) -> None:
        self._truncate(slot, 0)
        self.release(slot)

    def review_checkpoints(self, tokens: "array[int]", scope: str, wanted: Collection[int]) -> None:
        """Reorder the checkpoints that a new prompt starts with, which wants checkpoints at the `wanted` lengths.

        One at or just before such a length will now be evicted last. Any other, unless it is lasting, has been passed
        by the conversation: it becomes an ordinary idle slot, and will be evicted first.
        """
        for slot in [slot for slot in self._idle if slot.is_checkpoint and slot.scope == scope]:
            is_wanted = any(0 <= length - len(slot.tokens) < WORTH_SHARING for length in wanted)
            if (is_wanted or not slot.is_lasting) and tokens[: len(slot.tokens)] == slot.tokens:
                slot.is_checkpoint = is_wanted
                self._idle.remove(slot)
                self._idle.insert(len(self._idle) if is_wanted else 0, slot)

    def extend(self, slot: CacheSlot, tokens: Sequence[int]) -> None:
        """Record the tokens that a forward pass has added."""
        slot.tokens.extend(tokens)
        slot.cells.extend(islice(self._cell_names, len(tokens)))
        self.used += len(tokens)

    def roll_back(self, slot: CacheSlot) -> None:
        """Drop whatever a failed forward pass may have added to the slot."""
        self._truncate(slot, len(slot.tokens) if self._runner.rewinds else 0)

    def shorten(self, slot: CacheSlot, length: int) -> bool:
        """Keep a busy slot's first tokens. If the runner cannot go back to there, empty the slot and return False."""
        can_keep = self._can_keep(slot, length)
        self._truncate(slot, length if can_keep else 0)
        return can_keep

    def make_room(self, tokens: int, keep: CacheSlot | None = None) -> bool:
        """Evict idle slots other than `keep` until `tokens` more tokens fit, and return whether they do."""
        while (lacking := self.used + tokens - self._runner.sizes.cache) > 0:
            oldest = self._oldest(keep)
            if oldest is None:
                return False
            self._evict(oldest, max(lacking, EVICTION_STEP) if self._runner.rewinds else len(oldest.tokens))
        return True

    def _can_keep(self, slot: CacheSlot, length: int) -> bool:
        return self._runner.rewinds or length == len(slot.tokens) or self._runner.can_rewind(slot.number, length)

    def _copy(self, source: CacheSlot, length: int) -> CacheSlot | None:
        """Return a slot with the source's first tokens, for the caller to make idle or busy. None means no room."""
        needed = 0 if self._runner.shares_copies else length
        if _room({*self._busy, source}) + needed > self._runner.sizes.cache:
            return None
        self.make_room(needed, keep=source)
        self._spare_a_slot(keep=source)
        self._runner.copy(source.number, self._empty[-1].number, length)
        copy = self._empty.pop()
        copy.scope, copy.tokens = source.scope, source.tokens[:length]
        copy.cells = array("q", islice(self._cell_names, length)) if needed else source.cells[:length]
        self.used += needed
        # The source counts as recently used only if most of it was reused, because every prompt shares a BOS token.
        if source in self._idle and 2 * length > len(source.tokens):
            self._idle.remove(source)
            self._idle.append(source)
        return copy

    def _take_over(self, slot: CacheSlot, length: int) -> CacheSlot:
        if len(slot.tokens) - length >= WORTH_STORING:
            self._store(slot, kept=length)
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
        """Store an idle slot, and then drop at least this many tokens from its end."""
        self._store(slot)
        length = max(len(slot.tokens) - tokens, 0)
        while length and slot.tokens[length - 1] < 0:  # an image's keys are negative, and it is never cut in two
            length -= 1
        self._truncate(slot, length)
        if not slot.tokens:
            slot.is_checkpoint = False
            self._idle.remove(slot)
            self._empty.append(slot)

    def _store(self, slot: CacheSlot, kept: int = 0) -> None:
        """Save an idle slot that is about to lose its tokens, or all but the first `kept`."""
        if self.disk and self.disk.keeps_conversations:
            self.disk.save(slot.number, slot.tokens, scope=slot.scope)
        if not self._ram or len(slot.tokens) - kept < WORTH_HOLDING:
            return
        # Tokens that another slot has too are not lost, as when that holds a later turn of the conversation.
        # A checkpoint's are lost even then, since the other slot cannot be cut back to it.
        shared = 0
        if not slot.is_checkpoint:
            others = (other for other in (*self._idle, *self._busy) if other is not slot and other.scope == slot.scope)
            shared = max((common_prefix(slot.tokens, other.tokens) for other in others), default=0)
        if len(slot.tokens) - shared >= WORTH_HOLDING:
            self._ram.save(slot.number, slot.tokens, scope=slot.scope)

    def _truncate(self, slot: CacheSlot, length: int) -> None:
        self._runner.truncate(slot.number, length)
        del slot.tokens[length:], slot.cells[length:]
        self.used = _room((*self._busy, *self._idle))


def _room(slots: Iterable[CacheSlot]) -> int:
    """Count the distinct cells. In sorted order, a slot shares its longest prefix with a neighbour."""
    runs = sorted(slot.cells for slot in slots)
    return sum(map(len, runs)) - sum(common_prefix(*pair) for pair in pairwise(runs))

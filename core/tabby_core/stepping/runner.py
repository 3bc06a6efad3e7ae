"""What the step loop needs of a model: a forward pass over numbered slots of memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tabby_core.api import Attachment, Draft, Media
from tabby_core.stepping.settings import Sizes
from tabby_core.stepping.state_files import read_state, write_state

Logits = NDArray[np.float32]


class RunnerLostError(Exception):
    """The model and all its slots are gone, as when its process has crashed. The engine then loads it again."""


class Feed(Struct, frozen=True):
    """Tokens to append to a slot."""

    slot: int
    position: int  # how many tokens the slot holds already
    tokens: Sequence[int]
    wants_logits: bool  # those that follow its last token
    logit_rows: int = 1  # with `wants_logits`, a row follows each of this many last tokens
    # An image has a feed and a pass to itself, however long it is. The tokens are then exactly its ids, and it wants no
    # logits. So this has one item at most, whose `start` is `position`.
    media: tuple[Media, ...] = ()


class ForwardPass(Struct, frozen=True):
    """A pass that `start_forward` has asked for. `logits` must be called once, before any other call to the runner."""

    logits: Callable[[], Sequence[Logits]]  # waits for the pass, and returns or raises as `Runner.forward` does
    is_running: Callable[[], bool] = lambda: False  # whether the model is at work elsewhere, so this thread is free


class Runner(ABC):
    """A model with `sizes.slots` slots, each the memory of one run of tokens. One thread makes it and calls it.

    The step loop keeps the slots within `sizes.cache` tokens, and a pass within `sizes.chunk + sizes.batch`.
    """

    sizes: Sizes
    vocab_size: int
    device: str
    rewinds: bool  # whether part of a slot can be kept; recurrent and sliding-window state is all or nothing
    shares_copies: bool = False  # whether a copy takes no further room
    # Above 1, this turns speculation on. A pass then has fewer than this many drafted tokens, in all its feeds, and
    # `truncate` must be able to remove a feed's drafted tokens directly after the pass, even without `rewinds`.
    max_logit_rows: int = 1
    # Set this if `truncate` can remove drafted tokens only after a pass whose feeds have one length, of at most this.
    # For any other draft the step loop first copies the slot, and goes back to the copy if a token is rejected.
    max_undoable_feed: int | None = None
    has_draft_model: bool = False  # whether `draft` gives anything
    max_predicted: int = 0  # the most tokens that `predict` gives for a slot
    can_save: bool = False  # whether it has `save` and `restore`, which the caches in RAM and on disk need
    media_types: frozenset[str] = frozenset()  # the attachments that `media_ids` and `forward` can read
    state_key: str = ""  # names all that a saved state depends on: weights, adapters, cache type, library version

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        """Return the rows of logits that the feeds want, in order. They must stay valid until the next `forward`.

        If this raises, the step loop truncates the slots to what they held before.
        """

    def start_forward(self, feeds: Sequence[Feed]) -> ForwardPass:
        """Ask for a pass. By default it runs only when `logits` is called, but `ProcessRunner` starts it at once."""
        return ForwardPass(partial(self.forward, feeds))

    def can_rewind(self, slot: int, length: int) -> bool:
        """Return whether `truncate` and `copy` can keep just the first `length` tokens of this slot.

        The step loop asks only a runner that has `rewinds = False`, and the answer holds until the next `forward`.
        """
        return self.rewinds

    @abstractmethod
    def truncate(self, slot: int, length: int) -> None:
        """Keep the first `length` tokens. Unless it rewinds or `can_rewind` agreed, that is 0, or all but a draft."""

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Fill an empty slot with another's first `length` tokens: all, unless it rewinds or `can_rewind` agreed."""

    @abstractmethod
    def close(self) -> None:
        """Free the model."""

    def media_ids(self, attachment: Attachment) -> list[int]:
        """Return the ids that stand for an image, one for each place that it takes in a slot.

        They are ids of the vocabulary. The step loop never cuts a slot inside them. Raise `ApiError` for a bad image.
        """
        raise NotImplementedError

    def prepare_media(self, media: Media) -> bool:
        """Encode an image for a moment, and return whether that is finished. Other jobs get a pass between calls."""
        return True

    def draft(self, tokens: Sequence[int], most: int, scope: str = "") -> Draft:
        """Return how the draft model continues a job of this cache scope. `draft_model.DraftModel` can do the work."""
        return Draft()

    def predict(self, next_tokens: Mapping[int, int], count: int) -> Sequence[Draft]:
        """Return `count` tokens from the model's own prediction head for each slot, to follow that slot's next token.

        The next token is not in the slot yet. The chances are the head's own, and what the slots hold does not change.
        """
        raise NotImplementedError

    def save(self, slot: int) -> bytes:
        """Return all that the slot holds."""
        raise NotImplementedError

    def restore(self, slot: int, state: bytes) -> None:
        """Fill an empty slot with what `save` returned, perhaps in another process. Raise if that fails."""
        raise NotImplementedError

    def state_size(self, slot: int) -> int:
        """Return about how many bytes `save` would return, or 0 if that is unknown."""
        return 0

    def save_to(self, slot: int, tokens: Sequence[int], path: Path) -> None:
        """Write a file of the disk cache. It is done here so that a large state need not leave the runner's process."""
        write_state(path, tokens, self.save(slot))

    def restore_from(self, slot: int, path: Path) -> None:
        self.restore(slot, read_state(path))

    def hold(self, slot: int, name: str) -> int:
        """Keep a slot's state in RAM, again within the runner's process, and return its size in bytes."""
        self._held[name] = self.save(slot)
        return len(self._held[name])

    def restore_held(self, slot: int, name: str) -> None:
        self.restore(slot, self._held[name])

    def drop_held(self, name: str) -> None:
        del self._held[name]

    @cached_property
    def _held(self) -> dict[str, bytes]:
        return {}

    def check(self) -> None:  # noqa: B027
        """Raise `RunnerLostError` if the model is gone. The engine calls this while it is idle."""

    def abort(self) -> None:  # noqa: B027
        """Make a call that hangs raise `RunnerLostError`, if that is possible. Another thread calls this."""

"""What the step loop needs of a model: a forward pass over numbered slots of memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tabby_core.stepping.settings import Sizes

Logits = NDArray[np.float32]


class RunnerLostError(Exception):
    """The model and all its slots are gone, as when its process has crashed. The engine then loads it again."""


class Feed(Struct, frozen=True):
    """Tokens to append to a slot."""

    slot: int
    position: int  # how many tokens the slot holds already
    tokens: Sequence[int]
    wants_logits: bool  # those that follow its last token


class Runner(ABC):
    """A model with `sizes.slots` slots, each the memory of one run of tokens. One thread makes it and calls it.

    The step loop keeps the slots within `sizes.cache` tokens, and a pass within `sizes.chunk + sizes.batch`.
    """

    sizes: Sizes
    vocab_size: int
    device: str
    rewinds: bool  # whether part of a slot can be kept; recurrent and sliding-window state is all or nothing
    shares_copies: bool = False  # whether a copy takes no further room

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        """Give a row for each feed that wants one, valid until the next call. If it raises, the slots get truncated."""

    def can_rewind(self, slot: int, length: int) -> bool:
        """Return whether `truncate` and `copy` can keep just the first `length` tokens of this slot.

        The step loop asks only a runner that has `rewinds = False`, and the answer holds until the next `forward`.
        """
        return self.rewinds

    @abstractmethod
    def truncate(self, slot: int, length: int) -> None:
        """Keep the first `length` tokens. Unless it rewinds or `can_rewind` agreed, `length` is 0."""

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Fill an empty slot with another's first `length` tokens.

        Unless it rewinds or `can_rewind` agreed, that is all of them.
        """

    @abstractmethod
    def close(self) -> None:
        """Free the model."""

    def check(self) -> None:  # noqa: B027
        """Raise `RunnerLostError` if the model is gone. The engine calls this while it is idle."""

    def abort(self) -> None:  # noqa: B027
        """Make a call that hangs raise `RunnerLostError`, if that is possible. Another thread calls this."""

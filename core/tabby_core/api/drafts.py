"""Speculative decoding: guesses at a job's next tokens, which an engine can verify together in one forward pass."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct


class Draft(Struct, frozen=True):
    """Tokens that may come next. `chances[i]` is the probability that the first `i + 1` of them all do."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()


class Drafter(Protocol):
    """Guesses how one job goes on. The core makes it, and the engine's thread calls it.

    A draft must not change the output. The engine samples each token as it always does, and keeps the draft only as
    far as it agrees. In both methods, `output` is all that the job has generated so far.
    """

    def propose(self, output: Sequence[int], most: int) -> Draft:
        """Return at most `most` tokens. The engine decides how many of them are worth verifying."""

    def finish(self, output: Sequence[int]) -> None:
        """Take note of the whole output, from which later jobs may draft."""

"""The order in which callers' jobs start, so that a caller with many jobs does not keep another waiting.

The next job is that of the caller with the fewest running. Among equals, it is that of the caller who has waited
longest since their last start. One caller's jobs keep their order.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Protocol, TypeVar


class HasCaller(Protocol):
    """A job, in whatever form its queue holds it."""

    @property
    def caller(self) -> str: ...


JobT = TypeVar("JobT", bound=HasCaller)


class TurnOrder:
    """Remembers whose turn it was. Each queue has one, and uses it on one thread."""

    def __init__(self) -> None:
        self._last_start: dict[str, int] = {}
        self._starts = count()

    def note_start(self, caller: str) -> None:
        self._last_start[caller] = next(self._starts)

    def rank(self, caller: str, running: int) -> tuple[int, int]:
        """Return the place in the order of a caller who has this many jobs running. The lowest goes first."""
        return running, self._last_start.get(caller, -1)

    def first(self, most: int, waiting: Iterable[JobT], running: Iterable[HasCaller]) -> list[JobT]:
        """Return the `most` waiting jobs that should start first, in order."""
        # Each waiting job is ranked as if its caller's earlier ones had started, which interleaves the callers.
        ahead = Counter(job.caller for job in running)

        def rank(job: JobT) -> tuple[int, int]:
            ahead[job.caller] += 1
            return self.rank(job.caller, ahead[job.caller])

        return heapq.nsmallest(most, waiting, key=rank)


def newest_of_busiest(running: Sequence[JobT], *, in_favour_of: str | None = None) -> JobT | None:
    """Return the job that should pause first. `running` is in the order in which the jobs started.

    With `in_favour_of`, return None unless the busiest caller would still have as many jobs running as that one.
    """
    counts = Counter(job.caller for job in running)
    # The busiest caller loses one job and the favoured one gains one, so they must be two apart.
    least = 1 if in_favour_of is None else counts[in_favour_of] + 2
    newest = max(reversed(running), key=lambda job: counts[job.caller], default=None)
    return newest if newest and counts[newest.caller] >= least else None

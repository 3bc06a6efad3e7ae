"""What the server and the model's process tell each other at each step.

A job's controller and drafter stay in the server. After each step the model's side sends a `Report` of events, which
name methods of `ServedJob`. The server replies with an `Order`, which says what may come next in each job that has
moved on. A mask that no order has given, as after an accepted token of a draft, is fetched with a `MaskQuestion`.
"""

from typing import Any, Literal

from msgspec import Struct

from tabby_core.api import Draft, Job

FORCED_DRAFT_LENGTH = 7
LONGEST_DRAFT = 15
# Every job in a pass gets as many rows as the longest draft needs, so drafts are shortened in a large batch.
MOST_ROWS = 32

EventName = Literal["start", "accept", "rewind", "count", "put"]
Event = tuple[int, EventName, tuple[Any, ...]]  # a job's number, a method of `ServedJob`, and its arguments


class Description(Struct, frozen=True, kw_only=True):
    """What the load has settled."""

    context_length: int
    cache_size: int
    vocab_size: int
    max_batch_size: int
    has_vision: bool
    why_no_vision: str


class Arrival(Struct, frozen=True):
    """A new job. `job` lacks the objects that stay in the server."""

    number: int
    job: Job
    has_controller: bool


class Outlook(Struct, frozen=True):
    """What may come next in a job: the controller's mask and forced tokens, and the drafter's draft."""

    mask: bytes | None = None
    forced: list[int] = []
    draft: Draft = Draft()


class Order(Struct, frozen=True):
    """The changes since the last step. Jobs are named by their numbers."""

    arrivals: list[Arrival]
    dropped: list[int]
    outlooks: dict[int, Outlook]
    pauses: bool = False  # The server has another call to make, so the steps are to end for now.


class Report(Struct, frozen=True):
    """The result of a step."""

    events: list[Event]
    cached_tokens: int  # in all pages of the cache, as of the last step that did more than decode
    has_idle_work: bool = False  # Whether more steps are wanted even without jobs, to write pages to disk.
    failure: str = ""  # Why the step failed. All jobs are then gone from the model's side.


class MaskQuestion(Struct, frozen=True):
    """Asks for a job's mask after these events."""

    events: list[Event]
    number: int


def room_for_draft(jobs: int) -> int:
    """Return the longest padded draft that keeps a pass of this many jobs within `MOST_ROWS`: 7 for 3 or 4 jobs."""
    return min(padded_length(max(MOST_ROWS // jobs, 1)) // 2, LONGEST_DRAFT)


def padded_length(length: int) -> int:
    """Round a draft's length up to 1, 3, 7 or 15, so that a job's rows in a pass are a power of two.

    The library compiles kernels for each number of rows, which stalls every stream. The load has compiled these.
    """
    return (1 << length.bit_length()) - 1

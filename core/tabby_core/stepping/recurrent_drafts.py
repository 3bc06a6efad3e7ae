"""Chooses the drafts of a pass for a runner that has a `max_undoable_feed`, as a model with recurrent layers does.

Such a pass has one of two shapes. All its feeds may be short and of one length, and then the runner removes the
rejected tokens itself. Or one job has a draft of any length, and its slot is copied first. If a token of that draft is
rejected, the job goes back to the copy, and its next feed begins with the tokens that were right.
"""

from collections.abc import Iterator, Sequence

from tabby_core.api import Draft
from tabby_core.stepping.pass_times import REQUIRED_GAIN, expected_seconds, largest_size_to_try, size_to_time

# Each rejection in a row makes the feed longer. From this length on it gets no draft, so that it is read for good.
_LONGEST_FEED_TO_RISK = 32


def needs_copy(feed_lengths: Sequence[int], undoable: int | None) -> bool:
    """Return whether the runner cannot remove drafted tokens after a pass whose feeds, with them, are this long."""
    return undoable is not None and not min(feed_lengths) == max(feed_lengths) <= undoable


def choose_recurrent_lengths(
    drafts: Sequence[Draft],
    fed: Sequence[int],
    rooms: Sequence[int],
    most: int,
    undoable: int,
    seconds: dict[int, float],
) -> list[int]:
    """Return how many tokens to add to each feed, and at most `most` in all. A length may exceed its draft.

    It tries each possible shape, and takes the one with the most expected tokens per second. `fed` has the feeds' own
    lengths, and `rooms` the most that each job can use. `seconds` is the time of a pass by its rows.
    """
    jobs = len(drafts)
    rows = sum(fed)
    best = [0] * jobs
    if jobs not in seconds:
        return best  # a plain pass must be timed first
    most = min(most, largest_size_to_try(seconds) - rows)
    best_rate = jobs / seconds[jobs] * REQUIRED_GAIN
    even_shapes = ([width - feed_length for feed_length in fed] for width in range(max(fed), undoable + 1))
    for lengths in (*even_shapes, *_single_drafts(drafts, fed)):
        if sum(lengths) > most or any(length > room for length, room in zip(lengths, rooms, strict=True)):
            continue
        gained = sum(sum(draft.chances[:length]) for draft, length in zip(drafts, lengths, strict=True))
        # Tokens that the feeds have beyond their first must be read in any case, so their time does not count.
        extra_seconds = expected_seconds(rows + sum(lengths), seconds) - expected_seconds(rows, seconds)
        cost = seconds[jobs] + max(extra_seconds, 0)
        feed_lengths = [feed_length + length for feed_length, length in zip(fed, lengths, strict=True)]
        if needs_copy(feed_lengths, undoable):
            # Unless its whole draft is right, the one job that has a draft reads its feed and the right tokens again.
            draft_length = max(lengths)
            job = lengths.index(draft_length)
            reading_again = expected_seconds(jobs + fed[job] + round(gained), seconds) - seconds[jobs]
            cost += (1 - drafts[job].chances[draft_length - 1]) * max(reading_again, 0)
        rate = (jobs + gained) / cost
        if rate > best_rate:
            best, best_rate = lengths, rate
    return best


def _single_drafts(drafts: Sequence[Draft], fed: Sequence[int]) -> Iterator[list[int]]:
    """Yield lengths for the most promising draft alone. None exceeds it, since padding is sure to be rejected."""
    may_risk = [job for job in range(len(drafts)) if fed[job] < _LONGEST_FEED_TO_RISK]
    if not may_risk:
        return
    chosen = max(may_risk, key=lambda job: sum(drafts[job].chances))
    whole = len(drafts[chosen].tokens)
    for length in range(1, whole + 1):
        rows = sum(fed) + length
        if length == whole or size_to_time(rows) == rows:  # only some sizes get timed
            yield [length if job == chosen else 0 for job in range(len(drafts))]

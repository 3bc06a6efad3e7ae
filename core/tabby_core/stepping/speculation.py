"""Decides how many drafted tokens a forward pass verifies.

A pass with more rows yields more tokens, if the drafts are right, and takes longer. The size with the most expected
tokens per second is chosen, by the times that passes of each size have taken on this machine. A full batch leaves
little to gain, so its drafts get short or vanish without any rule for that.
"""

import math
import time
from collections import deque
from collections.abc import Sequence

from tabby_core.api import Draft
from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.runner import Runner

MAX_DRAFT = 31

_REQUIRED_GAIN = 1.04  # the estimates are rough, and speculation must never lose
_ROWS_AT_A_TIME = 4  # in the fastest kernels for quantised weights
_TIMES_KEPT = 5
_PASSES_UNTIL_STALE = 2000  # an old time may date from when another program was busy
# A size that has no time yet is guessed to be rather cheap, so that it gets tried. Time grows by these powers of size.
_GUESSED_GROWTH = 0.25
_GUESSED_LATER_GROWTH = 0.6
_PASSES_BETWEEN_DRAFT_MODEL_TRIALS = 40


class PassTimes:
    """How long the latest passes took, by their number of jobs and rows. It is used on the engine's thread."""

    def __init__(self) -> None:
        self._times: dict[tuple[int, int], deque[float]] = {}
        self._measured_at: dict[tuple[int, int], int] = {}
        self._passes = 0

    def record(self, jobs: int, rows: int, seconds: float) -> None:
        self._passes += 1
        self._times.setdefault((jobs, rows), deque(maxlen=_TIMES_KEPT)).append(seconds)
        self._measured_at[jobs, rows] = self._passes

    def measured(self, jobs: int) -> dict[int, float]:
        """Return the seconds by number of rows. Each is the least of a few, since interference only ever adds time."""
        return {
            rows: min(times)
            for (count, rows), times in self._times.items()
            if count == jobs and self._passes - self._measured_at[count, rows] < _PASSES_UNTIL_STALE
        }


def choose_lengths(drafts: Sequence[Draft], rows: int, most: int, seconds: dict[int, float]) -> list[int]:
    """Return how much of each job's draft to verify in a pass that has `rows` without them, adding at most `most`."""
    if len(drafts) not in seconds:
        return [0] * len(drafts)  # a plain pass must be timed first

    def cost(size: int) -> float:
        known = max(known for known in seconds if known <= size)
        return seconds[known] * math.pow(size / known, _GUESSED_GROWTH if known < 4 else _GUESSED_LATER_GROWTH)

    # Sizes are tried in small steps, because a wrong guess at the cost of a large one would waste much time.
    most = min(most, max(seconds) + max(4, max(seconds) // 2) - rows)
    likeliest = sorted((-chance, job) for job, draft in enumerate(drafts) for chance in draft.chances)[: max(most, 0)]
    expected = float(len(drafts))
    best, best_rate = 0, expected / cost(rows) * _REQUIRED_GAIN
    for count, (negated_chance, _) in enumerate(likeliest, 1):
        expected -= negated_chance
        size = rows + count
        is_worth_timing = size < _ROWS_AT_A_TIME or size % _ROWS_AT_A_TIME == 0
        if is_worth_timing and (rate := expected / cost(size)) > best_rate:
            best, best_rate = count, rate
    return [sum(job == index for _, job in likeliest[:best]) for index in range(len(drafts))]


def _with_filler(draft: Draft, most: int) -> Draft:
    """Add tokens that have no chance, which are sent only where a larger pass has been measured to be faster.

    That is so for kernels that take rows four at a time: three rows can take 40% longer than four.
    """
    if not draft.tokens:
        return draft
    count = min(_ROWS_AT_A_TIME - 1, most - len(draft.tokens))
    return Draft([*draft.tokens, *[draft.tokens[-1]] * count], [*draft.chances, *[0.0] * count])


class Speculation:
    """Gets the drafts for each pass. The scheduler makes it, and uses it on the engine's thread."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._times = PassTimes()
        self._draft_model_seconds = 0.0  # for the present pass
        self._draft_model_gain = 2.0  # the recent speed with the draft model, against that without
        self._passes_without_draft_model = 0

    def drafts(self, jobs: Sequence[JobState], rows: int, room: int) -> list[Sequence[int]]:
        """Return the tokens to verify for each job, in a pass that has `rows` so far and may grow by `room`."""
        most = min(room, self._runner.max_logit_rows - 1, MAX_DRAFT)
        drafts = [job.propose(most) for job in jobs]
        self._draft_model_seconds = 0
        if len(jobs) == 1 and sum(drafts[0].chances) < 1 and self._may_use_draft_model(jobs[0], most):
            started = time.perf_counter()
            drafts = [self._runner.draft(jobs[0].tokens, min(most, jobs[0].room_for_draft), jobs[0].scope)]
            self._draft_model_seconds = time.perf_counter() - started
        drafts[0] = _with_filler(drafts[0], min(most, jobs[0].room_for_draft))
        lengths = choose_lengths(drafts, rows, most, self._times.measured(len(jobs)))
        return [draft.tokens[:length] for draft, length in zip(drafts, lengths, strict=True)]

    def record(self, jobs: int, rows: int, seconds: float, accepted: int) -> None:
        """Take note of a pass in which every token had its row of logits."""
        self._times.record(jobs, rows, seconds)
        if self._draft_model_seconds and (plain := self._times.measured(1).get(1)):
            gain = (1 + accepted) * plain / (seconds + self._draft_model_seconds)
            self._draft_model_gain += (gain - self._draft_model_gain) / 8

    def _may_use_draft_model(self, job: JobState, most: int) -> bool:
        if not (self._runner.has_draft_model and most > 0 and job.room_for_draft):
            return False
        self._passes_without_draft_model += 1
        if self._draft_model_gain < 1 and self._passes_without_draft_model < _PASSES_BETWEEN_DRAFT_MODEL_TRIALS:
            return False
        self._passes_without_draft_model = 0
        return True

"""Decides how many drafted tokens a forward pass verifies.

A pass with more rows yields more tokens, if the drafts are right, and takes longer. The size with the most expected
tokens per second is chosen, by the times that passes of each size have taken on this machine. A full batch leaves
little to gain, so its drafts get short or vanish without any rule for that.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

from tabby_core.api import Draft
from tabby_core.stepping.head_drafts import HeadDrafts
from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.pass_times import (
    REQUIRED_GAIN,
    ROWS_AT_A_TIME,
    PassTimes,
    expected_seconds,
    largest_size_to_try,
    size_to_time,
)
from tabby_core.stepping.recurrent_drafts import choose_recurrent_lengths
from tabby_core.stepping.runner import Feed, Runner
from tabby_core.stepping.thrifty_drafter import SHARE_FOR_SEARCHES

MAX_DRAFT = 31

_PASSES_BETWEEN_DRAFT_MODEL_TRIALS = 40


def choose_lengths(drafts: Sequence[Draft], rows: int, most: int, seconds: dict[int, float]) -> list[int]:
    """Return how much of each job's draft to verify in a pass that has `rows` without them, adding at most `most`.

    `seconds` is the time of a pass by its rows. A draft's chances add up to the tokens that it is expected to yield.
    """
    lengths = [0] * len(drafts)
    if len(drafts) not in seconds:
        return lengths  # a plain pass must be timed first
    most = min(most, largest_size_to_try(seconds) - rows)
    # A draft's chances never rise, so the likeliest tokens of all the drafts are a start of each.
    ranked = sorted((-chance, job) for job, draft in enumerate(drafts) for chance in draft.chances)
    likeliest = ranked[: max(most, 0)]
    expected = float(len(drafts))  # each job gets one token in any case
    best_count = 0
    best_rate = expected / expected_seconds(rows, seconds) * REQUIRED_GAIN
    for count, (negated_chance, _) in enumerate(likeliest, 1):
        expected -= negated_chance
        size = rows + count
        if size == size_to_time(size):  # only some sizes get timed
            rate = expected / expected_seconds(size, seconds)
            if rate > best_rate:
                best_count, best_rate = count, rate
    for _, job in likeliest[:best_count]:
        lengths[job] += 1
    return lengths


def _with_filler(draft: Draft, rows: int, most: int) -> Draft:
    """Add tokens that have no chance, so that a pass of `rows` can reach the next size and hold the whole draft.

    They are sent only where that pays. With kernels that take rows four at a time, three can take 40% longer than four.
    """
    next_size = size_to_time(max(rows, ROWS_AT_A_TIME))
    count = min(next_size - rows, most - len(draft.tokens))
    return Draft(list(draft.tokens) + [draft.tokens[-1]] * count, list(draft.chances) + [0.0] * count)


class Speculation:
    """Gets each pass's drafts from the jobs, a draft model or a prediction head. It is used on the engine's thread."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._times: defaultdict[int, PassTimes] = defaultdict(PassTimes)  # by the number of jobs in a pass
        self._head = HeadDrafts(runner) if runner.max_predicted else None
        self._seconds_a_job = 0.0  # each job's share of the last pass
        self._draft_model_seconds = 0.0  # for the present pass
        self._draft_model_gain = 2.0  # the recent speed with the draft model, against that without
        self._passes_without_draft_model = 0

    def drafts(self, jobs: Sequence[JobState], feeds: Sequence[Feed], room: int) -> list[Sequence[int]]:
        """Return the tokens to verify after each job's feed, in a pass that may grow by `room`."""
        most = min(room, self._runner.max_logit_rows - 1, MAX_DRAFT)
        times = self._times[len(jobs)]
        times.note_context(sum(feed.position for feed in feeds))
        drafts = [job.propose(most, SHARE_FOR_SEARCHES * self._seconds_a_job) for job in jobs]
        self._draft_model_seconds = 0
        # The draft model takes passes of its own, so it is asked only if the job's own draft promises under a token.
        if len(jobs) == 1 and sum(drafts[0].chances) < 1 and self._may_use_draft_model(jobs[0], most):
            started = time.perf_counter()
            drafts = [self._runner.draft(jobs[0].tokens, min(most, jobs[0].room_for_draft), jobs[0].scope)]
            self._draft_model_seconds = time.perf_counter() - started
        if self._head:
            drafts = self._head.improve(drafts, jobs, feeds, most, times.measured())
        drafted = sum(len(draft.tokens) for draft in drafts)
        if not drafted:
            return [()] * len(jobs)
        seconds = times.measured()
        rows = sum(len(feed.tokens) for feed in feeds)
        undoable = self._runner.max_undoable_feed
        if undoable is None:  # the runner can undo a pass of any shape
            longest = max(range(len(jobs)), key=lambda job: len(drafts[job].tokens))
            drafts[longest] = _with_filler(drafts[longest], rows + drafted, min(most, jobs[longest].room_for_draft))
            lengths = choose_lengths(drafts, rows, most, seconds)
        else:
            fed = [len(feed.tokens) for feed in feeds]
            rooms = [job.room_for_draft for job in jobs]
            lengths = choose_recurrent_lengths(drafts, fed, rooms, most, undoable, seconds)
        to_verify: list[Sequence[int]] = []
        for draft, feed, length in zip(drafts, feeds, lengths, strict=True):
            # A length that exceeds its draft asks for filler, which may be any token.
            filler = [feed.tokens[-1]] * (length - len(draft.tokens))
            to_verify.append([*draft.tokens[:length], *filler])
        return to_verify

    def record(self, jobs: int, rows: int, seconds: float, accepted: int) -> None:
        """Learn from a pass that read only one token and a draft for each job. `accepted` drafted tokens were right."""
        self._times[jobs].record(rows, seconds)
        self._seconds_a_job = seconds / jobs
        if self._draft_model_seconds and (plain_seconds := self._times[1].measured().get(1)):  # one job and one row
            gain = (1 + accepted) * plain_seconds / (seconds + self._draft_model_seconds)
            self._draft_model_gain += (gain - self._draft_model_gain) / 8  # a moving average

    def _may_use_draft_model(self, job: JobState, most: int) -> bool:
        """Return whether to ask the draft model now. While it loses time, it gets only a rare trial."""
        if not (self._runner.has_draft_model and most > 0 and job.room_for_draft):
            return False
        self._passes_without_draft_model += 1
        if self._draft_model_gain < 1 and self._passes_without_draft_model < _PASSES_BETWEEN_DRAFT_MODEL_TRIALS:
            return False
        self._passes_without_draft_model = 0
        return True

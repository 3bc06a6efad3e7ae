"""Decides when a model's own prediction head drafts, and how far, and mixes its drafts with the jobs' copies.

Each predicted token takes a step of the head, which is timed. How often the head is right is learnt from the tokens
that the jobs go on to write, whether or not a draft was verified. So a head that gains nothing is soon asked only in
rare trials.

A copy is a job's own draft, from its prompt or from earlier replies. `most` bounds the drafted tokens of a whole pass.
"""

import time
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul

from tabby_core.api import Draft
from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.pass_times import REQUIRED_GAIN, expected_seconds, size_to_time
from tabby_core.stepping.runner import Feed, Runner

_FIRST_HIT_RATE = 0.7
_MEMORY = 24  # a rate follows about this many of the latest tokens
_CONFIDENCE_BANDS = 5
_STEP_TIMES_KEPT = 9
# An idle head has tokens to catch up on, which makes its first step slow. So trials come several in a row.
_PASSES_BETWEEN_TRIALS, _TRIALS_IN_A_ROW = 64, 4


class HeadDrafts:
    """Asks a runner's `predict`. `Speculation` makes it, and uses it on the engine's thread."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._hit_rate = _FIRST_HIT_RATE  # of a token whose predecessors were right
        # That rate for each band of the head's confidence, which errs low for greedy sampling and high for hot.
        self._hit_rates = [_FIRST_HIT_RATE] * _CONFIDENCE_BANDS
        self._step_seconds: deque[float] = deque(maxlen=_STEP_TIMES_KEPT)
        self._idle_passes = 0
        self._unjudged: list[tuple[JobState, int, Draft]] = []  # the last predictions, each with where it begins

    def improve(
        self, copies: list[Draft], jobs: Sequence[JobState], feeds: Sequence[Feed], most: int, seconds: dict[int, float]
    ) -> list[Draft]:
        """Return a draft for each job: its copy, the head's, or both. `seconds` is the time of a pass by its rows."""
        self._judge()
        # The head goes on from the model's state after a job's last token but one, so a longer feed is beyond it.
        able = [index for index, job in enumerate(jobs) if len(feeds[index].tokens) == 1 and job.room_for_draft > 0]
        if not able or len(jobs) not in seconds:  # a pass without drafts must be timed first
            return copies
        count = self._count(len(jobs), len(able), most, seconds)
        asked = [index for index in able if sum(copies[index].chances) < self._expected(count)]
        if not asked:
            return copies
        started = time.perf_counter()
        next_tokens = {feeds[index].slot: feeds[index].tokens[0] for index in asked}
        predictions = self._runner.predict(next_tokens, count)
        self._step_seconds.append((time.perf_counter() - started) / count)
        drafts = list(copies)
        for index, prediction in zip(asked, predictions, strict=True):
            job = jobs[index]
            self._unjudged.append((job, len(job.tokens), prediction))
            # The head's own chances are replaced by how often it has been right at such confidences.
            chances = list(accumulate((self._hit_rates[band] for band in _bands(prediction)), mul))
            room = job.room_for_draft
            drafts[index] = _mix(copies[index], Draft(prediction.tokens[:room], chances[:room]))
        return drafts

    def _count(self, jobs: int, able: int, most: int, seconds: dict[int, float]) -> int:
        """Return the count of tokens to predict that gives the most output per second. `able` of the `jobs` get any."""
        longest = min(self._runner.max_predicted, most // able)
        # A recurrent model can undo only feeds of this length, which includes the job's own token. After a longer
        # draft it goes back to a copy of the slot and reads the right tokens again, and only one job may risk that.
        undoable = self._runner.max_undoable_feed
        if undoable is not None and undoable > 1:
            longest = min(longest, undoable - 1)
        elif undoable is not None:
            able = 1
        step_seconds = min(self._step_seconds, default=0)  # a disturbance only ever adds time
        best_count = 0
        best_rate = jobs / seconds[jobs] * REQUIRED_GAIN
        for count in range(1, longest + 1):
            rows = jobs + able * count
            size = rows if rows in seconds else size_to_time(rows)
            cost = expected_seconds(size, seconds) + count * step_seconds
            rate = (jobs + able * self._expected(count)) / cost
            if rate > best_rate:
                best_count, best_rate = count, rate
        self._idle_passes = 0 if best_count else self._idle_passes + 1
        is_trial = self._idle_passes % _PASSES_BETWEEN_TRIALS >= _PASSES_BETWEEN_TRIALS - _TRIALS_IN_A_ROW
        return min(1, longest) if is_trial else best_count  # a trial predicts one token, even at a loss

    def _expected(self, count: int) -> float:
        """Return how many of this many predicted tokens are likely to be accepted."""
        return sum(self._hit_rate**depth for depth in range(1, count + 1))

    def _judge(self) -> None:
        """Compare the last predictions with what their jobs have written since, up to the first wrong token."""
        for job, start, prediction in self._unjudged:
            tokens = zip(job.tokens[start:], prediction.tokens, _bands(prediction), strict=False)
            for written, predicted, band in tokens:
                is_hit = written == predicted
                self._hit_rate += (is_hit - self._hit_rate) / _MEMORY
                self._hit_rates[band] += (is_hit - self._hit_rates[band]) / _MEMORY
                if not is_hit:
                    break
        self._unjudged.clear()


def _bands(prediction: Draft) -> list[int]:
    """Return the band of the head's confidence in each token, given the tokens before it."""
    confidences = (chance / before if before else 0 for before, chance in pairwise([1.0, *prediction.chances]))
    return [min(int(confidence * _CONFIDENCE_BANDS), _CONFIDENCE_BANDS - 1) for confidence in confidences]


def _mix(copy: Draft, predicted: Draft) -> Draft:
    """Return the more promising draft. A copy that begins with all the predicted tokens continues them."""
    count = len(predicted.tokens)
    if list(copy.tokens[:count]) == list(predicted.tokens) and copy.chances[count - 1] > 0:
        shared = list(map(max, copy.chances, predicted.chances))
        scale = shared[-1] / copy.chances[count - 1]  # the rest of the copy gains as much as its start has
        return Draft(copy.tokens, [*shared, *(chance * scale for chance in copy.chances[count:])])
    return max(copy, predicted, key=lambda draft: sum(draft.chances))

"""Decides which jobs run and which wait.

No room is reserved for output that may never come. When the cache fills, the newest job of the busiest caller pauses,
and is computed again. It also pauses to let in a caller who has two fewer running, since callers take turns.
"""

import logging

from tabby_core.api import ApiError, EngineError, Media
from tabby_core.runtime.prefixes import common_prefix
from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.prefix_cache import WORTH_SHARING, CacheSlot, Match, PrefixCache
from tabby_core.stepping.runner import Feed, Runner, RunnerLostError
from tabby_core.stepping.stops import Stop, likely_forks
from tabby_core.stepping.turns import TurnOrder, newest_of_busiest

logger = logging.getLogger(__name__)

HEADROOM = 16  # a new job must leave this many tokens of the cache free for each running one


class ScheduledJob:
    """A job that has a slot. Of its `state.tokens`, the model has read `slot.tokens`."""

    def __init__(self, state: JobState, slot: CacheSlot, stops: list[Stop]) -> None:
        self.state = state
        self.caller = state.caller
        self.slot = slot
        self.before_draft: CacheSlot | None = None  # a copy of the slot, during a pass that the runner cannot undo
        self.stops = stops  # the places ahead in the prompt at which a pass must end so that the slot can be saved
        self.in_prefill = True
        self.suspect = False  # it was in a pass that failed, and runs alone until it has caught up

    @property
    def pending(self) -> int:
        """How many tokens the model has yet to read."""
        return len(self.state.tokens) - len(self.slot.tokens)

    @property
    def next_image(self) -> Media | None:
        for media in self.state.media:
            if media.start >= len(self.slot.tokens):
                return media
        return None

    @property
    def reached_image(self) -> Media | None:
        image = self.next_image
        return image if image and image.start == len(self.slot.tokens) else None

    @property
    def runs_alone(self) -> bool:
        return self.suspect or self.reached_image is not None

    def feed(self, most: int) -> Feed:
        """Return the next image whole, or else up to `most` unread tokens, which end at the next image or stop."""
        start = len(self.slot.tokens)
        tokens = self.state.tokens
        if image := self.reached_image:
            end = start + image.length
            return Feed(self.slot.number, start, tokens[start:end], wants_logits=False, media=(image,))
        image = self.next_image
        text_end = image.start if image else len(tokens)
        next_stop = self.stops[0].length if self.stops else text_end
        end = min(start + most, text_end, next_stop)
        wants_logits = end == len(tokens) and self.state.reason is None
        return Feed(self.slot.number, start, tokens[start:end], wants_logits)


class Roster:
    """The jobs that wait, and those that have a slot. The scheduler makes it, and uses it on the engine's thread."""

    def __init__(self, runner: Runner, cache: PrefixCache, waiting: list[JobState]) -> None:
        self.waiting = waiting
        self.running: list[ScheduledJob] = []  # in the order in which they started
        self._runner = runner
        self._sizes = runner.sizes
        self._cache = cache
        self._turns = TurnOrder()

    def drop_cancelled(self) -> None:
        for job in [job for job in self.running if job.state.output.cancelled]:
            if not job.state.has_ended:  # one that has ended stays to read its last tokens into the cache
                self.retire(job)
                job.state.remember_output()  # the server also cancels a good reply, when it finds a stop string
        if self.waiting:
            self.waiting[:] = [state for state in self.waiting if not state.output.cancelled]

    def admit(self) -> None:
        """Start waiting jobs in turn until one does not fit, even by pausing the jobs of a busier caller."""
        if not self.waiting:
            return
        for state in self._turns.first(self._sizes.batch, self.waiting, self.running):
            is_full = len(self.running) >= self._sizes.batch
            if is_full and not newest_of_busiest(self.running, in_favour_of=state.caller):
                return
            match = self._match(state)
            if self._gains_by_waiting(state, match):
                continue
            while not self._fits(state, match):
                to_pause = newest_of_busiest(self.running, in_favour_of=state.caller)
                if not to_pause:
                    return
                self.pause(to_pause)
            self.waiting.remove(state)
            self._start(state, match)

    def pause(self, job: ScheduledJob) -> None:
        """Send a job back to the head of the queue. It will go on from whatever is left of its slot by then."""
        self.retire(job)
        if not job.state.has_ended:
            if not job.in_prefill:
                job.state.send()
            self.waiting.insert(0, job.state)

    def retire(self, job: ScheduledJob) -> None:
        self.running.remove(job)
        self._cache.release(job.slot)

    def fail(self, job: ScheduledJob, error: Exception) -> None:
        self.retire(job)
        job.state.end(_as_api_error(error))

    def fail_running(self, reason: str) -> None:
        for job in self.running:
            job.state.end(EngineError(reason, status=503))
        self.running.clear()

    def _match(self, state: JobState) -> Match:
        """Return the longest cached start of the job's tokens. RAM and disk are searched only the first time."""
        keys = state.cache_keys()
        if not state.has_searched_stores:
            state.has_searched_stores = True
            self._cache.restore_for(keys, state.scope)
        match = self._cache.match(keys, state.scope)
        usable_length = state.outside_images(match.length)
        if usable_length < match.length:  # the match ends inside an image
            return self._cache.match(keys[: usable_length + 1], state.scope)  # a match leaves out the last of the keys
        return match

    def _fits(self, state: JobState, match: Match) -> bool:
        """Return whether the batch and the cache have room for this job, beside what the running ones have to read."""
        promised = sum(job.pending + HEADROOM for job in self.running)
        needed = self._cache.busy_room(match) + promised + len(state.tokens) - match.length
        return len(self.running) < self._sizes.batch and needed <= self._sizes.cache

    def _gains_by_waiting(self, state: JobState, match: Match) -> bool:
        """Return whether another job is about to compute the same prefix, as with `n` choices or a quick next turn."""
        for other in self.running:
            is_reading = other.in_prefill or other.state.has_ended
            if other.state.scope != state.scope or not is_reading:
                continue
            common = common_prefix(other.state.cache_keys(), state.cache_keys())
            computed = max(match.length, len(other.slot.tokens))
            least_gain = WORTH_SHARING if other.in_prefill else 1  # a reply's last tokens take only a moment
            if common - computed >= least_gain:
                return True
        return False

    def _start(self, state: JobState, match: Match) -> None:
        try:
            # The server has checked that the model reads images, but a restart may have changed the model since.
            if state.media and not self._runner.media_types:
                raise EngineError("the model was loaded again without its vision", status=503)
            state.take_forced()
            slot = self._cache.acquire(match)
        except RunnerLostError:
            self.waiting.insert(0, state)
            raise
        except Exception as error:
            state.end(_as_api_error(error))
            return
        state.start(match.length)
        self._turns.note_start(state.caller)
        has_new_preamble = state.preamble_length > match.length
        stops = [Stop(state.preamble_length, is_lasting=True)] if self._cache.disk and has_new_preamble else []
        if not self._runner.rewinds:  # it may be unable to reuse part of a slot, so it gets copies along the way
            forks = likely_forks(state, match.seen)
            self._cache.review_checkpoints(state.cache_keys(), state.scope, [fork.length for fork in forks])
            stops += [fork for fork in forks if fork.length >= match.length + WORTH_SHARING]
        self.running.append(ScheduledJob(state, slot, sorted(set(stops))))


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    logger.error("A job failed", exc_info=error)
    return EngineError(f"generation failed: {type(error).__name__}: {error}")

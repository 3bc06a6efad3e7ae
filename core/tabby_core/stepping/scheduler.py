"""Decides what each forward pass holds. This module has no threads and no model, and `step` is all that happens.

Every pass has one token of each sequence that is decoding, and a bounded chunk of the prompts, shared evenly. No room
is reserved for output that may never come. When the cache fills, the newest sequence of the busiest caller pauses, and
is computed again. It also pauses to let in a caller who has two fewer running, since callers take turns. A pass without
prompts may also verify drafted tokens, which `speculation` chooses. If the runner could not remove those again, the
job's slot is copied first. While a model in a child process runs a pass, this thread sends output and computes masks.

A slot is the model's memory of one sequence, and a feed is the tokens that one pass appends to it. A job keeps its
prompt and output in `state.tokens`, and `slot.tokens` is the part that the model has read. An empty `Chunk` tells the
server that a job is alive although it has no output.
"""

import logging
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice

from msgspec import structs

from tabby_core.api import ApiError, Chunk, EngineError, Media
from tabby_core.runtime.prefixes import common_prefix
from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.prefix_cache import WORTH_SHARING, CacheSlot, Match, PrefixCache
from tabby_core.stepping.recurrent_drafts import needs_copy
from tabby_core.stepping.runner import Feed, Logits, Runner, RunnerLostError
from tabby_core.stepping.speculation import Speculation
from tabby_core.stepping.stops import Stop, likely_forks
from tabby_core.stepping.stores.disk import DiskCache
from tabby_core.stepping.stores.ram import RamCache
from tabby_core.stepping.turns import TurnOrder, newest_of_busiest

logger = logging.getLogger(__name__)

UNREAD_END = 4  # up to this many tokens at a reply's end are left for the next turn, which saves a pass
HEADROOM = 16  # tokens for each running sequence that a newcomer must leave free


class ScheduledJob:
    """A job that has a slot, and so takes part in forward passes."""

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
        """How many of the job's tokens the model has yet to read."""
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
            return Feed(
                self.slot.number, start, tokens[start : start + image.length], wants_logits=False, media=(image,)
            )
        image = self.next_image
        text_end = image.start if image else len(tokens)
        next_stop = self.stops[0].length if self.stops else text_end
        end = min(start + most, text_end, next_stop)
        wants_logits = end == len(tokens) and self.state.reason is None  # a reply that has a `reason` is complete
        return Feed(self.slot.number, start, tokens[start:end], wants_logits)


class Scheduler:
    """Runs jobs on one runner, in shared passes. `SteppingEngine` makes it, and calls it on the engine's thread."""

    def __init__(self, runner: Runner, disk: DiskCache | None = None, ram: RamCache | None = None) -> None:
        self.waiting: deque[JobState] = deque()
        self.running: list[ScheduledJob] = []
        self.cache = PrefixCache(runner, disk, ram)
        self.forward_passes = 0
        self.failures_in_a_row = 0  # jobs that the model failed since its last good pass
        self._runner = runner
        self._sizes = runner.sizes
        self._turns = TurnOrder()
        self._speculation = Speculation(runner) if runner.max_logit_rows > 1 else None

    def step(self) -> None:
        """Start the jobs that fit. Then run a pass for each job that must be alone, and one for all the others."""
        self._drop_cancelled()
        self._admit()
        is_encoding = False  # only one image is encoded at a time, so a step has one slice of that work
        for alone in [running for running in self.running if running.runs_alone]:
            image = alone.reached_image
            if image and (is_encoding or not self._try_to_finish_encoding(image)):
                is_encoding = True
                alone.state.output.put(Chunk())
            else:
                self._run([alone])
        self._run([running for running in self.running if not running.runs_alone])

    def fail_all(self, message: str, status: int) -> None:
        for state in (*(running.state for running in self.running), *self.waiting):
            state.end(EngineError(message, status=status))
        self.running.clear()
        self.waiting.clear()

    def _try_to_finish_encoding(self, image: Media) -> bool:
        """Encode an image for a moment, and return whether its pass may run."""
        try:
            return self._runner.prepare_media(image)
        except RunnerLostError:
            raise
        except Exception:
            logger.exception("An image could not be encoded ahead of its pass")
            return True  # the pass tries again, and an error there fails the job

    def _drop_cancelled(self) -> None:
        for running in [running for running in self.running if running.state.output.cancelled]:
            if not running.state.has_ended:  # one that has ended stays to read its last tokens into the cache
                self._retire(running)
                running.state.remember_output()  # the server also cancels a good reply, when it finds a stop string
        if self.waiting:
            self.waiting = deque(state for state in self.waiting if not state.output.cancelled)

    def _admit(self) -> None:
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
                self._pause(to_pause)
            self.waiting.remove(state)
            self._start(state, match)

    def _match(self, state: JobState) -> Match:
        """Return the longest cached start of the job's tokens. RAM and disk are searched only the first time."""
        keys = state.cache_keys()
        if not state.has_searched_stores:
            state.has_searched_stores = True
            self.cache.restore_for(keys, state.scope)
        match = self.cache.match(keys, state.scope)
        usable_length = state.outside_images(match.length)
        if usable_length < match.length:  # the match ends inside an image
            return self.cache.match(keys[: usable_length + 1], state.scope)  # a match leaves out the last of the keys
        return match

    def _fits(self, state: JobState, match: Match) -> bool:
        """Return whether the batch and the cache have room for this job, beside what the running ones have to read."""
        promised = sum(running.pending + HEADROOM for running in self.running)
        needed = self.cache.busy_room(match) + promised + len(state.tokens) - match.length
        return len(self.running) < self._sizes.batch and needed <= self._sizes.cache

    def _gains_by_waiting(self, state: JobState, match: Match) -> bool:
        """Return whether another job is about to compute the same prefix, as with `n` choices or a quick next turn.

        That job is reading either its prompt, or the last tokens of a reply that has ended. The latter takes only a
        moment, so a single token is worth that wait.
        """
        for other in self.running:
            is_reading = other.in_prefill or other.state.has_ended
            if other.state.scope != state.scope or not is_reading:
                continue
            common = common_prefix(other.state.cache_keys(), state.cache_keys())
            computed = max(match.length, len(other.slot.tokens))
            least_gain = WORTH_SHARING if other.in_prefill else 1
            if common - computed >= least_gain:
                return True
        return False

    def _start(self, state: JobState, match: Match) -> None:
        """Give a job a slot that holds its match, and plan where in its prompt that slot is to be saved."""
        try:
            state.take_forced()
            slot = self.cache.acquire(match)
        except RunnerLostError:
            self.waiting.appendleft(state)
            raise
        except Exception as error:
            state.end(_as_api_error(error))
            return
        state.start(match.length)
        self._turns.note_start(state.caller)
        has_new_preamble = state.preamble_length > match.length  # that is, the instructions and tools are not cached
        stops = [Stop(state.preamble_length, is_lasting=True)] if self.cache.disk and has_new_preamble else []
        if not self._runner.rewinds:  # it may be unable to reuse part of a slot, so it gets copies along the way
            forks = likely_forks(state, match.seen)
            self.cache.review_checkpoints(state.cache_keys(), state.scope, [fork.length for fork in forks])
            forks_ahead = [fork for fork in forks if fork.length >= match.length + WORTH_SHARING]
            stops = sorted({*stops, *forks_ahead})
        self.running.append(ScheduledJob(state, slot, stops))

    def _run(self, group: list[ScheduledJob]) -> None:
        """Run one pass for these jobs, and let each sample from its own rows. Jobs pause until the pass fits."""
        feeds = self._plan(group)
        while not self.cache.make_room(sum(len(feed.tokens) for feed in feeds.values())):
            newest = newest_of_busiest(self.running)
            assert newest
            self._pause(newest)
            feeds.pop(newest, None)
        if not feeds:
            return
        drafts = self._drafts(feeds)
        sent = [_with_draft(feed, drafts.get(running, ())) for running, feed in feeds.items()]
        # Speculation compares passes that differ only in their drafts, so it is not told of those that read more.
        is_timed = not any(running.in_prefill or len(feed.tokens) > 1 for running, feed in feeds.items())
        self.forward_passes += 1
        started = time.perf_counter()
        try:
            rows = iter(self._forward(list(feeds), sent))
        except RunnerLostError:
            raise
        except Exception as error:
            self._recover(list(feeds), error)
            return
        seconds = time.perf_counter() - started
        self.failures_in_a_row = 0
        for running, feed in feeds.items():
            self.cache.extend(running.slot, running.state.cache_keys(feed.position, feed.position + len(feed.tokens)))
        accepted = 0
        for running, feed in zip(feeds, sent, strict=True):
            row_count = feed.logit_rows if feed.wants_logits else 0
            job_rows = list(islice(rows, row_count))
            try:
                accepted += self._advance(running, job_rows, drafts.get(running, ()))
            except RunnerLostError:
                raise
            except Exception as error:
                self._fail(running, error)
        if self._speculation and is_timed:
            self._speculation.record(len(sent), sum(len(feed.tokens) for feed in sent), seconds, accepted)

    def _forward(self, jobs: list[ScheduledJob], feeds: list[Feed]) -> Sequence[Logits]:
        """Run a pass, and return its logits. Meanwhile, send the last pass's tokens and prepare for the next ones."""
        forward_pass = self._runner.start_forward(feeds)
        try:
            for running in self.running:
                if not running.in_prefill:
                    running.state.send_if_due()
            # A pass on the CPU has all cores, so work that may not be needed would slow it.
            if self._runner.device != "cpu":
                for running, feed in zip(jobs, feeds, strict=True):
                    if feed.wants_logits and forward_pass.is_running():
                        running.state.work_ahead()
        finally:  # the runner takes no other call until its pass has been collected
            rows = forward_pass.logits()
        wanted = sum(feed.logit_rows for feed in feeds if feed.wants_logits)
        if len(rows) != wanted:  # jobs would then sample from each other's logits
            raise EngineError(f"the runner returned {len(rows)} rows of logits, and its feeds want {wanted}")
        return rows

    def _drafts(self, feeds: dict[ScheduledJob, Feed]) -> dict[ScheduledJob, Sequence[int]]:
        """Return the tokens to verify after each feed. A pass that reads a prompt has none, as it is long already."""
        if self._speculation is None or any(job.in_prefill or not feed.wants_logits for job, feed in feeds.items()):
            return {}
        rows = sum(len(feed.tokens) for feed in feeds.values())
        try:
            states = [job.state for job in feeds]
            chosen = self._speculation.drafts(states, [*feeds.values()], self._sizes.chunk - rows)
            drafts = {job: draft for job, draft in zip(feeds, chosen, strict=True) if draft}
            if not drafts:
                return {}
            lengths = [len(feed.tokens) + len(drafts.get(job, ())) for job, feed in feeds.items()]
            # If the runner could not undo this pass, each job with a draft gets a copy of its slot to go back to.
            at_risk = list(drafts) if needs_copy(lengths, self._runner.max_undoable_feed) else []
            for job in at_risk:
                job.before_draft = self.cache.fork(job.slot)
        except RunnerLostError:
            raise
        except Exception:
            logger.exception("Drafting failed, so speculation is off until the model is loaded again")
            self._speculation = None
            return {}
        if all(job.before_draft for job in at_risk) and self.cache.make_room(sum(lengths)):
            return drafts
        for job in at_risk:  # there is no room for the copies or the drafts, so the pass goes without
            self._drop_copy(job)
        return {}

    def _plan(self, group: list[ScheduledJob]) -> dict[ScheduledJob, Feed]:
        """Give each job one token and an even share of the chunk. What short prompts leave goes to the long ones."""
        budget = self._sizes.chunk
        if any(not running.in_prefill for running in self.running):
            budget //= 4  # a long pass would stall the jobs that are streaming
        else:
            budget = max(budget - len(group), 0)  # kernels are fastest at a round number of rows, such as the chunk
        feeds = {}
        still_running = (running for running in group if running in self.running)
        shortest_first = sorted(still_running, key=lambda running: running.pending)
        for index, running in enumerate(shortest_first):
            jobs_left = len(shortest_first) - index
            feed = running.feed(1 + budget // jobs_left)
            feeds[running] = feed
            budget -= len(feed.tokens) - 1
        return feeds

    def _advance(self, running: ScheduledJob, rows: list[Logits], draft: Sequence[int]) -> int:
        """Let a job go on after a pass, and return how many of its drafted tokens were right."""
        state = running.state
        has_reached_stop = running.stops and running.stops[0].length == len(running.slot.tokens)
        if has_reached_stop:
            stop = running.stops.pop(0)
            if stop.length == state.preamble_length:
                self.cache.save_preamble(running.slot)
            if not self._runner.rewinds:
                self.cache.checkpoint(running.slot, is_lasting=stop.is_lasting)
        if not running.pending:
            running.in_prefill = running.suspect = False
        accepted = 0
        if draft:
            try:
                accepted = state.verify(rows, draft)
            finally:
                self._keep_accepted(running, draft, accepted)
        elif rows:
            state.advance(rows[0])
            # A banned string has taken tokens back. The last that is left must be read again, for its logits.
            if running.pending < 0 and not self.cache.shorten(running.slot, len(state.tokens) - 1):
                self._pause(running)
        elif not state.has_ended:  # it is still reading its prompt
            state.output.put(Chunk())
        if state.reason is not None and not running.in_prefill:
            state.end()
            # Tokens that a grammar forced at the reply's end are still unread. If there are many, the job stays to read
            # them after the client has its answer, because the next turn's prompt will have them.
            if running.pending <= UNREAD_END:
                self._retire(running)
        return accepted

    def _keep_accepted(self, running: ScheduledJob, draft: Sequence[int], accepted: int) -> None:
        """Remove a draft's rejected tokens. A job that goes back to its copy then reads the others again."""
        self.cache.extend(running.slot, draft[:accepted])
        if accepted < len(draft):
            if running.before_draft:
                running.slot, running.before_draft = running.before_draft, running.slot
            else:
                self._runner.truncate(running.slot.number, len(running.slot.tokens))
        self._drop_copy(running)

    def _drop_copy(self, running: ScheduledJob) -> None:
        if copy := running.before_draft:
            running.before_draft = None
            self.cache.discard(copy)

    def _recover(self, group: list[ScheduledJob], error: Exception) -> None:
        """Let each job of a failed pass try alone, since the error does not say which is at fault. Fail a lone one."""
        for running in group:
            self._drop_copy(running)
            self.cache.roll_back(running.slot)
            running.suspect = True
        if len(group) == 1:
            self.failures_in_a_row += 1
            self._fail(group[0], error)
        else:
            logger.warning("A forward pass failed, and its %d sequences will try alone: %r", len(group), error)

    def _fail(self, running: ScheduledJob, error: Exception) -> None:
        self._retire(running)
        running.state.end(_as_api_error(error))

    def _pause(self, running: ScheduledJob) -> None:
        """Send a job back to the head of the queue. It will go on from whatever is left of its slot by then."""
        self._retire(running)
        if not running.state.has_ended:
            if not running.in_prefill:
                running.state.send()
            self.waiting.appendleft(running.state)

    def _retire(self, running: ScheduledJob) -> None:
        self.running.remove(running)
        self.cache.release(running.slot)


def _with_draft(feed: Feed, draft: Sequence[int]) -> Feed:
    return structs.replace(feed, tokens=[*feed.tokens, *draft], logit_rows=1 + len(draft)) if draft else feed


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    logger.error("A job failed", exc_info=error)
    return EngineError(f"generation failed: {type(error).__name__}: {error}")

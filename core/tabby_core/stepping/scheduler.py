"""Decides what each forward pass holds. This module has no threads and no model, and `step` is all that happens.

Every pass has one token of each job that is decoding, and a bounded chunk of the prompts, shared evenly. A pass without
prompts may also verify drafted tokens, which `speculation` chooses. If the runner could not remove those again, the
job's slot is copied first. While a model in a child process runs a pass, this thread sends output and computes masks.
"""

import logging
import time
from collections.abc import Sequence
from itertools import islice

from msgspec import structs

from tabby_core.api import Chunk, EngineError, Media
from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.prefix_cache import PrefixCache
from tabby_core.stepping.recurrent_drafts import needs_copy
from tabby_core.stepping.roster import Roster, ScheduledJob
from tabby_core.stepping.runner import Feed, Logits, Runner, RunnerLostError
from tabby_core.stepping.speculation import Speculation
from tabby_core.stepping.turns import newest_of_busiest

logger = logging.getLogger(__name__)

UNREAD_END = 4  # up to this many tokens at a reply's end are left for the next turn, which saves a pass


class Scheduler:
    """Runs jobs on one runner, in shared passes. `SteppingEngine` makes it, and calls it on the engine's thread."""

    def __init__(self, runner: Runner, cache: PrefixCache, waiting: list[JobState]) -> None:
        """The caller adds new jobs to `waiting`."""
        self.roster = Roster(runner, cache, waiting)
        self.cache = cache
        self.forward_passes = 0
        self.failures_in_a_row = 0  # jobs that the model failed since its last good pass
        self._runner = runner
        self._sizes = runner.sizes
        self._speculation = Speculation(runner) if runner.max_logit_rows > 1 else None

    def step(self) -> None:
        """Start the jobs that fit. Then run a pass for each job that must be alone, and one for all the others."""
        self.roster.drop_cancelled()
        self.roster.admit()
        is_encoding = False  # only one image is encoded at a time, so a step has one slice of that work
        for alone in [job for job in self.roster.running if job.runs_alone]:
            image = alone.reached_image
            if image and (is_encoding or not self._try_to_finish_encoding(image)):
                is_encoding = True
                alone.state.output.put(Chunk())  # shows the server that the engine does not hang
            else:
                self._run([alone])
        self._run([job for job in self.roster.running if not job.runs_alone])

    def _try_to_finish_encoding(self, image: Media) -> bool:
        """Encode an image for a moment, and return whether its pass may run."""
        try:
            return self._runner.prepare_media(image)
        except RunnerLostError:
            raise
        except Exception:
            logger.exception("An image could not be encoded ahead of its pass")
            return True  # the pass tries again, and an error there fails the job

    def _run(self, group: list[ScheduledJob]) -> None:
        """Run one pass for these jobs, and let each sample from its own rows. Jobs pause until the pass fits."""
        feeds = self._plan(group)
        while not self.cache.make_room(sum(len(feed.tokens) for feed in feeds.values())):
            newest = newest_of_busiest(self.roster.running)
            assert newest
            self.roster.pause(newest)
            feeds.pop(newest, None)
        if not feeds:
            return
        drafts = self._drafts(feeds)
        sent = [_with_draft(feed, drafts.get(job, ())) for job, feed in feeds.items()]
        # Speculation compares passes that differ only in their drafts, so it is not told of those that read more.
        is_timed = not any(job.in_prefill or len(feed.tokens) > 1 for job, feed in feeds.items())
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
        for job, feed in feeds.items():
            self.cache.extend(job.slot, job.state.cache_keys(feed.position, feed.position + len(feed.tokens)))
        accepted = 0
        for job, feed in zip(feeds, sent, strict=True):
            job_rows = list(islice(rows, feed.logit_rows)) if feed.wants_logits else []
            try:
                accepted += self._advance(job, job_rows, drafts.get(job, ()))
            except RunnerLostError:
                raise
            except Exception as error:
                self.roster.fail(job, error)
        if self._speculation and is_timed:
            self._speculation.record(len(sent), sum(len(feed.tokens) for feed in sent), seconds, accepted)

    def _forward(self, jobs: list[ScheduledJob], feeds: list[Feed]) -> Sequence[Logits]:
        """Run a pass, and return its logits. Meanwhile, send the last pass's tokens and prepare for the next ones."""
        forward_pass = self._runner.start_forward(feeds)
        try:
            for job in self.roster.running:
                if not job.in_prefill:
                    job.state.send_if_due()
            # A pass on the CPU has all cores, so work that may not be needed would slow it.
            if self._runner.device != "cpu":
                for job, feed in zip(jobs, feeds, strict=True):
                    if feed.wants_logits and forward_pass.is_running():
                        job.state.work_ahead()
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
            chosen = self._speculation.drafts([job.state for job in feeds], [*feeds.values()], self._sizes.chunk - rows)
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
        if any(not job.in_prefill for job in self.roster.running):
            budget //= 4  # a long pass would stall the jobs that are streaming
        else:
            budget = max(budget - len(group), 0)  # kernels are fastest at a round number of rows, such as the chunk
        feeds = {}
        still_running = (job for job in group if job in self.roster.running)
        shortest_first = sorted(still_running, key=lambda job: job.pending)
        for index, job in enumerate(shortest_first):
            jobs_left = len(shortest_first) - index
            feeds[job] = feed = job.feed(1 + budget // jobs_left)
            budget -= len(feed.tokens) - 1
        return feeds

    def _advance(self, job: ScheduledJob, rows: list[Logits], draft: Sequence[int]) -> int:
        """Let a job go on after a pass, and return how many of its drafted tokens were right."""
        state = job.state
        if job.stops and job.stops[0].length == len(job.slot.tokens):
            stop = job.stops.pop(0)
            if stop.length == state.preamble_length:
                self.cache.save_preamble(job.slot)
            if not self._runner.rewinds:
                self.cache.checkpoint(job.slot, is_lasting=stop.is_lasting)
        if not job.pending:
            job.in_prefill = job.suspect = False
        accepted = 0
        if draft:
            try:
                accepted = state.verify(rows, draft)
            finally:
                self._keep_accepted(job, draft, accepted)
        elif rows:
            state.advance(rows[0])
            # A banned string has taken tokens back. The last that is left must be read again, for its logits.
            if job.pending < 0 and not self.cache.shorten(job.slot, len(state.tokens) - 1):
                self.roster.pause(job)
        elif not state.has_ended:  # it is still reading its prompt, and an empty chunk shows that it does not hang
            state.output.put(Chunk())
        if state.reason is not None and not job.in_prefill:
            state.end()
            # Tokens that a grammar forced at the reply's end are still unread. If there are many, the job stays to read
            # them after the client has its answer, because the next turn's prompt will have them.
            if job.pending <= UNREAD_END:
                self.roster.retire(job)
        return accepted

    def _keep_accepted(self, job: ScheduledJob, draft: Sequence[int], accepted: int) -> None:
        """Remove a draft's rejected tokens. A job that goes back to its copy then reads the others again."""
        self.cache.extend(job.slot, draft[:accepted])
        if accepted < len(draft):
            if job.before_draft:
                job.slot, job.before_draft = job.before_draft, job.slot
            else:
                self._runner.truncate(job.slot.number, len(job.slot.tokens))
        self._drop_copy(job)

    def _drop_copy(self, job: ScheduledJob) -> None:
        if copy := job.before_draft:
            job.before_draft = None
            self.cache.discard(copy)

    def _recover(self, group: list[ScheduledJob], error: Exception) -> None:
        """Let each job of a failed pass try alone, since the error does not say which is at fault. Fail a lone one."""
        for job in group:
            self._drop_copy(job)
            self.cache.roll_back(job.slot)
            job.suspect = True
        if len(group) == 1:
            self.failures_in_a_row += 1
            self.roster.fail(group[0], error)
        else:
            logger.warning("A forward pass failed, and its %d sequences will try alone: %r", len(group), error)


def _with_draft(feed: Feed, draft: Sequence[int]) -> Feed:
    return structs.replace(feed, tokens=[*feed.tokens, *draft], logit_rows=1 + len(draft)) if draft else feed

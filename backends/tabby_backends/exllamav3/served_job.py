"""The server's side of a job: it runs the controller and the drafter, and passes the model's output on."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile

from msgspec import structs

from tabby_backends.exllamav3.messages import FORCED_DRAFT_LENGTH, Arrival, Outlook
from tabby_core.api import ApiError, Chunk, Done, EngineError, Job, Output
from tabby_core.stepping.threaded_engine import HEARTBEAT_SECONDS
from tabby_core.stepping.thrifty_drafter import ThriftyDrafter

logger = logging.getLogger(__name__)


class ServedJob:
    """A job that only the engine's thread uses. No method raises: a controller that fails ends its own job."""

    def __init__(self, job: Job, output: Output, vocab_size: int, *, fast_forward: bool) -> None:
        self.output = output
        self.has_started = False
        self.has_ended = False
        self._has_moved = True  # whether its tokens have changed since its last outlook
        self._job = job
        self._vocab_size = vocab_size
        self._fast_forward = fast_forward
        # A banned string takes tokens back out of the output, which a drafter does not expect.
        self._drafter = ThriftyDrafter(None if job.sampling.banned_strings else job.drafter, vocab_size)
        self._generated: list[int] = []
        self._undelivered: list[Chunk | Done | ApiError] = []

    @property
    def needs_outlook(self) -> bool:
        return self._has_moved and (self._job.controller is not None or self._drafter.is_working)

    def arrival(self, number: int) -> Arrival:
        self._has_moved = True
        plain = structs.replace(self._job, controller=None, drafter=None, on_start=None, token_bytes=())
        return Arrival(number, plain, self._job.controller is not None)

    def outlook(self, room: int, allowance: float) -> Outlook:
        """Return the mask, and at most `room` forced or else drafted tokens. `allowance` is for `ThriftyDrafter`."""
        self._has_moved = False
        if forced := self._forced(min(room, FORCED_DRAFT_LENGTH)):
            return Outlook(self.mask(), forced)
        if self._job.max_tokens:
            room = min(room, self._job.max_tokens - len(self._generated) - 1)  # A pass samples a token past its draft.
        if room < 1 or not self._drafter.is_working:
            return Outlook(self.mask())
        return Outlook(self.mask(), draft=self._drafter.propose_within(allowance, self._generated, room))

    def mask(self) -> bytes | None:
        with self._guarded():
            if self._job.controller is not None and not self.has_ended:
                return self._job.controller.mask()
        return None

    def deliver(self) -> None:
        """Hand the output to the request. A job that has had none for a while gets a sign that the queue moves."""
        items, self._undelivered = self._undelivered, []
        if not items and not self.has_ended and time.monotonic() - self.output.last_put > HEARTBEAT_SECONDS:
            items = [Chunk()]
        with suppress(RuntimeError):  # The event loop has closed, so nobody is reading.
            for item in items:
                self.output.put(item)

    def remember_output(self) -> None:
        """Keep a reply for later drafts if it was cancelled, which is also how a stop string ends it."""
        if not self.has_ended:
            self._drafter.finish(self._generated)

    def fail(self, error: ApiError) -> None:
        if not self.has_ended:
            self.put(error)
        self.deliver()

    # The events from the model's side call the next five methods.

    def start(self, prompt_tokens: int) -> None:
        self.has_started = True
        self.output.prompt_tokens = prompt_tokens
        if self._job.on_start:
            self._job.on_start()

    def accept(self, token_id: int) -> None:
        self.has_started = self._has_moved = True
        with self._guarded():
            if self._job.controller is not None:
                self._job.controller.accept(token_id)

    def rewind(self, count: int) -> None:
        self._has_moved = True
        with self._guarded():
            if self._job.controller is not None:
                self._job.controller.rewind(count)

    def count(self, cached: int, drafted: int, accepted: int) -> None:
        self.output.cached_tokens = cached
        self.output.drafted_tokens, self.output.accepted_tokens = drafted, accepted

    def put(self, item: Chunk | Done | ApiError) -> None:
        self._undelivered.append(item)
        if isinstance(item, Chunk):
            self._generated += item.token_ids
            if item.token_ids:
                self._has_moved = True
            return
        self.has_ended = True
        if isinstance(item, Done):
            self._drafter.finish(self._generated)

    def _forced(self, most: int) -> list[int]:
        """Return the tokens that the controller forces next, up to the first that the model cannot read."""
        controller = self._job.controller
        if most and self._fast_forward and controller is not None:
            with self._guarded():
                return list(takewhile(lambda token: 0 <= token < self._vocab_size, controller.forced()))[:most]
        return []

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self.put(error)
        except Exception as error:
            logger.exception("A job's controller failed")
            self.put(EngineError(f"The grammar failed: {error}"))

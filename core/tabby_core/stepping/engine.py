"""The thread that owns a runner and steps its scheduler, and the `Engine` that the event loop sees of it."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue

from tabby_core.api import Chunk, Engine, EngineError, Job, Output
from tabby_core.stepping.decoding import JobState
from tabby_core.stepping.runner import Runner
from tabby_core.stepping.sampler import SAMPLERS
from tabby_core.stepping.scheduler import Scheduler

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
STUCK_SECONDS = 300.0
BROKEN_AFTER_FAILURES = 3


class SteppingEngine(Engine):
    samplers = SAMPLERS
    takes_controller = True
    gives_logprobs = True
    context_length: int
    vocab_size: int

    def __init__(self, load: Callable[[], Runner], *, fast_forward: bool = True) -> None:
        """Blocks while `load` runs on the engine's own thread.

        OpenMP keeps a team of workers for each thread that has computed, and a second team slows the first.
        """
        self._fast_forward = fast_forward
        self._inbox: SimpleQueue[JobState | None] = SimpleQueue()
        self._door = threading.Lock()  # nothing enters the inbox once `_stopped` is set
        self._stopped: str | None = None
        self._step_began: float | None = None
        loaded: Future[Runner] = Future()
        self._thread = threading.Thread(target=self._live, args=(load, loaded), name="tabby-stepping", daemon=True)
        self._thread.start()
        runner = loaded.result()
        self.context_length = runner.sizes.context
        self.max_batch_size = runner.sizes.batch
        self.vocab_size = runner.vocab_size
        self.device = runner.device

    @property
    def forward_passes(self) -> int:
        return self._scheduler.forward_passes

    async def submit(self, job: Job, output: Output) -> None:
        decoding = JobState(
            job, output, vocab_size=self.vocab_size, context=self.context_length, fast_forward=self._fast_forward
        )
        with self._door:
            if self._stopped is not None:
                raise EngineError(self._stopped, status=503)
            self._inbox.put(decoding)

    def fault(self) -> str | None:
        if self._stopped is not None:
            return self._stopped
        if (began := self._step_began) is not None and time.monotonic() - began > STUCK_SECONDS:
            return f"a forward pass has run for over {STUCK_SECONDS:g} seconds"
        if (failures := self._scheduler.failures_in_a_row) >= BROKEN_AFTER_FAILURES:
            return f"the model failed its last {failures} jobs"
        return None

    async def close(self) -> None:
        self._stop("the model was unloaded")
        await asyncio.to_thread(self._thread.join)

    def _stop(self, reason: str) -> None:
        with self._door:
            self._stopped = self._stopped or reason
            self._inbox.put(None)

    def _live(self, load: Callable[[], Runner], loaded: Future[Runner]) -> None:
        try:
            runner = load()
            self._scheduler = Scheduler(runner)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(runner)
        with closing(runner):
            try:
                self._step_until_stopped()
            except Exception as error:
                log.exception("The engine has stopped")
                self._stop(f"the engine has stopped: {type(error).__name__}: {error}")
            self._read_inbox()
            self._scheduler.fail_all(str(self._stopped), 503)

    def _step_until_stopped(self) -> None:
        scheduler, last_heartbeat = self._scheduler, 0.0
        while True:
            self._step_began = None
            if not scheduler.running and not scheduler.waiting and (first := self._inbox.get()):
                scheduler.waiting.append(first)
            self._read_inbox()
            if self._stopped is not None:
                return
            self._step_began = now = time.monotonic()
            scheduler.step()
            if now - last_heartbeat >= HEARTBEAT_SECONDS:  # a queue that moves must not look like a hang
                last_heartbeat = now
                for decoding in scheduler.waiting:
                    decoding.output.put(Chunk())

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            if decoding := self._inbox.get():
                self._scheduler.waiting.append(decoding)

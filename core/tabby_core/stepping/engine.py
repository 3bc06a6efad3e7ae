"""An `Engine` for any `Runner`: a thread that owns the runner and steps its scheduler.

If the runner is lost, as when its process crashes, the jobs that were running fail and the thread loads it again.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from tabby_core.api import Attachment, Chunk, Engine, EngineError, Job, Output
from tabby_core.runtime.threads import run_detached
from tabby_core.stepping.decoding import JobState
from tabby_core.stepping.disk_cache import DiskCache
from tabby_core.stepping.runner import Runner, RunnerLostError
from tabby_core.stepping.sampler import SAMPLERS
from tabby_core.stepping.scheduler import Scheduler
from tabby_core.stepping.settings import SteppingSettings

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
STUCK_SECONDS = 300.0
BROKEN_AFTER_FAILURES = 3
RESTART_DELAYS = (0, 1, 2, 4, 8, 15, 30, 60)  # the seconds before each restart in a row
STABLE_SECONDS = 60  # after a runner has lasted this long, the delays begin again

_SECONDS_BEFORE_ABORT = 1
# A state is written whole, and the next job may have to wait for that. So between an agent's turns it is written only
# once this share of it is new, and it is always written before it is evicted or unloaded.
_SHARE_WORTH_SAVING = 0.08


class SteppingEngine(Engine):
    """Runs a backend's `Runner` with continuous batching and a prefix cache. A backend makes it in `load`."""

    samplers = SAMPLERS
    takes_controller = True
    gives_logprobs = True
    takes_turns = True
    context_length: int
    vocab_size: int

    def __init__(
        self,
        load: Callable[[], Runner],
        *,
        fast_forward: bool = True,
        disk_cache_dir: str | None = None,
        disk_cache_size: float = 50,
    ) -> None:
        """Block while `load` runs on the engine's own thread.

        It runs there because OpenMP keeps a team of workers for each thread that has computed, and a second team slows
        the first. The other arguments are the config keys of the same names.
        """
        self._load = load
        self._disk_cache_dir = Path(disk_cache_dir).expanduser().absolute() if disk_cache_dir else None
        self._disk_cache_bytes = int(disk_cache_size * 1e9)
        self._fast_forward = fast_forward
        self._inbox: SimpleQueue[JobState | None] = SimpleQueue()
        self._images: SimpleQueue[tuple[Attachment, Future[list[int]]]] = SimpleQueue()  # these wait for their ids
        self._waiting: deque[JobState] = deque()  # these outlive a restart
        self._inbox_lock = threading.Lock()  # nothing enters the inbox once `_stopped` is set
        self._stopped: str | None = None
        self._has_stopped = threading.Event()
        self._restarting: str | None = None
        self._restart_failed = False
        self._step_began: float | None = None
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._live, args=(loaded,), name="tabby-stepping", daemon=True)
        self._thread.start()
        loaded.result()

    @classmethod
    def configured(cls, load: Callable[[], Runner], settings: SteppingSettings) -> "SteppingEngine":
        """Return an engine that has a model's own values for the keys."""
        return cls(
            load,
            fast_forward=settings.fast_forward,
            disk_cache_dir=settings.disk_cache_dir,
            disk_cache_size=settings.disk_cache_size,
        )

    @property
    def forward_passes(self) -> int:
        return self._scheduler.forward_passes

    async def submit(self, job: Job, output: Output) -> None:
        state = JobState(
            job, output, vocab_size=self.vocab_size, context=self.context_length, fast_forward=self._fast_forward
        )
        with self._inbox_lock:
            self._require_running()
            self._inbox.put(state)

    def media_ids(self, attachment: Attachment) -> list[int]:
        """Ask the runner between two steps, since only the engine's thread may call it."""
        ids: Future[list[int]] = Future()
        with self._inbox_lock:
            self._require_running()
            self._images.put((attachment, ids))
            self._inbox.put(None)  # this wakes the thread
        return ids.result()

    def _require_running(self) -> None:
        if reason := self._stopped or (self._restart_failed and self._restarting):
            raise EngineError(reason, status=503)

    def _answer_for_images(self) -> None:
        while not self._images.empty():
            attachment, ids = self._images.get()
            try:
                ids.set_result(self._runner.media_ids(attachment))
            except RunnerLostError as error:
                ids.set_exception(EngineError(f"{error} while it read an image", status=503))
                raise
            except Exception as error:
                ids.set_exception(error)

    def fault(self) -> str | None:
        if reason := self._stopped or self._restarting:
            return reason
        if (began := self._step_began) is not None and time.monotonic() - began > STUCK_SECONDS:
            return f"a forward pass has run for over {STUCK_SECONDS:g} seconds"
        if (failures := self._scheduler.failures_in_a_row) >= BROKEN_AFTER_FAILURES:
            return f"the model failed its last {failures} jobs"
        return None

    def recover(self) -> None:
        self._runner.abort()

    async def close(self) -> None:
        self._stop("the model was unloaded")
        abort = asyncio.get_running_loop().call_later(_SECONDS_BEFORE_ABORT, self._abort_step)
        try:
            await run_detached(self._thread.join)
        finally:
            abort.cancel()

    def _abort_step(self) -> None:
        if self._step_began is not None:
            self._runner.abort()

    def _stop(self, reason: str) -> None:
        with self._inbox_lock:
            self._stopped = self._stopped or reason
            self._inbox.put(None)
        self._has_stopped.set()

    def _live(self, loaded: Future[None]) -> None:
        try:
            self._start_runner()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        restarts = 0
        while self._stopped is None:
            started = time.monotonic()
            self._run_until_lost_or_stopped()
            restarts = self._restart(0 if time.monotonic() - started > STABLE_SECONDS else restarts)
        self._runner.close()
        self._fail_waiting(self._stopped)

    def _start_runner(self) -> None:
        self._runner = runner = self._load()
        try:
            disk = self._disk_cache(runner)
            self._scheduler = Scheduler(runner, disk)
        except BaseException:
            runner.close()
            raise
        self.process_id = getattr(runner, "pid", None)
        self.has_disk_cache = disk is not None
        self.takes_drafter = runner.max_logit_rows > 1
        self.context_length, self.max_batch_size = runner.sizes.context, runner.sizes.batch
        self.vocab_size, self.device, self.media_types = runner.vocab_size, runner.device, runner.media_types

    def _disk_cache(self, runner: Runner) -> DiskCache | None:
        if self._disk_cache_dir and not runner.can_save:
            logger.warning("disk_cache_dir has no effect, because this model's cache cannot be saved")
        elif self._disk_cache_dir:
            return DiskCache(runner, self._disk_cache_dir, self._disk_cache_bytes)
        return None

    def _run_until_lost_or_stopped(self) -> None:
        scheduler = self._scheduler
        scheduler.waiting, self._waiting = self._waiting, deque()
        try:
            self._step_until_stopped()
            self._step_began = None
            scheduler.fail_all(str(self._stopped), 503)
            scheduler.cache.save_idle()
        except RunnerLostError as error:
            self._restarting = f"{error}, and the model is loading again"
            if self._stopped is None:
                logger.error("The model is loaded again, because %s", error)
            self._waiting, scheduler.waiting = scheduler.waiting, deque()
        except Exception as error:
            logger.exception("The engine has stopped")
            self._stop(f"the engine has stopped: {type(error).__name__}: {error}")
        self._step_began = None
        scheduler.fail_all(self._stopped or str(self._restarting), 503)

    def _restart(self, restarts: int) -> int:
        """Load the runner until that works or the engine is stopped. Return how many tries there have been in a row."""
        while not self._has_stopped.wait(RESTART_DELAYS[min(restarts, len(RESTART_DELAYS) - 1)]):
            restarts, context_before = restarts + 1, self.context_length
            try:
                self._runner.close()
                self._start_runner()
            except Exception as error:
                logger.error("The model could not be loaded again, and will be tried later: %s", error)
                with self._inbox_lock:
                    self._restarting, self._restart_failed = f"the model could not be loaded again: {error}", True
                self._fail_waiting(str(self._restarting))
            else:
                if self.context_length < context_before:  # the waiting jobs were checked against the longer context
                    self._fail_waiting("the model was loaded again with a shorter context: send the request again")
                self._restarting, self._restart_failed = None, False
                break
        return restarts

    def _fail_waiting(self, reason: str) -> None:
        self._read_inbox(self._waiting)
        while self._waiting:
            self._waiting.popleft().end(EngineError(reason, status=503))
        while not self._images.empty():
            self._images.get()[1].set_exception(EngineError(reason, status=503))

    def _step_until_stopped(self) -> None:
        scheduler, last_heartbeat = self._scheduler, 0.0
        while self._stopped is None:
            self._step_began = None
            if not scheduler.running and not scheduler.waiting:
                with suppress(Empty):
                    scheduler.waiting += filter(None, [self._inbox.get(timeout=HEARTBEAT_SECONDS)])
                self._runner.check()  # so a job is not lost to a crash that happened before it came
            self._read_inbox(scheduler.waiting)
            if self._stopped is not None:
                return
            self._step_began = now = time.monotonic()
            self._answer_for_images()
            was_busy = bool(scheduler.running or scheduler.waiting)
            scheduler.step()
            if was_busy and not (scheduler.running or scheduler.waiting) and self._inbox.empty():
                self._step_began = None
                scheduler.cache.save_idle(_SHARE_WORTH_SAVING)
            if now - last_heartbeat >= HEARTBEAT_SECONDS:  # a queue that moves must not look like a hang
                last_heartbeat = now
                for state in scheduler.waiting:
                    state.output.put(Chunk())

    def _read_inbox(self, waiting: deque[JobState]) -> None:
        while not self._inbox.empty():
            if state := self._inbox.get():
                waiting.append(state)

"""An `Engine` for any `Runner`: a thread that owns the runner and steps its scheduler."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from tabby_core.api import Chunk, EngineError, Job, Output, SetupError
from tabby_core.stepping import threaded_engine
from tabby_core.stepping.job_state import JobState
from tabby_core.stepping.prefix_cache import SHARE_WORTH_SAVING, PrefixCache
from tabby_core.stepping.runner import Runner
from tabby_core.stepping.sampling.sampler import SAMPLERS
from tabby_core.stepping.scheduler import Scheduler
from tabby_core.stepping.settings import PreambleFolder, SteppingSettings
from tabby_core.stepping.stores.disk import DiskCache
from tabby_core.stepping.stores.ram import RamCache
from tabby_core.stepping.threaded_engine import ThreadedEngine

logger = logging.getLogger(__name__)

BROKEN_AFTER_FAILURES = 3  # of jobs in a row


class SteppingEngine(ThreadedEngine[JobState]):
    """Runs a backend's `Runner` with continuous batching and a prefix cache. A backend makes it in `load`."""

    samplers = SAMPLERS
    takes_controller = True
    gives_logprobs = True
    takes_turns = True
    context_length: int = 0
    vocab_size: int

    def __init__(self, load: Callable[[], Runner], settings: SteppingSettings | None = None) -> None:
        """Block while `load` runs on the engine's own thread."""
        self._load = load
        self._settings = settings or SteppingSettings()
        self._waiting: list[JobState] = []  # these outlive a restart
        self._preamble_folder: PreambleFolder | None = None  # used only if there is no `disk_cache_dir`
        super().__init__("tabby-stepping")

    @classmethod
    def configured(cls, load: Callable[[], Runner], settings: SteppingSettings) -> "SteppingEngine":
        """Return an engine that has a model's own values for the keys."""
        return cls(load, settings)

    @property
    def forward_passes(self) -> int:
        return self._scheduler.forward_passes

    async def submit(self, job: Job, output: Output) -> None:
        vocab_size, fast_forward = self.vocab_size, self._settings.fast_forward
        state = JobState(job, output, vocab_size=vocab_size, context=self.context_length, fast_forward=fast_forward)
        with self._accepting():
            self._inbox.put(state)

    def keep_preambles(self, folder: Path, max_bytes: int) -> None:
        self._preamble_folder = PreambleFolder(folder, max_bytes)
        if not self._settings.disk_cache_dir:
            self._scheduler.cache.disk = self._disk_cache(self._runner)

    def cache_use(self) -> tuple[int, int] | None:
        return self._scheduler.cache.used, self._runner.sizes.cache

    def fault(self) -> str | None:
        failures = self._scheduler.failures_in_a_row
        broken = f"the model failed its last {failures} jobs" if failures >= BROKEN_AFTER_FAILURES else None
        return super().fault() or broken

    def recover(self) -> None:
        self._runner.abort()

    def _load_model(self) -> None:
        self._runner = runner = self._load()
        with ExitStack() as resources:
            resources.callback(runner.close)
            disk = self._disk_cache(runner)
            gigabytes = self._settings.ram_cache_size
            ram = RamCache(runner, int(gigabytes * 1e9)) if runner.can_save and gigabytes else None
            self._scheduler = Scheduler(runner, PrefixCache(runner, disk, ram), self._waiting)
            self._resources = resources.pop_all()
        self.process_id = getattr(runner, "pid", None)
        self.has_disk_cache = disk is not None and disk.keeps_conversations
        self.takes_turn_edges = not runner.rewinds  # its cache must know where the user's last message lies
        self.takes_drafter = runner.max_logit_rows > 1  # verifying a draft takes a row of logits for each token
        context_before = self.context_length
        self.context_length = runner.sizes.context
        self.max_batch_size = runner.sizes.batch
        self.vocab_size = runner.vocab_size
        self.device = runner.device
        self.media_types = runner.media_types
        if self.context_length < context_before:  # the waiting jobs were checked against the longer context
            self._fail_waiting("the model was loaded again with a shorter context: send the request again")

    def _close_model(self) -> None:
        self._resources.close()  # this precedes each try to load again, and the stack closes a runner only once

    def _disk_cache(self, runner: Runner) -> DiskCache | None:
        """Return the cache in `disk_cache_dir`, or else one for preambles alone, or None."""
        folder = self._settings.disk_cache_dir
        if folder and not runner.can_save:
            logger.warning("disk_cache_dir has no effect, because this model's cache cannot be saved")
        elif folder:
            root = Path(folder).expanduser().absolute()
            try:
                return DiskCache(runner, root, int(self._settings.disk_cache_size * 1e9))
            except OSError as error:
                raise SetupError(f"cannot create the disk_cache_dir {root}: {error.strerror}") from None
        elif self._preamble_folder and runner.can_save and runner.state_key:  # the key keeps models' files apart
            root, max_bytes = self._preamble_folder
            try:
                return DiskCache(runner, root, max_bytes, keeps_conversations=False)
            except OSError as error:
                logger.warning("Instructions and tools will be read again after a restart: %s", error)
        return None

    def _fail_running(self, reason: str) -> None:
        self._scheduler.roster.fail_running(reason)

    def _fail_waiting(self, reason: str) -> None:
        for state in (*self._waiting, *self._arrivals()):
            state.end(EngineError(reason, status=503))
        self._waiting.clear()
        super()._fail_waiting(reason)

    def _serve(self) -> None:
        scheduler = self._scheduler
        running, waiting = scheduler.roster.running, self._waiting
        last_heartbeat = 0.0
        while self._stopped is None:
            self._pass_began = None
            if not running and not waiting:
                waiting += self._arrivals(wait=True)
                self._runner.check()  # so a job is not lost to a crash that happened before it came
            waiting += self._arrivals()
            if self._stopped is not None:
                break
            self._pass_began = now = time.monotonic()
            self._answer_for_images(self._runner.media_ids)
            was_busy = bool(running or waiting)
            scheduler.step()
            if was_busy and not running and not waiting and self._inbox.empty():
                self._pass_began = None
                # The last job has just ended, so writing to disk now holds up no running job.
                scheduler.cache.save_idle(SHARE_WORTH_SAVING)
            # An empty chunk shows the server that a waiting job's engine does not hang.
            if now - last_heartbeat >= threaded_engine.HEARTBEAT_SECONDS:
                last_heartbeat = now
                for state in waiting:
                    state.output.put(Chunk())

        self._pass_began = None
        self._fail_running(self._stopped)
        self._fail_waiting(self._stopped)
        scheduler.cache.save_idle()

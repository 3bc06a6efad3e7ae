"""Runs the library's synchronous generator on a thread of its own, and replaces the generator when it fails.

The event loop puts jobs in a queue. The engine's thread enqueues them with the generator, runs one step at a time, and
sends each result to its job's `Output`.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from tabby_backends.exllamav3.job_bridge import JobBridge
from tabby_backends.exllamav3.loading import LoadedModel
from tabby_backends.exllamav3.lock import LIBRARY_LOCK
from tabby_backends.exllamav3.samplers import SAMPLERS
from tabby_core.api import IMAGE_TYPES, ApiError, Attachment, Engine, EngineError, Job, Output, SetupError
from tabby_core.stepping.turns import TurnOrder

logger = logging.getLogger(__name__)

RETRY_SECONDS = 5.0
IDLE_STEP_SECONDS = 0.02  # the pause between the steps in which an idle generator writes its pages to disk
STALL_SECONDS = 120.0  # This is long because a step may have to compile kernels.


class ExLlamaV3Engine(Engine):
    """A model on ExLlamaV3. The backend makes it on the loading thread, and the server calls it on the event loop."""

    device = "cuda"
    samplers = SAMPLERS
    takes_controller = True
    gives_logprobs = True
    takes_turns = True

    def __init__(self, load: Callable[[], LoadedModel]) -> None:
        """Block while `load` runs on the engine's own thread.

        The library's worker processes ask Linux to end them when their parent dies, and Linux takes that to mean the
        thread that started them. So the thread that loads must live as long as the model does.
        """
        self._inbox: SimpleQueue[JobBridge | None] = SimpleQueue()  # None only wakes the thread.
        # A job with images waits for the library's lock, so it must not take a thread that other models need.
        self._image_threads = ThreadPoolExecutor(2, thread_name_prefix="exllamav3 images")
        self._closed = False
        self._fault: str | None = None
        self._step_started: float | None = None

        # Only the engine's thread touches these three.
        self._jobs: dict[Any, JobBridge] = {}  # The keys are the library's jobs.
        self._generator: Any = None
        self._turns = TurnOrder()

        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._load_and_run, args=(load, loaded), name="exllamav3", daemon=True)
        self._thread.start()
        loaded.result()
        self.context_length = self._model.context_length
        self.vocab_size = self._model.vocab_size
        self.max_batch_size = self._model.max_batch_size
        self.takes_drafter = self._model.proposed_draft_length > 0
        self.media_types = IMAGE_TYPES if self._model.vision else frozenset()

    async def submit(self, job: Job, output: Output) -> None:
        # A worker builds the bridge, because that reads the whole prompt, and for some samplers the whole vocabulary.
        threads = self._image_threads if job.media else None
        bridge = await asyncio.get_running_loop().run_in_executor(threads, JobBridge, job, output, self._model)
        if self._closed:
            raise _unloaded()
        self._inbox.put(bridge)

    def media_ids(self, attachment: Attachment) -> list[int]:
        """Return ids that only keep the image's room. The real ones change if the image has to be encoded again."""
        if self._model.vision is None:
            return super().media_ids(attachment)
        return [0] * self._model.vision.length_of(attachment)

    def fault(self) -> str | None:
        started = self._step_started
        if started is not None and time.monotonic() - started > STALL_SECONDS:
            return f"exllamav3 has been in one step for more than {STALL_SECONDS:g} seconds"
        return self._fault

    async def close(self) -> None:
        self._closed = True
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)

    def _load_and_run(self, load: Callable[[], LoadedModel], loaded: Future[None]) -> None:
        try:
            self._model = load()
            self._start_generator()
            if self._fault is not None:
                self._model.unload()
                raise SetupError(self._fault)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        self._run()

    def _run(self) -> None:
        while not self._closed:
            arrivals = self._take_arrivals(wait=not self._jobs)
            if self._generator is None:
                self._start_generator()
            if self._generator is None:
                _fail(arrivals, EngineError(f"The engine is down: {self._fault}", status=503))
                continue
            try:
                with LIBRARY_LOCK:
                    self._step_started = time.monotonic()
                    self._step(arrivals)
            except Exception as error:
                logger.exception("The generator failed, and is being replaced")
                self._recover(error)
            finally:
                self._step_started = None

        _fail([*self._jobs.values(), *self._take_arrivals(wait=False)], _unloaded())
        self._jobs.clear()
        self._close_generator()
        self._model.unload()

    def _take_arrivals(self, wait: bool) -> list[JobBridge]:
        arrivals = []
        if wait:
            with suppress(Empty):
                arrivals.append(self._inbox.get(timeout=self._idle_seconds()))
        arrivals += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [bridge for bridge in arrivals if bridge is not None]

    def _idle_seconds(self) -> float | None:
        """Return how long to wait for a job before there is something else to do."""
        if self._generator is None:
            return RETRY_SECONDS
        return IDLE_STEP_SECONDS if self._generator.has_idle_work() else None

    def _step(self, arrivals: list[JobBridge]) -> None:
        for bridge in arrivals:
            self._enqueue(bridge)
        for bridge in [bridge for bridge in self._jobs.values() if bridge.output.cancelled]:
            self._drop(bridge)
        if not self._jobs:
            self._generator.idle_work()
            return
        self._order_queue()
        results = self._generator.iterate()
        # The library blames an error in reading a prompt on that job alone, even if the cause is a dead GPU.
        if any(result["stage"] == "error" for result in results):
            self._model.check_devices()
        for result in results:
            owner = self._jobs.get(result["job"])
            if owner is not None and result["stage"] == "started":
                self._turns.note_start(owner.caller)
            # `send_result` returns whether the job has ended.
            if owner is not None and owner.send_result(result):
                self._drop(owner)

    def _order_queue(self) -> None:
        """Have callers take turns. A long reply joins the queue again after each chunk, and so lets others in."""
        pending, active = self._generator.pending_jobs, self._generator.active_jobs
        if len(pending) > 1 and len(active) < self.max_batch_size:
            pending[:] = self._turns.first(len(pending), pending, active)

    def _enqueue(self, bridge: JobBridge) -> None:
        try:
            self._generator.enqueue(bridge.library_job)
        except AssertionError as error:  # The library refuses a job with an assertion.
            bridge.send(ApiError(str(error)))
        except Exception as error:
            logger.exception("A job could not be enqueued")
            bridge.send(EngineError(f"The engine failed this request: {error}"))
        else:
            self._jobs[bridge.library_job] = bridge

    def _drop(self, bridge: JobBridge) -> None:
        del self._jobs[bridge.library_job]
        self._generator.cancel(bridge.library_job)

    def _recover(self, error: Exception) -> None:
        """Replace the generator. The cache is in an unknown state, so only jobs that had not begun can go on."""
        pending = [job for job in self._generator.pending_jobs if not job.is_requeued]
        # If no job was running, the waiting ones fail too, because they could make every later step fail.
        spared = pending if len(pending) < len(self._jobs) else []
        waiting = [self._jobs.pop(job) for job in spared]
        failed, self._jobs = list(self._jobs.values()), {}

        if self._generator.disk_page_cache is not None:
            self._generator.disk_page_cache.abort()  # Closing would write the cache's doubtful pages to disk.
        self._close_generator()
        self._start_generator()
        _fail(failed, EngineError(f"The engine failed: {error}"))
        if self._generator is None:
            _fail(waiting, EngineError(f"The engine is down: {self._fault}", status=503))
            return
        for bridge in waiting:
            self._enqueue(bridge)

    def _start_generator(self) -> None:
        try:
            with LIBRARY_LOCK:
                self._model.check_devices()
                self._generator = self._model.new_generator()
        except Exception as error:
            self._fault = f"exllamav3 cannot start a generator: {error}"
        else:
            self._fault = None

    def _close_generator(self) -> None:
        generator, self._generator = self._generator, None
        try:
            if generator is not None:
                with LIBRARY_LOCK:
                    generator.close()
        except Exception:
            logger.exception("The generator did not close")


def _unloaded() -> EngineError:
    return EngineError("The model was unloaded.", status=503)


def _fail(jobs: list[JobBridge], error: ApiError) -> None:
    for bridge in jobs:
        bridge.send(error)

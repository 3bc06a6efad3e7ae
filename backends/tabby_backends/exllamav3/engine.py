"""The server's side of a loaded model: a thread that gives the model its jobs, and passes their output on.

The model's side is a `Batch`, by default in a child process. This module imports neither torch nor the library.
One call of `Batch.run` takes many steps, and `_answer` replies to the report of each. messages.py has the protocol.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from tabby_backends.exllamav3.messages import Description, Event, MaskQuestion, Order, Report, room_for_draft
from tabby_backends.exllamav3.served_job import ServedJob
from tabby_backends.exllamav3.settings import SAMPLERS, ExLlamaV3Settings
from tabby_core.api import IMAGE_TYPES, ApiError, Attachment, EngineError, Job, Output
from tabby_core.stepping.model_process import LocalModel, ModelProcess
from tabby_core.stepping.runner import RunnerLostError
from tabby_core.stepping.settings import PreambleFolder
from tabby_core.stepping.threaded_engine import ThreadedEngine, checked_prompt
from tabby_core.stepping.thrifty_drafter import SHARE_FOR_SEARCHES

IDLE_STEP_SECONDS = 0.02  # the pause between the steps in which an idle generator writes its pages to disk


class ExLlamaV3Engine(ThreadedEngine[ServedJob]):
    """A model on ExLlamaV3. The backend makes it on the loading thread, and the server calls it on the event loop."""

    device = "cuda"
    samplers = SAMPLERS
    takes_controller = takes_drafter = takes_turns = gives_logprobs = True
    context_length: int
    vocab_size: int
    _seconds_before_abort = 10  # An unload waits this long for a step, so that the cache can still be written to disk.

    def __init__(self, load: Callable[[], ModelProcess | LocalModel], settings: ExLlamaV3Settings) -> None:
        """Block while `load` makes the `Batch`, on the engine's own thread."""
        self._load = load
        self._settings = settings
        self._preamble_folder: PreambleFolder | None = None
        # Only the engine's thread touches the rest.
        self._numbers = count()
        self._waiting: list[ServedJob] = []  # The model's side has not been given these.
        self._jobs: dict[int, ServedJob] = {}  # those that it has been given, by the numbers that the messages use
        self._step_seconds = 0.0
        super().__init__("exllamav3")

    async def submit(self, job: Job, output: Output) -> None:
        checked_prompt(job, self.vocab_size, self.context_length)
        with self._accepting():
            self._inbox.put(ServedJob(job, output, self.vocab_size, fast_forward=self._settings.fast_forward))

    def keep_preambles(self, folder: Path, max_bytes: int) -> None:
        self._preamble_folder = PreambleFolder(folder, max_bytes)
        self._inbox.put(None)  # The folder is opened now, so that the first request need not wait for that.

    def cache_use(self) -> tuple[int, int]:
        return self._cached_tokens, self._cache_size

    def recover(self) -> None:
        if self._pass_began is not None:
            self._batch.abort()

    def _load_model(self) -> None:
        self._batch = self._load()
        model: Description = self._batch.call("describe")
        self.process_id = self._batch.pid
        if self.process_id:  # Without a process of its own, the setting would reach other models too.
            self._batch.call("use_one_cpu_thread")
        self.context_length, self.vocab_size = model.context_length, model.vocab_size
        self.max_batch_size = model.max_batch_size
        self._cached_tokens = 0
        self._cache_size = model.cache_size
        self.media_types = IMAGE_TYPES if model.has_vision else frozenset()
        self.why_no_vision = model.why_no_vision

    def _close_model(self) -> None:
        with suppress(ApiError, RunnerLostError):
            self._batch.call("close_generator")
        self._batch.close()

    def _serve(self) -> None:
        """Give the model its work until the engine stops. Idle work is the writing of cached pages to disk."""
        has_idle_work = keeps_preambles = False
        while self._stopped is None:
            self._pass_began = None  # Waiting for work must not count as a pass that hangs.
            if not self._jobs and not self._waiting:
                time.sleep(IDLE_STEP_SECONDS if has_idle_work else 0)
                self._waiting += self._arrivals(wait=not has_idle_work and self._images.empty())
                self._batch.call("describe")  # If the process has died meanwhile, that must cost no job.
            self._pass_began = time.monotonic()
            self._waiting += self._arrivals()
            if self._preamble_folder and not keeps_preambles:
                self._batch.call("keep_preambles", self._preamble_folder)
                keeps_preambles = True
            self._answer_for_images(self._image_ids)
            report: Report = self._batch.call("run", self._order(), answer=self._answer)
            self._apply(report.events)
            has_idle_work = report.has_idle_work
            self._cached_tokens = report.cached_tokens
            if report.failure:
                self._replace_generator(report.failure)
            for job in self._jobs.values():
                job.deliver()

    def _answer(self, question: Report | MaskQuestion, reply: Callable[[object], None]) -> None:
        """Reply to the model's side during `run`: with one job's mask of allowed tokens, or with the next order."""
        self._apply(question.events)
        if isinstance(question, MaskQuestion):
            job = self._jobs.get(question.number)
            reply(job.mask() if job else None)
            return
        self._cached_tokens = question.cached_tokens
        now = time.monotonic()
        self._step_seconds = now - (self._pass_began or now)
        self._pass_began = now
        self._waiting += self._arrivals()
        jobs_before_order = list(self._jobs.values())
        try:
            reply(self._order())
        finally:
            # The output goes out only now, so that the GPU does not wait while the server writes to its clients. It
            # must go out after a crash too, because the order has dropped the jobs that ended.
            for job in jobs_before_order:
                job.deliver()

    def _order(self) -> Order:
        """Return what has changed since the last order, and record that the model's side now knows it."""
        dropped = [number for number, job in self._jobs.items() if job.has_ended or job.output.cancelled]
        for number in dropped:
            self._jobs.pop(number).remember_output()
        arrived = {next(self._numbers): job for job in self._waiting}
        arrivals = [job.arrival(number) for number, job in arrived.items()]
        self._jobs |= arrived
        self._waiting = []

        jobs_in_pass = min(len(self._jobs), self.max_batch_size) or 1
        room = room_for_draft(jobs_in_pass)
        allowance = SHARE_FOR_SEARCHES * self._step_seconds / jobs_in_pass
        outlooks = {number: job.outlook(room, allowance) for number, job in self._jobs.items() if job.needs_outlook}
        # An image that waits needs a call of its own, so `run` is asked to return.
        return Order(arrivals, dropped, outlooks, pauses=bool(self._stopped) or not self._images.empty())

    def _apply(self, events: list[Event]) -> None:
        for number, method, arguments in events:
            if (job := self._jobs.get(number)) and not job.has_ended:
                getattr(job, method)(*arguments)

    def _image_ids(self, attachment: Attachment) -> list[int]:
        """Return ids that only keep the image's room. The real ones change if the image has to be encoded again."""
        length: int = self._batch.call("image_length", attachment)
        return [0] * length

    def _replace_generator(self, failure: str) -> None:
        """Start afresh, as a failed step leaves the cache in doubt. If the GPU has failed too, the model reloads."""
        self._fail_started(EngineError(f"The engine failed: {failure}"))
        try:
            self._batch.call("replace_generator")
        except ApiError as error:
            raise RunnerLostError(error.message) from None

    def _fail_running(self, reason: str) -> None:
        self._fail_started(EngineError(reason, status=503))

    def _fail_started(self, error: ApiError) -> None:
        """Fail the jobs that had started, and let the others wait again."""
        jobs = list(self._jobs.values())
        self._jobs = {}
        spared = [job for job in jobs if not job.has_started and not job.has_ended]
        # If no job had started, the waiting ones fail too, because they could make every later step fail.
        if len(spared) == len(jobs):
            spared = []
        self._waiting[:0] = spared
        for job in set(jobs).difference(spared):
            job.fail(error)

    def _fail_waiting(self, reason: str) -> None:
        for job in [*self._waiting, *self._arrivals()]:
            job.fail(EngineError(reason, status=503))
        self._waiting = []
        super()._fail_waiting(reason)

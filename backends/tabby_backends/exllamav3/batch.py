"""The model's side of the engine: the library's generator, and the jobs that it holds.

Unless drafts are likely, the next step runs while the server writes the `Order` that answers the last one's `Report`.
"""

import logging
from typing import Any

import torch

from tabby_backends.exllamav3.job_bridge import JobBridge
from tabby_backends.exllamav3.loading import LoadedModel
from tabby_backends.exllamav3.lock import LIBRARY_LOCK
from tabby_backends.exllamav3.messages import Arrival, Description, Order, Report
from tabby_backends.exllamav3.server_link import ServerLink
from tabby_core.api import ApiError, Attachment, EngineError
from tabby_core.stepping.model_process import Questions
from tabby_core.stepping.settings import PreambleFolder
from tabby_core.stepping.turns import TurnOrder

logger = logging.getLogger(__name__)

# Waiting for the server's order leaves the GPU idle, but only then can a pass verify the order's drafts. So the steps
# wait while there are drafts to be had, and for this many steps after the last.
PATIENT_STEPS = 8
PROMISING_DRAFT = 0.3  # in expected tokens


class Batch:
    """A loaded model's jobs. `ExLlamaV3Engine` calls its methods one at a time, by default from another process."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.generator: Any = None
        self._bridges: dict[int, JobBridge] = {}
        self._server = ServerLink()
        self._turns = TurnOrder()
        self._patience = 0  # for how many more steps the order is waited for
        self._preamble_folder: PreambleFolder | None = None
        try:
            self.replace_generator()
        except BaseException:
            model.unload()
            raise

    def describe(self) -> Description:
        model = self.model
        return Description(
            context_length=model.context_length,
            cache_size=self.generator.max_total_tokens,
            vocab_size=model.vocab_size,
            max_batch_size=model.max_batch_size,
            has_vision=model.vision is not None,
            why_no_vision=model.why_no_vision,
        )

    def use_one_cpu_thread(self) -> None:
        """With several threads, torch waits for the slowest, so a step stalls whenever another program takes a core."""
        torch.set_num_threads(1)

    def keep_preambles(self, folder: PreambleFolder) -> None:
        settings = self.model.settings
        if settings.sysmem_kv_cache == 0 and not settings.disk_cache_dir:
            logger.info("Instructions and tools will be read again after a restart, because sysmem_kv_cache is 0")
        self._preamble_folder = folder
        with LIBRARY_LOCK:
            self.generator.keep_preambles(folder)

    def image_length(self, attachment: Attachment) -> int:
        assert self.model.vision
        with LIBRARY_LOCK:
            return self.model.vision.length_of(attachment)

    def run(self, order: Order, questions: Questions) -> Report:
        """Take steps until no job is left or the server wants a pause. A step reads prompts, decodes, or does both."""
        self._server.questions = questions
        try:
            self._apply(order, is_current=True)
            if not self._bridges:
                with LIBRARY_LOCK:
                    self.generator.idle_work()  # This writes cached pages to disk.
            else:
                while self._step() and self._report():
                    pass
        except Exception as error:
            logger.exception("The generator failed, and is being replaced")
            self._server.take_order()  # A reply that is on its way must be read before this call returns.
            self._abandon_generator()
            return Report(self._server.take_events(), cached_tokens=0, failure=str(error) or repr(error))
        return Report(self._server.take_events(), self._cached_tokens, self.generator.has_idle_work())

    def replace_generator(self) -> None:
        """Start a generator with empty caches. Raise if a GPU or a worker process has failed."""
        self.close_generator()
        with LIBRARY_LOCK:
            self.model.check_devices()
            self.generator = self.model.new_generator()
            if self.model.settings.sysmem_kv_cache is None:  # With a size, the generator has made its own RAM tier.
                self.generator.add_ram_tier()
            if self._preamble_folder:
                self.generator.keep_preambles(self._preamble_folder)
        self._cached_tokens = 0

    def close_generator(self) -> None:
        """Write the cached pages to the disk cache, if there is one, and free the generator's RAM."""
        generator, self.generator = self.generator, None
        try:
            if generator is not None:
                with LIBRARY_LOCK:
                    generator.close()
        except Exception:
            logger.exception("The generator did not close")

    def close(self) -> None:
        self.close_generator()
        self.model.unload()

    def _step(self) -> bool:
        """Take one step, and return whether to go on."""
        with LIBRARY_LOCK:
            self._iterate()
        order = self._server.take_order()  # There is one if `_report` did not wait for it.
        return self._apply(order, is_current=False) if order else bool(self._bridges)

    def _report(self) -> bool:
        """Send the step's events, and return whether to go on."""
        self._server.report(self._cached_tokens)
        self._patience -= 1
        order = self._server.take_order() if self._patience >= 0 else None
        return self._apply(order, is_current=True) if order else True

    def _apply(self, order: Order, *, is_current: bool) -> bool:
        """Follow an order, and return whether to go on. It is not current if a step has run since it was written."""
        with LIBRARY_LOCK:
            for number in order.dropped:
                self._drop(number)
            for arrival in order.arrivals:
                self._enqueue(arrival)
        arrived = {arrival.number for arrival in order.arrivals}
        for number, outlook in order.outlooks.items():
            # Under a mask a job is likely to have drafts, since forced tokens may follow any token.
            if outlook.mask is not None or outlook.forced or sum(outlook.draft.chances) >= PROMISING_DRAFT:
                self._patience = PATIENT_STEPS
            # A step makes an outlook stale, except that of a new job, which took no part in the step.
            if number in self._bridges and (is_current or number in arrived):
                self._bridges[number].look_ahead(outlook)
        return bool(self._bridges) and not order.pauses

    def _enqueue(self, arrival: Arrival) -> None:
        try:
            bridge = JobBridge(arrival, self._server, self.model)
            self.generator.enqueue(bridge.library_job)
        except ApiError as error:
            self._server.tell(arrival.number, "put", error)
        except AssertionError as error:  # The library refuses a job with an assertion.
            self._server.tell(arrival.number, "put", ApiError(str(error)))
        except Exception as error:
            logger.exception("A job could not be enqueued")
            self._server.tell(arrival.number, "put", EngineError(f"The engine failed this request: {error}"))
        else:
            self._bridges[arrival.number] = bridge

    def _drop(self, number: int) -> None:
        if bridge := self._bridges.pop(number, None):
            self.generator.cancel(bridge.library_job)

    def _iterate(self) -> None:
        """Run one step of the library, and turn its results into events. A library job's `identifier` is its bridge."""
        self._order_queue()
        results = self.generator.iterate()
        for result in results:
            bridge: JobBridge = result["job"].identifier
            if result["stage"] == "started":
                self._turns.note_start(bridge.caller)
            if bridge.number in self._bridges and bridge.send_result(result):  # The job has ended.
                self._drop(bridge.number)
        # The count visits every page, so it is skipped after a step that only decoded.
        if any(result["eos"] or result["stage"] != "streaming" for result in results):
            self._cached_tokens = sum(page.kv_position for page in self.generator.pagetable.all_pages)
        # The library blames an error in reading a prompt on that job alone, even if the cause is a dead GPU.
        if any(result["stage"] == "error" for result in results):
            self.model.check_devices()

    def _order_queue(self) -> None:
        """Have callers take turns. A long reply joins the queue again after each chunk, and so lets others in."""
        pending, active = self.generator.pending_jobs, self.generator.active_jobs
        if len(pending) > 1 and len(active) < self.model.max_batch_size:
            waiting = [job.identifier for job in pending]
            running = [job.identifier for job in active]
            pending[:] = [bridge.library_job for bridge in self._turns.first(len(pending), waiting, running)]

    def _abandon_generator(self) -> None:
        for job in self.generator.active_jobs:  # The server must learn of those that started in the failed step.
            job.identifier.send_start()
        self._bridges.clear()
        if self.generator.disk_page_cache is not None:
            self.generator.disk_page_cache.abort()  # Closing would write the cache's doubtful pages to disk.

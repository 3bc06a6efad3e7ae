"""Gives one try of a reply to its engine when its turn has come, and notes when the work on it began."""

import asyncio
import logging
import math
import time
from functools import partial

from msgspec import structs

from tabby_core.api import ApiError, EngineError, Job, Output
from tabby_core.generation.enforce import Enforcer
from tabby_core.models.engine_queue import Ticket, WatchedOutput
from tabby_core.models.model import Model
from tabby_core.models.open_jobs import silence_error

logger = logging.getLogger(__name__)


class StartTime:
    """When the engine began to work on a try. It refers to no model, because a backend may keep its jobs."""

    def __init__(self) -> None:
        self.at = math.inf

    def note(self) -> None:
        """This is `Job.on_start`, so any thread may call it. The later jobs of a try change nothing."""
        self.at = min(self.at, time.monotonic())


class Submission:
    """Takes one job to its engine. It is made on a worker thread, and then used on the event loop."""

    def __init__(self, job: Job, enforcer: Enforcer, model: Model, silence_seconds: float) -> None:
        self.start = StartTime()
        self._submit_job = enforcer.bind(structs.replace(job, on_start=self.start.note))
        self._model = model
        self._silence_seconds = silence_seconds
        self._ticket: Ticket | None = None
        self._task: asyncio.Task[None] | None = None

    async def begin(self, output: WatchedOutput) -> None:
        """Submit the job now, or else queue it and return. A refusal is raised at once, or later sent to `output`.

        It must not wait here, because the earlier choices of the request could then not be read, and would never end.
        """
        queue = self._model.open_jobs.queue
        # An engine may serve jobs in order of arrival, and then the server's own queue makes API keys take turns.
        if not self._model.engine.takes_turns:
            self._ticket = ticket = queue.join(output.caller)
            # The job's first output tells the queue that it has started, and its last frees its place.
            output.on_first = partial(queue.note_start, ticket)
            output.on_last = partial(queue.leave, ticket)
            if not ticket.turn.done():
                self._task = asyncio.create_task(self._submit_in_turn(ticket, output))
                return
            self.start.note()  # only an engine that takes turns calls `Job.on_start`
        await self._submit(output)

    def close(self) -> None:
        if self._ticket:
            self._model.open_jobs.queue.leave(self._ticket)
        if self._task:
            self._task.cancel()

    async def _submit_in_turn(self, ticket: Ticket, output: Output) -> None:
        await ticket.turn
        self.start.note()
        try:
            await self._submit(output)
        except ApiError as error:
            output.put(error)

    async def _submit(self, output: Output) -> None:
        """Hand the job to the engine. Any failure, or too long a wait, becomes an `ApiError`."""
        try:
            async with asyncio.timeout(self._silence_seconds):
                await self._submit_job(output)
        except ApiError:
            raise
        except TimeoutError:
            raise silence_error(self._silence_seconds) from None
        except Exception as error:
            logger.exception("The engine of %s failed to take a job", self._model.name)
            raise EngineError(f"the engine failed: {type(error).__name__}: {error}") from error

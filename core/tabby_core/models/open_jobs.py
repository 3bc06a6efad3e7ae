"""Keeps track of a model's open jobs: whether there is room for more, and whether its engine still answers."""

import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from tabby_core.api import ApiError, Engine, EngineError, Output
from tabby_core.models.engine_queue import EngineQueue, WatchedOutput
from tabby_core.runtime.request_context import current_caller


class OpenJobs:
    """The outputs of one model's jobs, from their start until they are closed. It is used on the event loop."""

    def __init__(self, engine: Engine) -> None:
        self.stalled = False  # the engine fell silent, and has given nothing since
        self.queue = EngineQueue(engine)
        self._last_progress = time.monotonic()
        self._outputs: dict[Output, float] = {}  # only a `last_put` after this time is progress of the engine
        self._calls = 0  # requests to embed or to rank, which have no output to watch
        self._places: Counter[str] = Counter()  # by caller, of the jobs that are open or are being prepared

    @property
    def jobs(self) -> int:
        return len(self._outputs) + self._calls

    def has_room(self, count: int, capacity: int) -> bool:
        """Return whether the present caller may add this many jobs.

        Past `capacity`, a caller is still let in while it stays within an even share, and below the busiest caller. So
        one caller cannot lock the others out, and no job that was accepted has to be dropped.
        """
        if self._places.total() + count <= capacity:
            return True
        other_callers = +self._places  # a copy without the callers who have none
        wanted_places = other_callers.pop(current_caller(), 0) + count
        even_share = math.ceil(capacity / (len(other_callers) + 1))
        return wanted_places <= even_share and wanted_places < max(other_callers.values(), default=0)

    @contextmanager
    def reserving(self, count: int) -> Iterator[None]:
        """Count places for the present caller while the block runs, for jobs that have no output to count them by."""
        caller = current_caller()
        self._places[caller] += count
        try:
            yield
        finally:
            self._places[caller] -= count

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[None]:
        """Count a request to embed or to rank, and begin the block when its caller's turn has come."""
        ticket = self.queue.join(current_caller())
        self._calls += 1
        try:
            with self.reserving(1):
                await ticket.turn
                yield
        finally:
            self._calls -= 1
            self.queue.leave(ticket)

    def open(self) -> WatchedOutput:
        """Return the output for a new job, which counts until it is given to `close`."""
        if not any(output.awaits_engine for output in self._outputs):  # an idle engine was not stalling
            self._last_progress = time.monotonic()
        output = WatchedOutput(current_caller())
        self._places[output.caller] += 1
        self._outputs[output] = output.last_put
        return output

    def close(self, output: WatchedOutput) -> None:
        if output in self._outputs:
            self._note_progress(output)
            del self._outputs[output]
            self._places[output.caller] -= 1
        output.cancel()

    def fail_all(self, error: ApiError) -> None:
        for output in self._outputs:
            if output.awaits_engine:
                self._outputs[output] = math.inf  # the error is not the engine's progress
                output.put(error)

    def fail_if_silent(self, seconds: float) -> bool:
        """Fail the jobs, and return True, if the engine has given nothing to any of them for this long."""
        for output in self._outputs:
            self._note_progress(output)
        silent_seconds = time.monotonic() - self._last_progress
        if silent_seconds <= seconds or not any(output.awaits_engine for output in self._outputs):
            return False
        self.stalled = True
        self.fail_all(silence_error(seconds))
        return True

    def _note_progress(self, output: Output) -> None:
        if output.last_put > max(self._outputs[output], self._last_progress):
            self._last_progress = output.last_put
            self.stalled = False


def silence_error(seconds: float) -> EngineError:
    message = f"the engine has given nothing for {seconds:g} s (limits.max_engine_silence_seconds)"
    return EngineError(message, status=504)

"""Lets work on a worker thread be cancelled, and bounds the time that a request may spend on grammars.

A thread cannot be interrupted, so long loops call `checkpoint`. Grammar work that has proved slow must also take one
of two places before it goes on. A flood of heavy schemas then leaves the processor to everyone else.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tabby_core.api.errors import ApiError

SLOW_AFTER_SECONDS = 0.3
MAX_SLOW_TASKS = 64  # that run or wait

_CALLS_BETWEEN_CLOCK_READS = 64
_SECONDS_TO_WAIT_FOR_A_PLACE = 60
_running_slow_tasks = threading.Semaphore(2)
_admitted_slow_tasks = threading.Semaphore(MAX_SLOW_TASKS)


class WorkCancelledError(BaseException):
    """Nobody waits for the result. It is no `Exception`, so that code which recovers from errors lets it pass."""


class WorkerTask:
    """One call on a worker thread. `WorkerPool.run` makes it, and cancels it from the event loop."""

    def __init__(self) -> None:
        self.cancelled = False
        self.on_cancel: Callable[[], object] | None = None
        self.grammar_clock: _GrammarClock | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if on_cancel := self.on_cancel:
            on_cancel()


current_task: ContextVar[WorkerTask | None] = ContextVar("current_task", default=None)


def checkpoint(*, now: bool = False) -> None:
    """Raise if the present task was cancelled or is out of time. Outside a task, do nothing.

    Reading the clock is slow, so most calls skip that. Pass `now` where much time may go by between two calls.
    """
    if (task := current_task.get()) is None:
        return
    if task.cancelled:
        raise WorkCancelledError
    if task.grammar_clock:
        task.grammar_clock.check(task, now)


@contextmanager
def on_cancel(callback: Callable[[], object]) -> Iterator[None]:
    """If the present task is cancelled during the block, have the event loop call this."""
    task = current_task.get() or WorkerTask()
    task.on_cancel = callback
    try:
        checkpoint()
        yield
    finally:
        task.on_cancel = None


@contextmanager
def grammar_time_limit(seconds: float) -> Iterator[None]:
    """Within the block, `checkpoint` raises a 400 once the thread has computed for this long."""
    task = current_task.get() or WorkerTask()
    clock = task.grammar_clock = _GrammarClock(seconds)
    try:
        yield
    finally:
        task.grammar_clock = None
        for semaphore in clock.held:
            semaphore.release()


class _GrammarClock:
    def __init__(self, seconds: float) -> None:
        self.held: list[threading.Semaphore] = []
        self._seconds = seconds
        self._started = time.thread_time()
        self._calls = 0

    def check(self, task: WorkerTask, now: bool) -> None:
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_CLOCK_READS != 0 and not now:
            return
        spent = time.thread_time() - self._started
        if spent > self._seconds:
            message = f"the schemas need more than {self._seconds:g} s to compile (limits.max_grammar_seconds)"
            raise ApiError(f"{message}: send fewer or simpler ones", code="invalid_schema")
        if spent > SLOW_AFTER_SECONDS and not self.held:
            self._wait_for_a_place(task)

    def _wait_for_a_place(self, task: WorkerTask) -> None:
        """Join the queue of slow tasks, or raise a 429 if it is full. Then block until this one may run."""
        if not _admitted_slow_tasks.acquire(blocking=False):
            message = f"{MAX_SLOW_TASKS} requests with large schemas are waiting already: try again later"
            raise ApiError(message, status=429, code="queue_full")
        self.held.append(_admitted_slow_tasks)
        # The wait has an end, because a task that has a place may itself be waiting for this task's grammar.
        give_up_at = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_PLACE
        while not _running_slow_tasks.acquire(timeout=0.1):
            if task.cancelled:
                raise WorkCancelledError
            if time.monotonic() > give_up_at:
                return
        self.held.append(_running_slow_tasks)

"""Runs blocking work away from the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar
from weakref import WeakValueDictionary

from tabby_core.runtime.request_context import current_caller
from tabby_core.runtime.worker_task import WorkerTask, current_task

T = TypeVar("T")


class WorkerPool:
    """Threads that all requests share. One API key gets at most half of them, so its backlog delays no other key."""

    def __init__(self, size: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(size, thread_name_prefix=name)
        self._share = size // 2
        # A process may run several servers, each on a loop of its own.
        self._shares: WeakValueDictionary[tuple[object, str], asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, function: Callable[[], T]) -> T:
        """Return the function's result. If the caller is cancelled, the function stops at its next `checkpoint`."""
        loop = asyncio.get_running_loop()
        caller = current_caller()
        share = self._shares.setdefault((loop, caller), asyncio.Semaphore(self._share)) if caller else nullcontext()
        async with share:
            task = WorkerTask()
            context = contextvars.copy_context()  # so that the function knows its request's id and cache scope
            context.run(current_task.set, task)
            try:
                return await loop.run_in_executor(self._executor, context.run, function)
            except asyncio.CancelledError:
                task.cancel()
                raise


# Requests that may compile grammars have a pool of their own, so that a plain request never waits behind them. Both
# pools have more threads than there are cores, because a few slow requests must not make short ones wait.
_WORKERS = WorkerPool(16, "prepare")
_GRAMMAR_WORKERS = WorkerPool(96, "grammar")
# A plugin's work may wait for a disk or a network, so it gets many threads, and none that a prompt needs.
_THREADS_FOR_PLUGINS = 256
PLUGIN_WORKERS = WorkerPool(_THREADS_FOR_PLUGINS, "plugin")


def widen_default_executor() -> None:
    """Give `asyncio.to_thread` as many threads as `PLUGIN_WORKERS`, since a few slow calls fill its default pool."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS_FOR_PLUGINS, "asyncio"))


async def run_in_worker(function: Callable[[], T], *, compiles_grammars: bool = False) -> T:
    """Run the function on one of the pools for work that takes only processor time. It must wait for no engine."""
    return await (_GRAMMAR_WORKERS if compiles_grammars else _WORKERS).run(function)


def run_detached(function: Callable[[], T]) -> asyncio.Future[T]:
    """Do what `start_detached` does, with a future that the event loop can await."""
    return asyncio.wrap_future(start_detached(function))


def start_detached(function: Callable[[], T]) -> Future[T]:
    """Run the function on a thread of its own, which does not keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="detached", daemon=True).start()
    return future

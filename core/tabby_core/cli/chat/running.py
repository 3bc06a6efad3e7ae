"""Lets code that reads the terminal, and so blocks, use a model, which is asynchronous.

The event loop runs on a thread of its own. The main thread keeps the terminal, because only it receives Ctrl-C.
"""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1  # on Windows, Ctrl-C does not interrupt a wait


class LoopThread:
    """An event loop that runs until `close`. The main thread makes it, and gives it coroutines."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._must_stop = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="event loop", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the coroutine's result. Ctrl-C cancels it, and `KeyboardInterrupt` is raised once it has ended."""
        ended = threading.Event()
        tasks: list[asyncio.Task[T]] = []  # holds the one task, which only the loop's thread may create

        def start() -> None:
            tasks.append(self._loop.create_task(coroutine))
            tasks[0].add_done_callback(lambda _task: ended.set())

        self._loop.call_soon_threadsafe(start)
        try:
            while not ended.wait(_POLL_SECONDS):
                pass
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            ended.wait()
            raise
        return tasks[0].result()

    @contextmanager
    def entering(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Enter an asynchronous context on the loop, and leave it there when the block ends."""
        stack = AsyncExitStack()
        try:
            yield self.run(stack.enter_async_context(manager))
        finally:
            self.run(stack.aclose())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._must_stop.set)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._must_stop.wait())

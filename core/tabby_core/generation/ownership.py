"""Ties a running generation to a task, so that one which nobody reads does not run for ever."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar

from tabby_core.api import HttpRequest

current_http_request: ContextVar[HttpRequest | None] = ContextVar("current_http_request", default=None)
# The task that serves the present HTTP request. Tasks that a handler starts inherit the value.
http_request_task: ContextVar[asyncio.Task[object] | None] = ContextVar("http_request_task", default=None)


class TaskOwnership:
    """Calls `on_abandoned` when the task that made this object ends. It is used only on the event loop.

    A handler may start a generation in a helper task, as `asyncio.gather` does, and read it afterwards. So if that task
    ends without being cancelled while its HTTP request is still open, the request's own task becomes the owner.
    """

    def __init__(self, on_abandoned: Callable[[], None]) -> None:
        owner = asyncio.current_task()
        assert owner
        self._on_abandoned = on_abandoned
        self._request_task = http_request_task.get()
        self._released = False
        self._own(owner)

    def release(self) -> None:
        self._released = True
        self._owner.remove_done_callback(self._owner_ended)

    def _own(self, task: asyncio.Task[object]) -> None:
        self._owner = task
        task.add_done_callback(self._owner_ended)

    def _owner_ended(self, task: asyncio.Task[object]) -> None:
        if self._released:
            return
        if self._request_task and not self._request_task.done() and not task.cancelled():
            self._own(self._request_task)
        else:
            self._on_abandoned()

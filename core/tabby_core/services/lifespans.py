"""Enters and leaves the context managers that plugins return from `tabby_lifespans`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from tabby_core.api import SetupError
from tabby_core.plugins.plugin import Plugin

logger = logging.getLogger(__name__)

SECONDS_TO_LEAVE = 5

Lifespan = AbstractAsyncContextManager[object]


@asynccontextmanager
async def running_lifespans(by_plugin: Mapping[Plugin, list[Lifespan]]) -> AsyncIterator[None]:
    """Enter the lifespans in order, and leave them when the block ends. If one cannot start, its plugin fails."""
    holders: list[_Holder] = []
    try:
        for plugin, lifespans in by_plugin.items():
            if lifespans:
                holder = _Holder(plugin, lifespans)
                holders.append(holder)
                await holder.start()
        yield
    finally:
        await asyncio.gather(*(holder.stop() for holder in reversed(holders)))  # so one that hangs delays no other


class _Holder:
    """Keeps one plugin's lifespans open. They are entered and left in the same task, as a task group requires."""

    def __init__(self, plugin: Plugin, lifespans: list[Lifespan]) -> None:
        self._plugin = plugin
        self._started: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._must_stop = asyncio.Event()
        self._task = asyncio.create_task(self._hold(lifespans))

    async def start(self) -> None:
        error = await asyncio.shield(self._started)
        if isinstance(error, SetupError):
            raise error
        if error:
            self._plugin.fail(error)

    async def stop(self) -> None:
        self._must_stop.set()
        if self._started.done():
            await asyncio.wait([self._task], timeout=SECONDS_TO_LEAVE)
        if self._task.cancel():
            logger.warning("The lifespan of plugin '%s' has not ended in time, and is cancelled", self._plugin)

    async def _hold(self, lifespans: list[Lifespan]) -> None:
        try:
            async with AsyncExitStack() as stack:
                failure = None
                try:
                    for lifespan in lifespans:
                        await stack.enter_async_context(lifespan)
                except Exception as error:
                    failure = error
                self._started.set_result(failure)
                if failure is None:
                    await self._must_stop.wait()
        except Exception:
            logger.exception("The lifespan of plugin '%s' failed", self._plugin)
        finally:
            if not self._started.done():
                self._started.set_result(RuntimeError("its lifespan was cancelled as it started"))

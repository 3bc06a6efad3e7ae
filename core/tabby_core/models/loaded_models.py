"""The models that are in memory: loading them, making room, and unloading what no request is using."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from tabby_core.api import Progress, SetupError
from tabby_core.config.layers import Configuration, ModelEntry
from tabby_core.models.model import Model
from tabby_core.models.plan import plan_model
from tabby_core.plugins import Plugins
from tabby_core.threads import run_detached

logger = logging.getLogger(__name__)

T = TypeVar("T")


class ModelHandle:
    """A model from the start of its loading to the end of its unloading."""

    ready: asyncio.Task[None]

    def __init__(self, name: str, entry: ModelEntry) -> None:
        self.name = name
        self.entry = entry
        self.model: Model | None = None
        self.admitted = False  # it counts towards max_loaded_models
        self.last_used = time.monotonic()
        self.users = 0
        self.unused = asyncio.Event()
        self.unused.set()

    def acquire(self) -> None:
        self.users += 1
        self.unused.clear()

    def release(self) -> None:
        self.users -= 1
        self.last_used = time.monotonic()
        if not self.users:
            self.unused.set()

    async def loaded(self) -> Model:
        """Acquire the slot first. A waiter that leaves does not stop the load."""
        if self.model is None:
            await asyncio.shield(self.ready)
        assert self.model
        return self.model


class LoadedModels:
    def __init__(self, config: Configuration, plugins: Plugins) -> None:
        self.handles: dict[str, ModelHandle] = {}
        self.on_demand: dict[str, ModelEntry] = {}  # not in memory by the server's choice, and loaded when asked for
        # With one `model:`, loading another replaces it, as in TabbyAPI.
        self.limit = config.loading.max_loaded_models or (None if config.lists_models else 1)
        self._config = config
        self._plugins = plugins
        self._closing: dict[asyncio.Task[None], str] = {}

    def begin(
        self, name: str, entry: ModelEntry, progress: Progress | None = None, after: ModelHandle | None = None
    ) -> ModelHandle:
        """Start loading. A model of the same name is replaced once this one's files are found to be in order."""
        handle = ModelHandle(name, entry)
        handle.ready = asyncio.create_task(self._load(handle, progress or (lambda _done, _total: None), after))
        handle.ready.add_done_callback(
            lambda task: task.cancelled() or task.exception()
        )  # its waiters may all have left
        self.handles.setdefault(name, handle)
        return handle

    def retire(self, handle: ModelHandle, *, may_return: bool = False) -> asyncio.Task[None]:
        """No new request reaches it, and it is unloaded when the running ones have ended."""
        del self.handles[handle.name]
        if may_return:
            self.on_demand[handle.name] = handle.entry
        task = asyncio.create_task(_close(handle))
        self._closing[task] = handle.name
        task.add_done_callback(self._closing.pop)
        return task

    async def _load(self, handle: ModelHandle, progress: Progress, after: ModelHandle | None) -> None:
        config, plugins = self._config, self._plugins
        try:
            if after:
                await after.ready
            model = await _attempt(handle, lambda: Model(plan_model(handle.entry, config, plugins), config, plugins))
            await self._make_room(handle)
            started = time.monotonic()
            await _attempt(handle, lambda: model.load(progress))
        except SetupError:
            if self.handles.get(handle.name) is handle:
                del self.handles[handle.name]
            raise
        handle.model, handle.last_used = model, time.monotonic()
        self.on_demand.pop(handle.name, None)
        gc.freeze()  # a collection that walked all that is loaded would hold up every stream
        logger.info("Loaded %s on %s in %.1f s", handle.name, model.info().backend, handle.last_used - started)

    async def _make_room(self, handle: ModelHandle) -> None:
        """Unload the model that this one replaces, and then the least recently used while there are too many."""
        while True:
            others = [other for other in self.handles.values() if other is not handle and other.admitted]
            replaced = self.handles.setdefault(handle.name, handle)
            is_full = self.limit is not None and len(others) + len(self._closing) >= self.limit
            if replaced is not handle and replaced.model:
                self.retire(replaced)
            elif replaced is not handle:
                await asyncio.wait([replaced.ready])
            elif closing := [task for task, name in self._closing.items() if is_full or name == handle.name]:
                await asyncio.wait(closing, return_when=asyncio.FIRST_COMPLETED)
            elif not is_full:
                handle.admitted = True
                return
            elif loaded := [other for other in others if other.model]:
                oldest = min(loaded, key=lambda other: (other.users > 0, other.last_used))
                self.retire(oldest, may_return=self._config.lists_models)
            else:
                await asyncio.wait([other.ready for other in others], return_when=asyncio.FIRST_COMPLETED)


async def _attempt(handle: ModelHandle, step: Callable[[], T]) -> T:
    def run() -> T:
        try:
            return step()
        except Exception as error:
            message = str(error) if isinstance(error, SetupError) else f"{handle.name}: {type(error).__name__}: {error}"
        # Out here the traceback is gone, whose frames held what had been loaded.
        gc.collect()
        raise SetupError(" ".join(message.split()))

    return await run_detached(run)


async def _close(handle: ModelHandle) -> None:
    await handle.unused.wait()
    model, handle.model = handle.model, None
    assert model
    gc.unfreeze()
    try:
        await model.engine.close()
    except Exception:
        logger.exception("The engine of %s failed as it closed", handle.name)
    del model
    gc.collect()
    gc.freeze()
    logger.info("Unloaded %s", handle.name)

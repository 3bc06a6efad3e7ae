"""The models that are in memory: loading them, making room, and unloading what no request is using.

A load that fails leaves the served models as they were. Where memory allows, the new model loads beside those that it
replaces, which answer until it is ready. Otherwise they are unloaded first, and are loaded again if it fails.

A model's `ModelHandle` exists from the start of its load, is `admitted` once it has one of its `Pool`'s places, and has
a `model` once it is loaded.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from msgspec import structs

from tabby_core.api import ModelInfo, Progress, SetupError
from tabby_core.config.layers import Configuration, ModelEntry, Pool
from tabby_core.models.description import describe_loaded
from tabby_core.models.model import Model
from tabby_core.models.notices import log_notices
from tabby_core.models.registry.handle import ModelHandle, Recipe
from tabby_core.models.registry.memory import fits_beside
from tabby_core.models.registry.reading import ModelReader, attempt
from tabby_core.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_SECONDS_TO_CLOSE = 6


class LoadedModels:
    """The models that are in memory or on their way. It is used on the event loop."""

    def __init__(self, config: Configuration) -> None:
        self.starting = True
        self.handles: dict[str, ModelHandle] = {}  # of the models that are loaded or loading
        self.on_demand: dict[str, Recipe] = {}  # not in memory, and loaded when a request asks for them
        self.loads: set[asyncio.Task[None]] = set()  # those that are under way
        self.failed: set[str] = set()  # the models whose last load failed
        self.ever_loaded: set[str] = set()
        self.reader = ModelReader(config)
        self._config = config
        self._closing: dict[asyncio.Task[None], ModelHandle] = {}
        self._newcomer: ModelHandle | None = None  # it is loading beside the models that it will replace
        self._has_settled = asyncio.Event()  # set when there is no newcomer any more
        self._has_garbage = False  # an unloaded model may have left reference cycles

    def limit(self, pool: Pool) -> int | None:
        """Return how many of a pool's models may be served from memory at once."""
        if pool is Pool.EMBEDDING:
            return 1
        return self._config.loading.max_loaded_models or (None if self._config.lists_models else 1)

    def swaps(self, pool: Pool) -> bool:
        """Return whether a pool has one model, which loading another replaces, as in TabbyAPI."""
        return pool is Pool.EMBEDDING or (self.limit(pool) == 1 and not self._config.lists_models)

    def has_room_for(self, entry: ModelEntry, leaving: Collection[str] = ()) -> bool:
        """Return whether a model could load without evicting a listed model, other than those that are `leaving`."""
        if self.swaps(entry.pool) or not self._config.lists_models:
            return True
        staying = [handle for handle in self._in(entry.pool) if handle.name not in leaving]
        limit = self.limit(entry.pool)
        return limit is None or len(staying) < limit

    def enforce_max_loaded_models(self) -> None:
        """Unload the least recently used models while there are too many, as there are after the limit is lowered."""
        limit = self.limit(Pool.MAIN)
        if limit is None:
            return
        newest_first = sorted((handle for handle in self._in(Pool.MAIN) if handle.model), key=_recency, reverse=True)
        for handle in newest_first[limit:]:
            self.retire(handle, may_return=self._config.lists_models)

    def in_memory(self) -> list[Model]:
        """Return the loaded models, and those that are being unloaded and still have requests to finish."""
        return [handle.model for handle in (*self.handles.values(), *self._closing.values()) if handle.model]

    def recipe(self, name: str, entry: ModelEntry) -> Recipe:
        """Return what to load a model from. It has an admin's choices if it left memory with this same entry."""
        kept = self.on_demand.get(name)
        return kept if kept and kept.entry == entry else Recipe(name, entry)

    async def describe(self, name: str, entry: ModelEntry) -> ModelInfo:
        """Describe a model without loading it, and without counting as a use of it."""
        handle = self.handles.get(name)
        if not (handle and handle.model):
            return await self.reader.describe(self.recipe(name, entry))
        seconds_left = handle.model.settings.idle_unload_seconds
        if seconds_left and not handle.users:
            seconds_left = max(seconds_left - (time.monotonic() - handle.last_used), 0)
        return structs.replace(describe_loaded(handle.model), seconds_until_unload=seconds_left)

    def collect_garbage(self) -> None:
        """Free what unloaded models have left. This holds Python's global lock, so every stream waits for it."""
        if self._has_garbage:
            self._has_garbage = False
            gc.unfreeze()  # `_serve` has frozen the model's objects, which hides them from a collection
            gc.collect()
            gc.freeze()

    async def settle(self) -> None:
        """Wait until no model is loading beside one that it replaces."""
        while self._newcomer:
            await self._has_settled.wait()

    async def load(self, recipe: Recipe, progress: Progress | None = None, *, again: bool = False) -> ModelInfo:
        """Load a model, and describe it. One that is loaded with the same entry is kept, unless `again` is set."""
        handle = self.handles.get(recipe.name)
        if again or handle is None or handle.entry != recipe.entry:
            handle = self.begin(recipe, progress)
        handle.acquire()
        try:
            return describe_loaded(await handle.loaded())
        except SetupError:
            if handle.returning:  # the failure is raised once the models that it would have replaced are back
                await asyncio.wait([former.ready for former in handle.returning])
            raise
        finally:
            handle.release()

    def begin(self, recipe: Recipe, progress: Progress | None = None, after: ModelHandle | None = None) -> ModelHandle:
        """Start loading, at once or `after` another load has ended."""
        handle = ModelHandle(recipe)
        handle.ready = asyncio.create_task(self._load(handle, recipe, progress or (lambda _done, _total: None), after))
        self.loads.add(handle.ready)
        handle.ready.add_done_callback(self.loads.discard)
        # Fetch the exception, or asyncio would log it as never retrieved if all the waiters have left.
        handle.ready.add_done_callback(lambda task: task.cancelled() or task.exception())
        self.handles.setdefault(recipe.name, handle)  # a model that has this name keeps it until it is replaced
        return handle

    def retire(self, handle: ModelHandle, *, may_return: bool = False) -> asyncio.Task[None]:
        """Keep new requests from a model, and unload it after the running ones. With `may_return`, it can come back."""
        del self.handles[handle.name]
        if self._newcomer and self._newcomer.name == handle.name:  # requests now wait for its replacement
            self.handles[handle.name] = self._newcomer
        if may_return and handle.model:
            self.on_demand[handle.name] = recipe = replace(handle.recipe(), plan=None)
            self.reader.remember(handle.model, recipe)
        task = asyncio.create_task(self._close(handle))
        self._closing[task] = handle
        task.add_done_callback(self._closing.pop)
        return task

    async def close(self) -> None:
        """Stop the loads and close every engine, without waiting long for one that hangs."""
        for task in self.loads:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_CLOSE):
                await asyncio.gather(*map(_close_engine, self.in_memory()))
        gc.unfreeze()  # frozen objects are never collected, so a stopped server would stay in memory

    async def _load(self, handle: ModelHandle, recipe: Recipe, progress: Progress, after: ModelHandle | None) -> None:
        """Read the model's files, find room for it, load its weights and serve it. Undo all that if a step fails."""
        model = None
        unloaded: list[Recipe] = []
        try:
            if after:
                await asyncio.wait([after.ready])
            spec = await self.reader.ready_to_load(recipe)
            if not (handle.admitted or await self._admit_beside(handle, spec)):
                unloaded = await self._make_room(handle)
            self.collect_garbage()  # the load may need that memory
            started = time.monotonic()
            model = await attempt(handle.name, partial(Model, spec, progress), holds_weights=True)
            await attempt(handle.name, partial(self._prepare, model))
        except SetupError as error:
            # At start-up, a main model's failure stops the server, and is reported then.
            if not self.starting or handle.entry.pool is Pool.EMBEDDING:
                logger.error("Could not load %s: %s", handle.name, error)
            if model:
                await _close_engine(model)
            self._undo(handle, unloaded)
            raise
        finally:
            self._end_overlap(handle)
        self._serve(handle, model)
        info = describe_loaded(model)
        logger.info("Loaded %s on %s in %.1f s", handle.name, info.backend, time.monotonic() - started)
        for label, note in self._config.plugins.notes(info).items():
            logger.info("%s, %s: %s", handle.name, label, note)

    def _prepare(self, model: Model) -> None:
        model.prepare(self._config.data_dir)
        log_notices(model.spec, model.engine.tasks, self._config.plugins, reads_images=bool(model.media_types))

    def _serve(self, handle: ModelHandle, model: Model) -> None:
        """Let requests reach a model that has loaded, in place of those that it replaces."""
        for old in self._replaced_by(handle):
            if old.model:
                self.retire(old)
        handle.model = model
        handle.last_used = time.monotonic()
        self.handles[handle.name] = handle
        for name, kept in list(self.on_demand.items()):  # a model that it replaces must not come back on demand
            if name == handle.name or self._share_one_place(kept.entry, handle.entry):
                del self.on_demand[name]
        self.reader.forget(handle.name)
        self.failed.discard(handle.name)
        self.ever_loaded.add(handle.name)
        gc.freeze()  # a collection that walked all that is loaded would hold up every stream

    def _undo(self, handle: ModelHandle, unloaded: list[Recipe]) -> None:
        """Take a failed load away, and begin to load the models that were `unloaded` for it."""
        if self.handles.get(handle.name) is handle:  # otherwise the name belongs to an older model or another load
            del self.handles[handle.name]
        loads_from_other_keys = self.on_demand.get(handle.name, handle).entry != handle.entry
        if handle.name not in self.handles and not loads_from_other_keys:  # nothing else can answer to this name
            self.failed.add(handle.name)
        for former in unloaded:
            newer_load = self.handles.get(former.name)  # one that began after this model was unloaded
            if newer_load and newer_load.admitted:  # it has taken the model's place already
                continue
            # If the next load fails too, a later request for the model tries again.
            self.on_demand[former.name] = replace(former, plan=None)
            if newer_load and newer_load.is_for_a_request:  # a request's load brings the model back by itself
                continue
            logger.warning("%s is loaded again as it was", former.name)
            returning = self.begin(former, after=handle.returning[-1] if handle.returning else None)
            returning.admitted = True  # it takes its own place back, before any load that is waiting for room
            self.handles[former.name] = returning
            handle.returning.append(returning)

    def _share_one_place(self, entry: ModelEntry, other: ModelEntry) -> bool:
        """Return whether loading either of two models replaces the other, whatever their names."""
        return entry.pool is other.pool and self.swaps(entry.pool)

    def _in(self, pool: Pool) -> list[ModelHandle]:
        return [handle for handle in self.handles.values() if handle.entry.pool is pool]

    def _replaced_by(self, handle: ModelHandle) -> list[ModelHandle]:
        others = (old for old in self.handles.values() if old is not handle and old.admitted)
        return [old for old in others if old.name in handle.replaces or self._share_one_place(old.entry, handle.entry)]

    def _places_taken(self, handle: ModelHandle) -> int:
        """Return how many other models of its pool are in memory, or on their way in or out."""
        others = (other for other in (*self.handles.values(), *self._closing.values()) if other is not handle)
        return sum(other.admitted and other.entry.pool is handle.entry.pool for other in others)

    async def _admit_beside(self, handle: ModelHandle, spec: ModelSpec) -> bool:
        """Admit a model while those that it replaces go on answering, or return False if memory or config forbid it."""
        while self._newcomer and self._replaced_by(handle):
            await self.settle()
        replaced = self._replaced_by(handle)
        if not replaced or any(old.model is None for old in replaced):
            return False
        most_in_memory = self._config.loading.max_loaded_models if handle.entry.pool is Pool.MAIN else None
        if most_in_memory and self._places_taken(handle) >= most_in_memory:
            return False
        devices = [old.model.engine.device for old in replaced if old.model and old.model.engine.device]
        self._newcomer = handle  # only one model at a time may count on the memory that is free
        self._has_settled.clear()
        handle.admitted = await attempt(handle.name, partial(fits_beside, spec, devices))
        if not handle.admitted:
            self._end_overlap(handle)
        return handle.admitted

    def _end_overlap(self, handle: ModelHandle) -> None:
        if self._newcomer is handle:
            self._newcomer = None
            self._has_settled.set()

    async def _make_room(self, handle: ModelHandle) -> list[Recipe]:
        """Unload the models that this one replaces, and the least recently used if need be. Return their recipes."""
        unloaded: list[Recipe] = []
        while True:  # each round takes one step, as other loads may change things during a wait
            limit = self.limit(handle.entry.pool)
            others = [other for other in self._in(handle.entry.pool) if other is not handle and other.admitted]
            name_holder = self.handles.setdefault(handle.name, handle)  # this takes the name as soon as it is free
            is_full = limit is not None and self._places_taken(handle) >= limit
            if self._newcomer and (is_full or name_holder is not handle):
                await self.settle()
            elif replaced := next((old for old in self._replaced_by(handle) if old.model), None):
                unloaded.append(replaced.recipe())
                self.retire(replaced)
            elif name_holder is not handle:  # an earlier load of the same name is under way
                await asyncio.wait([name_holder.ready])
            elif closing := [task for task, old in self._closing.items() if is_full or old.name in handle.replaces]:
                await asyncio.wait(closing, return_when=asyncio.FIRST_COMPLETED)
            elif not is_full:
                handle.admitted = True
                return unloaded
            elif loaded := [other for other in others if other.model]:
                oldest = min(loaded, key=_recency)
                unloaded.append(oldest.recipe())
                self.retire(oldest, may_return=self._config.lists_models)
            else:  # every place belongs to a model that is still loading
                await asyncio.wait([other.ready for other in others], return_when=asyncio.FIRST_COMPLETED)

    async def _close(self, handle: ModelHandle) -> None:
        await handle.unused.wait()
        model, handle.model = handle.model, None
        assert model
        if handle.probe:
            handle.probe.cancel()
        await _close_engine(model)
        self._has_garbage = True
        logger.info("Unloaded %s", handle.name)


def _recency(handle: ModelHandle) -> tuple[bool, float]:
    return handle.users > 0, handle.last_used  # a model that is in use counts as the most recent


async def _close_engine(model: Model) -> None:
    try:
        await model.engine.close()
    except Exception:
        logger.exception("The engine of %s failed as it closed", model.name)

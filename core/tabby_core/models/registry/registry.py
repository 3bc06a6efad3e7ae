"""The server's models: the one place that requests and admins ask for a model, and that loads it if need be."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from msgspec import structs

from tabby_core.api import ApiError, ModelInfo, Progress, SetupError, Task
from tabby_core.config.entries import Entries
from tabby_core.config.layers import Configuration, ModelEntry, Pool
from tabby_core.models.description import describe_loaded
from tabby_core.models.model import Model
from tabby_core.models.names import match_name
from tabby_core.models.registry.handle import ModelHandle, Recipe
from tabby_core.models.registry.loaded_models import LoadedModels
from tabby_core.models.registry.reading import attempt
from tabby_core.models.registry.reconfiguring import ModelChanges, apply_changes, find_changes
from tabby_core.models.registry.routing import ModelRouter, named_in_full, require_task, unknown_model
from tabby_core.models.registry.watchdog import watch_models


class ModelRegistry:
    """Gives each request its model. The server has one, which is used on the event loop."""

    def __init__(self, config: Configuration) -> None:
        self._config = config
        self._loaded = LoadedModels(config)
        self._handles = self._loaded.handles
        self.router = ModelRouter(config, self._loaded, self.may_use)

    @property
    def starting(self) -> bool:
        return self._loaded.starting

    async def start(self, show_progress: Callable[[str], Progress]) -> None:
        """Load the start-up models one after another, since each takes the memory that it finds free."""
        handles: list[ModelHandle] = []
        entries = self.router.catalog.entries
        limit = self._loaded.limit(Pool.MAIN)
        for name, entry in entries.items():
            if entry.pool is Pool.EMBEDDING:  # it loads last
                continue
            if entry.settings.load_on_start and (limit is None or len(handles) < limit):
                previous = handles[-1] if handles else None
                handles.append(self._loaded.begin(Recipe(name, entry), show_progress(name), after=previous))
            else:
                self._loaded.on_demand[name] = Recipe(name, entry)
        try:
            for handle in handles:
                await handle.ready
        finally:
            for handle in handles:  # after a failure the server stops, so the other weights need not load
                handle.ready.cancel()
        for name, entry in entries.items():
            if entry.pool is Pool.EMBEDDING:
                with suppress(SetupError):  # it is logged, and as in TabbyAPI the other models are still served
                    await self._loaded.load(Recipe(name, entry), show_progress(name))
        self._loaded.starting = False

    def start_on_demand(self) -> None:
        """Have each model load when it is asked for. A command that may need only some calls this, and not `start`."""
        self._loaded.on_demand |= {name: Recipe(name, entry) for name, entry in self.router.catalog.entries.items()}
        self._loaded.starting = False

    def may_use(self, model: str) -> bool:
        return True

    def find(self, name: str) -> Model:
        return self.router.find(name)

    async def describe(self, name: str, task: Task | None = None) -> ModelInfo:
        """Describe the model that a request reaches, without loading it."""
        name = await self.router.resolve(name, task)
        try:
            info = await self._loaded.describe(name, self.router.entry(name))
        except SetupError as error:
            message = f"the model '{name}' cannot be read: {error}"
            raise ApiError(message, status=503, code="model_load_failed") from None
        if not self._loaded.reader.is_guessed(name):  # its task is a guess until its weights are downloaded
            require_task(task, name, info.capabilities)
        return info

    async def describe_all(self) -> list[ModelInfo]:
        """Describe each model that a request can reach. One whose files cannot be read is left out."""
        infos = []
        for name in dict.fromkeys([*self.router.in_order(), *self.router.on_demand()]):
            with suppress(SetupError):
                infos.append(await self._loaded.describe(name, self.router.entry(name)))
        return infos

    @asynccontextmanager
    async def using(self, name: str, task: Task | None = None) -> AsyncIterator[tuple[Model, ModelHandle]]:
        """Give the model that a request reaches. It stays loaded while the block runs, or the handle is acquired."""
        model, handle = await self._acquire(name, task)
        try:
            require_task(task, model.name, model.engine.tasks)
            yield model, handle
        finally:
            handle.release()

    async def load(self, name: str, overrides: Entries, progress: Progress | None) -> ModelInfo:
        """Load a model at an admin's request, with `overrides` on top of its configured keys."""
        match = match_name(name, self.router.available(), self.router.aliases())
        if match is None:
            damage = self.router.damage_of(name)
            raise SetupError(damage) if damage else unknown_model(name, self.router.available())
        await self._loaded.settle()
        handle = self._handles.get(match)
        if handle and not overrides:  # a loaded model stays as it is
            return await self._loaded.load(Recipe(match, handle.entry), progress)
        entry = self.router.configured_entry(match)
        return await self._loaded.load(Recipe(match, ModelEntry(entry.below, entry.above | overrides)), progress)

    async def load_embedding_model(self, name: str, device: str | None) -> ModelInfo:
        """Load a model from `embedding_model_dir`, in place of the last one. It must be able to embed or to rank."""
        match = match_name(name, self.router.available("embed"), {})
        if match is None:
            raise ApiError(f"there is no model {name!r:.100} in embedding_model_dir", param="embedding_model_name")
        entry = self._config.embedding_model(match, "the request", device)
        entry = structs.replace(entry, below=entry.below | named_in_full(match))  # so that a/b is not served as b
        capabilities = (await self._loaded.describe(match, entry)).capabilities
        require_task("rank" if "rank" in capabilities else "embed", match, capabilities)
        return await self._loaded.load(Recipe(match, entry))

    async def reload(self, name: str, change: Callable[[Model], Entries]) -> ModelInfo:
        """Load a language model again, with the keys that `change` gives for it as it is now, unless there are none."""
        await self._loaded.settle()  # the change must build on the model that stays
        async with self.using(name, "generate") as (model, handle):
            if not (keys := change(model)):
                return describe_loaded(model)
            entry = structs.replace(handle.entry, above=handle.entry.above | keys)
            recipe = Recipe(handle.name, entry, model.spec.choices)
        del model  # this reference would keep the old weights in memory during the load
        return await self._loaded.load(recipe)

    def in_memory(self, name: str) -> Model | None:
        """Return the model that has this very name, even if it is being unloaded. This never waits for a load."""
        return next((model for model in self._loaded.in_memory() if model.name == name), None)

    async def unload(self, name: str, *, may_return: bool = False) -> None:
        await asyncio.shield(self._loaded.retire(self._handles[self.find(name).name], may_return=may_return))

    async def find_changes(self, config: Configuration) -> ModelChanges:
        """Return how the models of a new config differ, or raise `SetupError` for a mistake in them."""
        old = self.router.catalog
        running = {
            name: (handle.entry, handle.model.spec.plan) for name, handle in self._handles.items() if handle.model
        }
        return await attempt("the models", lambda: find_changes(config, old, running))

    async def follow_config(self) -> None:
        """Bring the models into line with the config that is now in force."""
        while True:
            before = self._load_states()
            changes = await self.find_changes(self._config)
            # A model is renamed only if none has come or gone meanwhile, and none is on its way under an old name.
            if not changes.renamed or (before == self._load_states() and not self._loaded.loads):
                return await apply_changes(changes, self.router, self._loaded)
            if self._loaded.loads:
                await asyncio.wait(self._loaded.loads)

    def _load_states(self) -> dict[ModelHandle, bool]:
        return {handle: handle.model is not None for handle in self._handles.values()}

    def faults(self) -> list[str]:
        """Return the reasons why the server is not healthy. One that is configured without models needs none."""
        faults = [f"{model.name}: {fault}" for model in self.router.loaded() if (fault := model.fault())]
        pools = {entry.pool for entry in self.router.catalog.entries.values()}
        usable = [*self._handles, *(name for name in self.router.on_demand() if name not in self._loaded.failed)]
        if Pool.MAIN in pools:  # TabbyAPI's embedding model stands beside the others, and cannot answer in their place
            usable = [name for name in usable if self.router.entry(name).pool is Pool.MAIN]
        if pools and not usable:
            faults.append("no model is loaded, and none can be loaded on demand")
        return faults

    def fail_generations(self, error: ApiError) -> None:
        for model in self._loaded.in_memory():
            model.open_jobs.fail_all(error)

    async def watch(self) -> None:
        await watch_models(self._loaded, self._config)

    async def close(self) -> None:
        await self._loaded.close()

    async def _acquire(self, name: str, task: Task | None) -> tuple[Model, ModelHandle]:
        """Wait for the model that a request reaches, and return it with its handle acquired."""
        while True:
            handle = await self._handle_for(name, task)
            handle.acquire()
            try:
                return await handle.loaded(), handle
            except BaseException as error:
                handle.release()
                if not isinstance(error, SetupError):
                    raise
                message = f"the model '{handle.name}' failed to load: {error}"
            if not await self._may_retry(name, task, handle):
                raise ApiError(message, status=503, code="model_load_failed")

    async def _may_retry(self, name: str, task: Task | None, failed: ModelHandle) -> bool:
        """Return whether a request that waited for a failed load would now do more than repeat that load."""
        try:
            reached = await self.router.resolve(name, task)
        except ApiError:
            return False
        return reached != failed.name or not failed.is_for_a_request

    async def _handle_for(self, wanted: str, task: Task | None) -> ModelHandle:
        """Return the handle of the model that a request reaches, and begin to load that model if need be."""
        while True:
            name = await self.router.resolve(wanted, task)
            if name in self._handles:
                return self._handles[name]
            if task and (known_tasks := await self.router.tasks_of(name)):
                require_task(task, name, known_tasks)  # a wrong request must not evict another model
            if name in self.router.on_demand():  # a reload of the config may have removed it meanwhile
                handle = self._loaded.begin(self._loaded.recipe(name, self.router.entry(name)))
                handle.is_for_a_request = True
                return handle

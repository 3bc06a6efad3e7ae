"""The set of models: which there are, and which of them a name reaches."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from tabby_core.api import ApiError, ModelInfo, Progress, SetupError
from tabby_core.config.entries import Entries, Entry, build
from tabby_core.config.layers import Configuration, ModelEntry
from tabby_core.config.settings import ModelSettings
from tabby_core.models.loaded_models import LoadedModels, ModelHandle
from tabby_core.models.locate import names_in
from tabby_core.models.model import Model
from tabby_core.models.plan import check_entry, name_of
from tabby_core.plugins import Plugins

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_SECONDS_BETWEEN_PROBES = 1
_SECONDS_TO_CLOSE = 6
_SUFFIX = re.compile(r"\.[a-z]+$")


class ModelRegistry:
    """Finds the model for each request, and loads it if need be. The server has one, used on the event loop."""

    def __init__(self, config: Configuration, plugins: Plugins) -> None:
        self.starting = True
        self._config = config
        self._loaded = LoadedModels(config, plugins)
        self._handles, self._on_demand = self._loaded.handles, self._loaded.on_demand
        self._configured: dict[str, ModelEntry] = {}
        for entry in config.models():
            check_entry(entry, plugins)
            if self._configured.setdefault(name_of(entry), entry) is not entry:
                origin = (entry.below | entry.above)["model_name"].origin
                raise SetupError(f"{origin}: two models are named '{name_of(entry)}'; give one of them an alias")

    async def start(self, show_progress: Callable[[str], Progress]) -> None:
        """Load the start-up models one after another, since each takes the memory that it finds free."""
        previous = None
        for name, entry in self._configured.items():
            is_wanted = build(ModelSettings, entry.below | entry.above).load_on_start
            if is_wanted and len(self._handles) != self._loaded.limit:
                previous = self._loaded.begin(name, entry, show_progress(name), after=previous)
            else:
                self._on_demand[name] = entry
        if previous:
            await previous.ready
        self.starting = False

    def loaded(self) -> list[Model]:
        return [handle.model for name in self._in_order() if (handle := self._handles.get(name)) and handle.model]

    def available(self) -> list[str]:
        return list(dict.fromkeys([*self._configured, *names_in(Path(self._config.defaults.model_dir).expanduser())]))

    def on_demand(self) -> list[str]:
        """Return the names that a request can reach although they are not loaded."""
        names = self.available() if self._config.loading.inline_model_loading else self._on_demand
        return [name for name in names if name not in self._handles]

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[tuple[Model, ModelHandle]]:
        """Give the model that a request reaches. It stays loaded while the block runs, or the handle is acquired."""
        handle = self._route(name)
        handle.acquire()
        try:
            try:
                model = await handle.loaded()
            except SetupError as error:
                logger.error("Could not load %s: %s", handle.name, error)
                message = f"the model '{handle.name}' failed to load: {error}"
                raise ApiError(message, status=503, code="model_load_failed") from error
            yield model, handle
        finally:
            handle.release()

    def find(self, name: str) -> Model:
        """Return a model that is loaded now, by its own name. The empty name means the first."""
        models = {model.name: model for model in self.loaded()}
        match = _match(name, models) if name else next(iter(models), None)
        if match is None:
            raise _unknown(name, models)
        return models[match]

    async def load(self, name: str, overrides: Entries, progress: Progress | None) -> ModelInfo:
        match = _match(name, self.available())
        if match is None:
            raise _unknown(name, self.available())
        self._loaded.forget_choices(match)
        entry = self._entry(match)
        entry = ModelEntry(entry.below, entry.above | overrides)
        handle = self._handles.get(match)
        if handle is None or (overrides and handle.entry != entry):
            handle = self._loaded.begin(match, entry, progress)
        handle.acquire()
        try:
            return (await handle.loaded()).info()
        except SetupError as error:
            logger.error("Could not load %s: %s", match, error)
            raise
        finally:
            handle.release()

    async def unload(self, name: str) -> None:
        await asyncio.shield(self._loaded.retire(self._handles[self.find(name).name]))

    def faults(self) -> list[str]:
        return [f"{model.name}: {fault}" for model in self.loaded() if (fault := model.fault())]

    def fail_generations(self, error: ApiError) -> None:
        for model in (*self.loaded(), *self._loaded.draining()):
            model.open_jobs.fail_all(error)

    async def watch(self) -> None:
        """Run for ever: unload idle models, fail the requests of an engine that hangs, and see when it is back."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._check_models()
            if not any(handle.users for handle in self._handles.values()):
                self._loaded.collect_garbage()

    async def close(self) -> None:
        """Close every engine, without waiting long for one that hangs."""
        for handle in self._handles.values():
            handle.ready.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_CLOSE):
                await asyncio.gather(*(model.engine.close() for model in self.loaded()), return_exceptions=True)

    def _check_models(self) -> None:
        silence = self._config.limits.max_engine_silence_seconds
        for busy in (*self.loaded(), *self._loaded.draining()):
            if busy.open_jobs.fail_if_silent(silence):
                asyncio.get_running_loop().call_soon(busy.engine.recover)  # the loop logs it if that raises
        for handle in list(self._handles.values()):
            if (model := handle.model) is None:
                continue
            if model.open_jobs.stalled and (handle.probe is None or handle.probe.done()):
                handle.probe = asyncio.create_task(_probe(model, silence))
            patience = model.settings.idle_unload_seconds
            if patience and not handle.users and time.monotonic() - handle.last_used > patience:
                self._loaded.retire(handle, may_return=True)

    def _in_order(self) -> list[str]:
        """Return the names of the models that are loaded or load on demand, with those of the config first."""
        names = dict.fromkeys([*self._configured, *self._handles, *self._on_demand])
        return [name for name in names if name in self._handles or name in self._on_demand]

    def _entry(self, name: str) -> ModelEntry:
        return self._configured.get(name) or self._config.model({"model_name": Entry(name, "the request")})

    def _route(self, name: str) -> ModelHandle:
        if name in self._handles:
            return self._handles[name]
        known = [*self._handles, *self.on_demand()]
        match, names, loading = _match(name, known), self._in_order(), self._config.loading
        # While a server of one model swaps it, both the old and the new one are listed.
        has_one_model = len(names) == 1 or (self._loaded.limit == 1 and not self._config.lists_models)
        means_first = has_one_model or not name or (loading.use_dummy_models and name in loading.dummy_model_names)
        if match is None and not (names and means_first):
            raise _unknown(name, known)
        if match is None and has_one_model and (loaded := self.loaded()):
            match = loaded[0].name
        match = match or names[0]
        return self._handles.get(match) or self._loaded.begin(match, self._on_demand.get(match) or self._entry(match))


async def _probe(model: Model, seconds: float) -> None:
    await asyncio.sleep(_SECONDS_BETWEEN_PROBES)
    with suppress(TimeoutError):
        await asyncio.wait_for(model.probe(), seconds)


def _match(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that is meant. Letter case, a path before the name and a file's suffix do not count."""
    known = list(known)
    if name in known:
        return name
    wanted = name.lower().rpartition("/")[2] if ".." not in name else ""
    return next((key for key in known if wanted and wanted in (key.lower(), _SUFFIX.sub("", key.lower()))), None)


def _unknown(name: str, known: Iterable[str]) -> ApiError:
    if not (listed := ", ".join(known)):
        return ApiError("no model is loaded", status=503, code="no_model_loaded")
    message = f"there is no model {name!r:.100}; the models are: {listed}"
    return ApiError(message, status=404, code="model_not_found", param="model")

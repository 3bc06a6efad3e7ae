"""Decides which model a request reaches, from the name that it gives and the task that it needs."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tabby_core.api import ApiError, SetupError, Task
from tabby_core.config.entries import Entries, Entry
from tabby_core.config.layers import Configuration, ModelEntry, Pool
from tabby_core.models.model import Model
from tabby_core.models.names import match_name
from tabby_core.models.plan import finder_for
from tabby_core.models.registry.catalog import ModelCatalog
from tabby_core.models.registry.loaded_models import LoadedModels
from tabby_core.models.stores.finder import ModelFinder
from tabby_core.models.stores.found import FoundModel, by_other_name

_KINDS = {"generate": "a language model", "embed": "an embedding model", "rank": "a reranking model"}


class ModelRouter:
    """Maps names to models, and loads none. It is used on the event loop."""

    def __init__(self, config: Configuration, loaded: LoadedModels, may_use: Callable[[str], bool]) -> None:
        self.catalog = ModelCatalog(config)  # a reload of the config replaces it
        self.former_aliases: dict[str, str] = {}  # of the models that a reload has removed
        self._config = config
        self._loaded = loaded
        self._may_use = may_use  # an error lists only the models that the present request may use
        self._handles = loaded.handles
        self._finders: dict[Pool, tuple[ModelEntry, ModelFinder]] = {}  # each with the keys that it was made for

    def in_order(self) -> list[str]:
        """Return the names of the models that are loaded or load on demand, with those of the config first."""
        present = dict.fromkeys([*self._handles, *self._loaded.on_demand])
        return [name for name in dict.fromkeys([*self.catalog.entries, *present]) if name in present]

    def loaded(self) -> list[Model]:
        return [handle.model for name in self.in_order() if (handle := self._handles.get(name)) and handle.model]

    def available(self, task: Task = "generate") -> list[str]:
        """Return the names that an admin may load."""
        if task != "generate":
            return [model.name for model in self._found(Pool.EMBEDDING)]
        configured = (name for name, entry in self.catalog.entries.items() if entry.pool is Pool.MAIN)
        return list(dict.fromkeys([*configured, *(model.name for model in self._found(Pool.MAIN))]))

    def aliases(self) -> dict[str, str]:
        """Return the config's aliases and globs, and the other names of the models in `model_dir`."""
        others = {name: model.name for name, model in by_other_name(self._found(Pool.MAIN)).items()}
        return self.catalog.aliases | {name: own for name, own in others.items() if name not in self.catalog.aliases}

    def damage_of(self, name: str) -> str | None:
        """Return why the model of this name in `model_dir` is not `available`, or None if there is none such."""
        errors = {model.name: model.error for model in self._found(Pool.MAIN, damaged=True)}
        match = match_name(name, errors, {})
        return match and f"the model '{match}' cannot be loaded: {errors[match]}"

    def on_demand(self) -> list[str]:
        """Return the names that a request can reach although they are not loaded."""
        inline = self.available() if self._config.loading.inline_model_loading else []
        return [name for name in dict.fromkeys([*inline, *self._loaded.on_demand]) if name not in self._handles]

    def match(self, name: str) -> str | None:
        """Return the reachable model whose name, alias or glob this is."""
        if name in self._handles:
            return name
        reachable = [*self._handles, *self.on_demand()]
        aliases = self.aliases() if self._config.loading.inline_model_loading else self.catalog.aliases
        # Configured models that were unloaded count too, so that their names do not fall to another model's glob.
        match = match_name(name, [*reachable, *self.catalog.entries], aliases)
        return match if match in reachable else None

    def find(self, name: str) -> Model:
        """Return a model that is loaded now. The empty name means the first, and a language model if there is one."""
        models = {model.name: model for model in self.loaded()}
        if name:
            match = self.match(name)
        else:
            language_models = [model.name for model in models.values() if "generate" in model.engine.tasks]
            match = next(iter(language_models or list(models)), None)
        if match is None or match not in models:
            raise self._not_served(name, list(models))
        return models[match]

    async def resolve(self, name: str, task: Task | None) -> str:
        """Return the name of the model that a request reaches, or raise `ApiError`.

        An empty name or one of `dummy_model_names` means the first model that can do the task. So does an unknown name,
        if there is only one model that it can mean.
        """
        if match := self.match(name):
            return match
        names = self.in_order()
        if self._loaded.swaps(Pool.MAIN):  # during a swap both models are listed, and the one that can answer is first
            loaded_names = [model.name for model in self.loaded()]
            names = list(dict.fromkeys([*loaded_names, *self._handles, *names]))
        loading = self._config.loading
        means_first = not name or (loading.use_dummy_models and name in loading.dummy_model_names)
        if not names or not (means_first or await self._has_one_model(name, task or "generate")):
            raise self._not_served(name, [*self._handles, *self.on_demand()])
        if len(names) == 1:
            return names[0]
        first = await self._first_with(task or "generate", names)
        # A swap may have ended while the models were being read.
        return first if first in self.in_order() else await self.resolve(name, task)

    def entry(self, name: str) -> ModelEntry:
        """Return the entry with which a model is loaded now, or would be loaded next."""
        known = self._handles.get(name) or self._loaded.on_demand.get(name)
        return known.entry if known else self.configured_entry(name)

    def configured_entry(self, name: str) -> ModelEntry:
        return self.catalog.entries.get(name) or self._config.model(named_in_full(name))

    async def tasks_of(self, name: str) -> frozenset[str]:
        """Return a model's tasks, or none if its files do not tell. Loading it then finds out, or reports the fault."""
        if (handle := self._handles.get(name)) and handle.model:
            return handle.model.engine.tasks
        with suppress(SetupError):
            info = await self._loaded.describe(name, self.entry(name))
            if not self._loaded.reader.is_guessed(name):
                return info.capabilities
        return frozenset()

    def _found(self, pool: Pool, *, damaged: bool = False) -> list[FoundModel]:
        """Return the models in the pool's folder that a backend can load, or with `damaged` those that none can."""
        config = self._config
        # `defaults` are the keys that a model gets if it has none of its own. They decide which backends are asked.
        if pool is Pool.EMBEDDING:
            defaults = config.embedding_model(name="", origin="")
            folder = Path(config.embeddings.embedding_model_dir).expanduser()
        else:
            defaults = config.model({})
            folder = config.model_dir
        defaults_of_finder, finder = self._finders.get(pool, (None, None))
        if finder is None or defaults_of_finder != defaults:  # a reload may have changed the backend
            try:
                finder = finder_for(defaults, config.plugins)
            except SetupError:  # the defaults need the keys of a listed model, so no other could load with them
                return []
            self._finders[pool] = defaults, finder
        return [model for model in finder.in_folder(folder) if bool(model.error) == damaged]

    async def _has_one_model(self, name: str, task: Task) -> bool:
        """Return whether there is only one model that a request with this unknown name can mean."""
        if self._config.loading.inline_model_loading:
            return False
        names = self.in_order()
        if not self._loaded.swaps(Pool.MAIN):
            return len({*names, *self.catalog.entries}) == 1 and self._absent_match(name) is None
        if len({self.entry(served).pool for served in names}) == 1:
            return True
        # TabbyAPI's embedding model has a pool of its own. The name is ambiguous only if both pools can do the task.
        pools_with_task = {self.entry(served).pool for served in names if task in await self.tasks_of(served)}
        return len(pools_with_task) < 2

    def _absent_match(self, name: str) -> str | None:
        """Return the model of this name that the server has in its config, or has served before."""
        known = [*self.catalog.entries, *self._loaded.ever_loaded, *self.former_aliases.values()]
        return match_name(name, known, self.former_aliases | self.catalog.aliases)

    def _not_served(self, name: str, served: list[str]) -> ApiError:
        served = list(filter(self._may_use, served))
        if served and (absent := self._absent_match(name)):
            message = f"the model '{absent}' is not loaded; the models are: {', '.join(served)}"
            return ApiError(message, status=404, code="model_not_found", param="model")
        if self._config.loading.inline_model_loading and (damage := self.damage_of(name)):
            return ApiError(damage, status=503, code="model_load_failed")
        return unknown_model(name, served)

    async def _first_with(self, task: Task, names: list[str]) -> str:
        """Return the first model with this task. One of unknown kind counts as a language model, or as a fallback."""
        of_unknown_kind = []
        for name in names:
            tasks = await self.tasks_of(name)
            if task in tasks or (not tasks and task == "generate"):
                return name
            if not tasks:
                of_unknown_kind.append(name)
        return of_unknown_kind[0] if of_unknown_kind else names[0]


def named_in_full(name: str) -> Entries:
    """Return the keys of a model in a folder. One with a slash in its name needs an alias to be served under it."""
    entry = Entry(name, "the request")
    return {"model_name": entry} | ({"alias": Entry([name], entry.origin)} if "/" in name else {})


def require_task(task: Task | None, name: str, capabilities: Iterable[str]) -> None:
    if task and task not in capabilities:
        kinds = " and ".join(kind for its_task, kind in _KINDS.items() if its_task in capabilities)
        message = f"'{name}' is {kinds}, and this request needs {_KINDS[task]}"
        raise ApiError(message, param="model", code="wrong_model_kind")


def unknown_model(name: str, known: Iterable[str]) -> ApiError:
    if not (listed := ", ".join(known)):
        return ApiError("no model is loaded", status=503, code="no_model_loaded")
    message = f"there is no model {name!r:.100}; the models are: {listed}"
    return ApiError(message, status=404, code="model_not_found", param="model")

"""The services with which plugins list, load and configure models."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from tabby_core.api import ApiError, JsonObject, ModelInfo, Progress, Task
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.generation.pipeline import Pipeline
from tabby_core.models.description import describe_loaded
from tabby_core.models.files.folder import is_path
from tabby_core.models.files.hub_download import Download, Downloads
from tabby_core.services.key_limits import LimitedRegistry
from tabby_core.services.switching import Switching, as_bad_request


class ServerModels(Switching):
    """Implements `api.Models` on the event loop. Its lists leave out the models that the request's key may not use."""

    def __init__(self, registry: LimitedRegistry, pipeline: Pipeline, config: Configuration) -> None:
        super().__init__(registry, config)
        self._pipeline = pipeline
        self._downloads = Downloads()

    @property
    def starting(self) -> bool:
        return self._registry.starting

    def loaded(self) -> list[ModelInfo]:
        models = self._registry.router.loaded()
        return [describe_loaded(model) for model in models if self._registry.may_use(model.name)]

    def served(self) -> dict[str, int | None]:
        loaded = self._registry.router.loaded()
        lengths = {model.name: model.engine.context_length for model in loaded}
        first_length = lengths[self._registry.router.find("").name] if loaded else None
        lengths |= dict.fromkeys(self._registry.router.on_demand(), None)
        loading = self._config.loading
        if loading.use_dummy_models:  # names such as gpt-3.5-turbo, for clients that insist on one
            lengths |= {name: first_length for name in loading.dummy_model_names if name not in lengths}
        return {name: length for name, length in lengths.items() if self._registry.may_use(name)}

    def resolve(self, name: str) -> str | None:
        return self._registry.router.match(name)

    async def describe(self, name: str = "", task: Task | None = None) -> ModelInfo:
        return self._with_filters(await self._registry.describe(name, task))

    async def describe_all(self) -> list[ModelInfo]:
        return list(map(self._with_filters, await self._registry.describe_all()))

    def _with_filters(self, info: ModelInfo) -> ModelInfo:
        added = (request_filter.capabilities(info) for request_filter in self._pipeline.filters)
        return msgspec.structs.replace(info, capabilities=info.capabilities.union(*added))

    def available(self, task: Task = "generate") -> list[str]:
        return self._registry.available(task)

    async def get(self, name: str = "", task: Task | None = None) -> ModelInfo:
        async with self._registry.using(name, task) as (model, _):
            return describe_loaded(model)

    async def load(self, name: str, settings: JsonObject | None = None, progress: Progress | None = None) -> ModelInfo:
        self._registry.require_loadable(name, "generate")
        schema = self._config.schema
        settings = settings or {}
        for key in schema.of_config_only & settings.keys():
            if settings[key]:  # to ignore it would load another model than the client meant
                raise ApiError(f"only config.yml may set {key}", param=key)
        given = {
            key: Entry(value, "the request")
            for key, value in settings.items()
            if key in schema.of_load_request and value not in (None, "")
        }
        for key in given.keys() - schema.of_folder:
            if isinstance(settings[key], str) and is_path(settings[key]):
                raise ApiError(f"in a request, {key} takes a bare name, and not a path", param=key)
        with as_bad_request():
            return await self._registry.load(name, given, progress)

    async def load_embedding_model(self, name: str, device: str | None = None) -> ModelInfo:
        self._registry.require_loadable(name, "embed")
        with as_bad_request():
            return await self._registry.load_embedding_model(name, device)

    async def unload(self, name: str = "", *, may_return: bool = False) -> None:
        await self._registry.unload(name or (await self.describe()).name, may_return=may_return)

    async def download(
        self,
        repository: str,
        parent: Path,
        *,
        folder_name: str = "",
        revision: str | None = None,
        token: str | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        chunk_bytes: int = 0,
    ) -> Path:
        wanted = Download(repository, folder_name, revision, token, tuple(include), tuple(exclude), chunk_bytes)
        return await self._downloads.run(wanted, parent)

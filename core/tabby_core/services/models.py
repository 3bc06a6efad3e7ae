"""The services with which plugins list, load and configure models."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath  # the second knows the separators of every system

import msgspec

from tabby_core.api import ApiError, JsonObject, ModelInfo, Progress, SetupError, Task
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.generation.pipeline import Pipeline
from tabby_core.models import presets
from tabby_core.models.description import describe_loaded
from tabby_core.models.files.adapters import adapter_names
from tabby_core.models.files.hub_download import Download, Downloads
from tabby_core.models.registry.registry import ModelRegistry
from tabby_core.models.templates import shared_templates
from tabby_core.plugins.loading import Plugins
from tabby_core.runtime.threads import run_in_worker


class ServerModels:
    """The server's implementation of `api.Models`. It is used on the event loop."""

    def __init__(self, registry: ModelRegistry, pipeline: Pipeline, config: Configuration, plugins: Plugins) -> None:
        self._registry = registry
        self._pipeline = pipeline
        self._config = config
        self._plugins = plugins
        self._downloads = Downloads()

    @property
    def starting(self) -> bool:
        return self._registry.starting

    def loaded(self) -> list[ModelInfo]:
        return [describe_loaded(model) for model in self._registry.loaded()]

    def served(self) -> dict[str, int | None]:
        lengths = {model.name: model.engine.context_length for model in self._registry.loaded()}
        first, loading = next(iter(lengths.values()), None), self._config.loading
        lengths |= dict.fromkeys(self._registry.router.on_demand())
        if loading.use_dummy_models:
            lengths |= {name: first for name in loading.dummy_model_names if name not in lengths}
        return lengths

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
        return self._registry.router.available(task)

    async def get(self, name: str = "", task: Task | None = None) -> ModelInfo:
        async with self._registry.using(name, task) as (model, _):
            return describe_loaded(model)

    async def load(self, name: str, settings: JsonObject | None = None, progress: Progress | None = None) -> ModelInfo:
        given = {
            key: Entry(value, "the request")
            for key, value in (settings or {}).items()
            if key in self._config.keys.of_load_request and value not in (None, "")
        }
        for key in given.keys() - self._config.keys.of_folder:
            if isinstance(text := given[key].value, str) and (text == ".." or PureWindowsPath(text).name != text):
                raise ApiError(f"in a request, {key} takes a bare name, and not a path", param=key)
        with _as_bad_request():
            return await self._registry.load(name, given, progress)

    async def load_embedding_model(self, name: str, device: str | None = None) -> ModelInfo:
        with _as_bad_request():
            return await self._registry.load_embedding_model(name, device)

    def adapters(self, name: str = "") -> list[str]:
        try:
            return adapter_names(self._registry.find(name).settings)
        except ApiError:  # front ends ask for this list before they load a model
            return adapter_names(self._config.defaults)

    async def switch_adapters(self, adapters: Mapping[str, float], name: str = "") -> ModelInfo:
        with _as_bad_request():
            return await self._registry.switch_adapters(adapters, name)

    async def unload(self, name: str = "", *, may_return: bool = False) -> None:
        await self._registry.unload(name, may_return=may_return)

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

    def templates(self) -> list[str]:
        return sorted(shared_templates(self._plugins))

    async def switch_template(self, template: str | None, name: str = "") -> None:
        model = self._registry.find(name)
        with _as_bad_request():
            model.chat = await run_in_worker(lambda: model.chat_with(template))
        model.template_name = template

    def presets(self) -> list[str]:
        return sorted(presets.preset_files())

    def preset(self, name: str = "") -> tuple[str | None, JsonObject]:
        preset = self._registry.find(name).preset
        return preset.name, msgspec.to_builtins(preset.overrides)

    def switch_preset(self, preset: str | JsonObject | None, name: str = "") -> None:
        with _as_bad_request():
            self._registry.find(name).preset = (
                presets.preset_of(preset) if isinstance(preset, dict) else presets.read_preset(preset)
            )


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise ApiError(str(error)) from error

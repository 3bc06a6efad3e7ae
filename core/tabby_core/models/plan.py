"""Turns a model's config entry into a plan: where its files are, which backend loads it, and with which settings.

Planning reads only the model's small files, so most mistakes show before any weights are downloaded or loaded.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from tabby_core.api import Backend, BackendSettings, ModelFacts, ModelSource, SetupError, Task, ToolFormat
from tabby_core.config.entries import Entries, Entry, build, convert, means_default
from tabby_core.config.layers import Configuration, ModelEntry
from tabby_core.config.settings import ModelSettings
from tabby_core.detection.format_choice import AUTO, NO_FORMAT
from tabby_core.models.files.adapters import configured_adapters
from tabby_core.models.files.folder import read_facts, read_json
from tabby_core.models.files.locate import Location
from tabby_core.models.names import name_of
from tabby_core.models.stores.finder import ModelFinder
from tabby_core.plugins.loading import Plugins


class _ShardIndex(Struct):
    weight_map: dict[str, str] = {}  # the file of each tensor


@dataclass(frozen=True)
class ModelPlan:
    """All that is decided about a model before it loads."""

    name: str
    location: Location
    source: ModelSource
    settings: ModelSettings
    formats: list[ToolFormat]  # the installed ones that no switch turns off
    backend: Backend[Any] | None  # None if no backend can load the model; `inspect` still works then
    backend_settings: BackendSettings
    task: Task = "generate"
    entries: Entries = field(default_factory=dict)  # all its keys, from every source, each with its origin

    def needed_files(self) -> list[str]:
        """Return the files that a load needs besides the small ones: the weights, and such as a vision projector."""
        if self.backend is None:
            return []
        return self.backend.weights(self.source) + self.backend.extra_files(self.source, self.backend_settings)

    def require_backend(self, plugins: Plugins) -> Backend[Any]:
        if self.backend is None:
            first_files = ", ".join(self.source.files[:8]) or "no files"
            hint = plugins.left_out_note("tabby_backends") or "; for an engine elsewhere, set remote_url"
            raise SetupError(f"no backend can load {self.source.folder} (it has {first_files}){hint}")
        return self.backend

    def facts(self, *, may_download: bool = True) -> ModelFacts:
        """Read the model's templates, tokens and limits. This blocks, and downloads the weights if they hold those."""
        if self.backend is None:
            return read_facts(self.source.folder)
        if self.backend.facts_need_weights or not self.source.config:  # `config` is the content of config.json
            weights = self.backend.weights(self.source)
            if may_download:
                self.location.fetch(weights)
            elif not all((self.source.folder / file).exists() for file in weights):
                return read_facts(self.source.folder)  # the small files stand in for the missing weights
        facts = self.backend.read_facts(self.source) or read_facts(self.source.folder)
        if stored_model := self.location.found:
            return structs.replace(facts, sampling=facts.sampling | stored_model.sampling)
        return facts


def finder_for(entry: ModelEntry, plugins: Plugins) -> ModelFinder:
    """Return a finder of the models that could be loaded with this entry's keys, such as its `backend`."""
    candidates = _candidates(entry.without_folder, plugins)
    return ModelFinder(suited=lambda source: _suited(source, candidates))


def check_entry(entry: ModelEntry, plugins: Plugins) -> Location:
    """Return the model's location, or raise `SetupError` for a mistake that shows without reading the model."""
    entries = entry.without_folder
    settings = _checked_settings(entries, plugins)
    if settings.backend.lower() != AUTO:
        build(plugins.backend(settings.backend).settings, entries)
    model_dir = Path(settings.model_dir).expanduser()
    try:
        return Location(settings.model_name or "", model_dir, lambda: finder_for(entry, plugins).everywhere(model_dir))
    except SetupError as error:
        raise SetupError(f"{entries['model_name'].origin}: {error}") from None


def plan_model(entry: ModelEntry, config: Configuration, *, may_download: bool = False) -> ModelPlan:
    """Find a model's files, and choose its backend and its task. This blocks."""
    plugins = config.plugins
    location = check_entry(entry, plugins)
    source = location.source(is_whole=lambda cached: _is_whole(cached, entry, config))
    entries = config.with_folder(entry, source.folder)
    if stored_model := location.found:
        entries = {key: Entry(value, stored_model.name) for key, value in stored_model.keys.items()} | entries
    settings = _checked_settings(entries, plugins)
    backend, backend_settings = _choose_backend(source, entries, plugins)
    task: Task = "generate"
    if backend and backend_settings.task == "auto":
        if may_download and backend.facts_need_weights:  # without the weights, the task is only a guess
            require_available(backend)
            location.fetch(backend.weights(source))
        task = backend.task_of(source, backend_settings)
        backend_settings = structs.replace(backend_settings, task=task)
    elif backend_settings.task in ("embed", "rank"):
        task = backend_settings.task
    if backend and task == "generate":
        stored_adapters = stored_model.adapters if stored_model else ()
        source = structs.replace(source, adapters=stored_adapters + configured_adapters(settings, entries, backend))
    elif backend and _has_own_adapters(entry, config) and configured_adapters(settings, entries, backend):
        message = "only a language model takes LoRA adapters; merge them into this model's weights"
        raise SetupError(f"{entries['loras'].origin}: {message}")
    settings, formats = _with_switches(settings, entries, plugins)
    return ModelPlan(name_of(entry), location, source, settings, formats, backend, backend_settings, task, entries)


def require_available(backend: Backend[Any]) -> None:
    if reason := backend.unavailable():
        raise SetupError(f"the {backend.name} backend is unavailable: {reason}")


def _has_own_adapters(entry: ModelEntry, config: Configuration) -> bool:
    """Return whether a model's `loras` are meant for it, and are not a default for other models too."""
    keys, defaults = entry.without_folder, config.model({}).without_folder
    return keys.get("loras") != defaults.get("loras") or (not config.lists_models and entry in config.models())


def _is_whole(source: ModelSource, entry: ModelEntry, config: Configuration) -> bool:
    """Return whether a download, of which only the files on disk are known, has all that its backend needs."""
    backend, settings = _choose_backend(source, config.with_folder(entry, source.folder), config.plugins)
    if backend is None or not backend.score(source, settings):
        return False
    weights = set(backend.weights(source))
    # `source.files` lacks the shards that have not arrived, so the index must say which there should be.
    for index in (file for file in source.files if file.endswith(".safetensors.index.json")):
        shards = set(read_json(source.folder / index, _ShardIndex).weight_map.values())
        if index in weights or shards & weights:
            weights |= shards
    return all((source.folder / file).is_file() for file in weights)


def _checked_settings(entries: Entries, plugins: Plugins) -> ModelSettings:
    """Return the core's settings, or raise if they name a backend, format or extractor that is not installed."""
    settings = build(ModelSettings, entries)
    look_ups = {"backend": plugins.backend, "tool_format": plugins.format, "reasoning_extractor": plugins.extractor}
    for key, look_up in look_ups.items():
        name = getattr(settings, key)
        if name.lower() == AUTO or (key == "tool_format" and name.lower() in NO_FORMAT):
            continue
        try:
            look_up(name)
        except SetupError as error:
            raise SetupError(f"{entries[key].origin}: {error}") from None
    return settings


def _with_switches(
    settings: ModelSettings, entries: Entries, plugins: Plugins
) -> tuple[ModelSettings, list[ToolFormat]]:
    """Apply switches such as `harmony`. A format that is on becomes the `tool_format`; one that is off is left out."""
    is_on: dict[str, bool] = {}  # by switch, for those that the config sets
    for key in plugins.switches:
        entry = entries.get(key)
        if entry and not means_default(key, entry) and str(entry.value).lower() != AUTO:
            is_on[key] = convert(key, entry, bool)
    formats = [format_ for format_ in plugins.formats.values() if is_on.get(format_.switch, True)]
    name = next((plugins.switches[key].name for key in is_on if is_on[key]), settings.tool_format)
    if name.lower() not in (AUTO, *NO_FORMAT) and plugins.format(name) not in formats:
        name = AUTO  # `tool_format` names a format that is turned off
    return structs.replace(settings, tool_format=name), formats


def _choose_backend(
    source: ModelSource, entries: Entries, plugins: Plugins
) -> tuple[Backend[Any] | None, BackendSettings]:
    """Return the backend that the keys name, or else the available one with the best score, with its settings."""
    candidates = _candidates(entries, plugins)
    is_named = build(ModelSettings, entries).backend.lower() != AUTO
    suited = list(candidates) if is_named else _suited(source, candidates)
    if not suited:
        return None, BackendSettings()
    best = suited[0]  # it is chosen even if none is available, so that loading reports what it lacks
    if len(suited) > 1:  # without a choice, its availability need not be checked
        best = next((backend for backend in suited if backend.unavailable() is None), best)
    return best, candidates[best]


def _candidates(entries: Entries, plugins: Plugins) -> dict[Backend[Any], BackendSettings]:
    """Return the backends that the key `backend` allows, each with its reading of the keys."""
    name = _checked_settings(entries, plugins).backend
    backends = plugins.backends.values() if name.lower() == AUTO else [plugins.backend(name)]
    return {backend: build(backend.settings, entries) for backend in backends}


def _suited(source: ModelSource, candidates: dict[Backend[Any], BackendSettings]) -> list[Backend[Any]]:
    """Return those of the backends that can load a model, best first."""
    scores = {backend: backend.score(source, settings) for backend, settings in candidates.items()}
    return sorted((backend for backend, score in scores.items() if score > 0), key=scores.__getitem__, reverse=True)

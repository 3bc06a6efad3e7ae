"""Combines the sources of config keys, of which a later one overrides an earlier one.

The order is: defaults, config.yml, TABBY_<SECTION>_<KEY> variables, a model's tabby_config.yml, and flags.
"""

from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import TypeVar

import platformdirs
from msgspec import Struct, structs

from tabby_core.api import SetupError
from tabby_core.config.entries import Entries, Entry, build, overlay
from tabby_core.config.schema import TOP, ConfigSchema
from tabby_core.config.settings import EmbeddingSettings, Limits, LoadingSettings, Logging, ModelSettings, Network
from tabby_core.config.sources import Layer, read_config_file, read_environment, read_model_folder
from tabby_core.plugins.loading import Plugins

SectionT = TypeVar("SectionT", bound=Struct)

DEFAULT_FILE = Path("config.yml")

_FIXED_AT_START = ("host", "port", "api_servers")  # the keys of `network:` that a running server cannot change


class Pool(Enum):
    """The models that share a limit. A model replaces or evicts only those of its own pool."""

    MAIN = auto()
    EMBEDDING = auto()  # TabbyAPI's one embedding model, from the `embeddings:` section or its route


class ModelEntry(Struct, frozen=True):
    """One model's keys. Those of its folder override the keys `below`, and are overridden by the keys `above`."""

    below: Entries
    above: Entries
    pool: Pool = Pool.MAIN

    @property
    def without_folder(self) -> Entries:
        return self.below | self.above

    @property
    def settings(self) -> ModelSettings:
        """The core's settings from those keys. They are final for the keys that no folder may set, such as `alias`."""
        return build(ModelSettings, self.without_folder)


class Configuration:
    """The checked config of one run. A command makes it at start-up, and any thread may then read it.

    A server may `adopt` new values while it runs, so read each section where it is needed, and keep none.
    """

    def __init__(
        self,
        plugins: Plugins,
        file: Path | None = None,
        flags: Mapping[str, Entries] | None = None,
        *,
        read_files: bool = True,
    ) -> None:
        """`flags` has the command line's keys by section. Without `read_files`, ./config.yml is not looked for."""
        self.schema = ConfigSchema(plugins)
        if file is None and read_files and DEFAULT_FILE.exists():
            file = DEFAULT_FILE
        self.plugins = plugins
        self._file = file
        self._reads_files = read_files
        self._file_layer = read_config_file(file, self.schema) if file else Layer()
        self._environment_layer = read_environment(self.schema)
        self._flags = flags or {}

        self._sections = {shape: build(shape, self._given(name)) for name, shape in self.schema.shapes}
        # A plugin whose section's name went to another plugin may still ask for its section. It gets the defaults,
        # because the keys under that name are the other plugin's.
        self._sections |= {shape: shape() for shape in plugins.unused_sections}
        self.network = self.section(Network)
        self.logging = self.section(Logging)
        self.limits = self.section(Limits)
        self.embeddings = self.section(EmbeddingSettings)
        self.defaults = build(ModelSettings, self._given("model"))
        self.loading = build(LoadingSettings, self._given("model"))
        self._named_by_flag = _names_in_flags(self._flags)
        # Whether the server has a list of models, and not TabbyAPI's one model that a load replaces.
        self.lists_models = len(self._named_by_flag) > 1 if self._named_by_flag else bool(self._file_layer.models)
        self.data_dir = self._given_data_dir()

    def reread(self) -> "Configuration":
        """Return the config as its file says now, under the same flags. This blocks, and may raise `SetupError`."""
        new = Configuration(self.plugins, self._file, self._flags, read_files=self._reads_files)
        if new._file_layer.is_empty and not self._file_layer.is_empty:
            raise SetupError(f"{self._file} is empty, as after a save that failed")
        return new

    def with_flags(self, section: str, entries: Entries) -> "Configuration":
        """Return a new reading, in which these keys of one section override those of every source."""
        flags = {**self._flags, section: self._flags.get(section, {}) | entries}
        return Configuration(self.plugins, self._file, flags, read_files=self._reads_files)

    def adopt(self, new: "Configuration") -> list[str]:
        """Take the values of a newer reading. Return the keys that keep their old values, as they need a restart."""
        kept = [key for key in _FIXED_AT_START if getattr(new.network, key) != getattr(self.network, key)]
        if new.network.disable_auth and not self.network.disable_auth:
            kept.append("disable_auth")  # a slip in the file must not open a running server to everyone
        new.network = structs.replace(new.network, **{key: getattr(self.network, key) for key in kept})
        new._sections[Network] = new.network
        unapplied = [f"network.{key}" for key in kept]
        if new.data_dir != self.data_dir:
            unapplied.append("data_dir")
        new.data_dir = self.data_dir
        # Plugins are chosen once, at start-up, and read their sections then.
        for name, shape in self.schema.shapes:
            if name == "plugins" or shape in self.plugins.sections.values():
                before, after = structs.asdict(self.section(shape)), structs.asdict(new.section(shape))
                unapplied += [f"{name}.{key}" for key in before if before[key] != after[key]]
                new._sections[shape] = self._sections[shape]
        vars(self).update(vars(new))  # in place, because the whole server holds this object
        return unapplied

    @property
    def model_dir(self) -> Path:
        return Path(self.defaults.model_dir).expanduser()

    @property
    def lora_dir(self) -> Path:
        return Path(self.defaults.lora_dir).expanduser()

    @property
    def api_servers(self) -> frozenset[str]:
        return frozenset(name.strip().lower() for name in self.network.api_servers)

    def section(self, declared: type[SectionT]) -> SectionT:
        section = self._sections[declared]
        assert isinstance(section, declared)
        return section

    def models(self) -> list[ModelEntry]:
        """Return the models to serve: those of the command line, or else of `models:`, or else the one of `model:`."""
        keys_of_each = [self._keys_of_named(flag) for flag in self._named_by_flag] or self._file_layer.models
        if keys_of_each:
            alias_flag = {key: entry for key, entry in self._flags.get("model", {}).items() if key == "alias"}
            return [self.model(entries | alias_flag) for entries in keys_of_each]
        return [self.model(self._given("model"))] if self.defaults.model_name else []

    def _keys_of_named(self, flag: Entry) -> Entries:
        """Return the keys of a model on the command line, which are those in `models:` if that lists it."""
        for entries in self._file_layer.models:
            if flag.value in _names_of(entries):
                return entries
        ending = Path(flag.value).name
        by_typed_name = self._flags.get("models", {})
        namesakes = {typed: other for typed, other in by_typed_name.items() if Path(other.value).name == ending}
        typed_names = [typed for typed, other in namesakes.items() if other is flag]
        if typed_names and len(namesakes) > 1:  # names that end alike, such as a/final and b/final, are served as typed
            return {"model_name": flag, "alias": Entry(typed_names, flag.origin)}
        return {"model_name": flag}

    def model(self, own: Entries) -> ModelEntry:
        """Return a model with its own keys, and the defaults for the rest."""
        # A name or an alias belongs to one model, so it is never a default for the others.
        defaults, environment, flags = map(_without_identity, self._by_source("model"))
        return ModelEntry(defaults | own | environment, flags)

    def embedding_model(self, name: str, origin: str, device: str | None = None) -> ModelEntry:
        """Return a model in `embedding_model_dir`. It takes no defaults from `model:`, which describes another."""
        device = device or self.embeddings.embeddings_device or "auto"
        keys = {"model_name": name, "model_dir": self.embeddings.embedding_model_dir, "device": device}
        return ModelEntry({key: Entry(value, origin) for key, value in keys.items()}, {}, Pool.EMBEDDING)

    def with_folder(self, entry: ModelEntry, folder: Path) -> Entries:
        return overlay(entry.below, read_model_folder(folder, self.schema), entry.above)

    def _given_data_dir(self) -> Path:
        flag = self._flags.get(TOP, {}).get("data_dir")
        given = flag.value if flag else self._environment_layer.data_dir or self._file_layer.data_dir
        return Path(given).expanduser() if given else platformdirs.user_data_path("tabby-core")

    def _given(self, section: str) -> Entries:
        return overlay(*self._by_source(section))

    def _by_source(self, name: str) -> tuple[Entries, Entries, Entries]:
        return self._file_layer.sections[name], self._environment_layer.sections[name], self._flags.get(name, {})


def _names_in_flags(flags: Mapping[str, Entries]) -> list[Entry]:
    """Return the `model_name` of each model on the command line."""
    if several := flags.get("models"):  # this section has one for each MODEL of a command that takes several
        return list(several.values())
    single = flags.get("model", {}).get("model_name")
    return [single] if single else []


def _names_of(entries: Entries) -> set[str]:
    settings = build(ModelSettings, {key: entries[key] for key in ("model_name", "alias") if key in entries})
    names = {settings.model_name or "", *settings.alias}
    return names | {Path(name).name for name in names}


def _without_identity(entries: Entries) -> Entries:
    return {key: entry for key, entry in entries.items() if key not in ("model_name", "alias")}

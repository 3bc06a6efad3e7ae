"""Every key that the core and the loaded plugins know."""

import logging
from typing import Annotated, Any

from msgspec import Meta, Struct

from tabby_core.api import BackendSettings, Sampling
from tabby_core.config import settings, tabbyapi
from tabby_core.config.entries import Entries, Entry, field_types
from tabby_core.plugins.loading import Plugins
from tabby_core.runtime.spelling import suggestion

logger = logging.getLogger(__name__)

TOP = ""  # the section of the keys that stand at the top of config.yml
# The type of each field of a request that a preset may override.
SAMPLERS: dict[str, Any] = field_types(Sampling) | {"max_tokens": Annotated[int, Meta(ge=0)], "stop": tuple[str, ...]}

_CORE_SECTIONS: dict[str, type[Struct]] = {
    "network": settings.Network,
    "logging": settings.Logging,
    "limits": settings.Limits,
    "embeddings": settings.EmbeddingSettings,
    "plugins": settings.PluginSettings,
}


class ConfigSchema:
    """The known keys of each section, and which of them a model's folder or an admin's request may set."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        backends = plugins.backends.values()
        # The name and the struct of each section. If a plugin's has the name of the core's, each reads its own keys.
        self.shapes = [*_CORE_SECTIONS.items(), *plugins.sections.items()]
        # TabbyAPI spreads a model's keys over several sections. If a plugin declares a section of the same name, that
        # section is left out, because its keys are then the plugin's settings and not a model's.
        spread = ("sampling", "lora", *(section for backend in backends for section in backend.sections))
        self.model_sections = ("model", *(section for section in spread if section not in plugins.sections))

        backend_shapes: list[type[Struct]] = [backend.settings for backend in backends]
        self.of_backends = list(map(field_types, backend_shapes))
        self.of_model: dict[str, Any] = dict.fromkeys(plugins.switches, bool)  # the keys that concern just one model
        for shape in (*backend_shapes, BackendSettings, settings.ModelSettings):
            self.of_model |= field_types(shape)
        self.by_section: dict[str, dict[str, Any]] = {}
        for name, shape in self.shapes:
            self.by_section.setdefault(name, {}).update(field_types(shape))
        self.by_section |= dict.fromkeys(self.model_sections, self.of_model | field_types(settings.LoadingSettings))

        # A folder may have been downloaded, so it may not set paths or addresses. It may set switches, because they
        # only choose the model's format, as `tool_format` does.
        self.of_folder = {*field_types(settings.FolderSettings), *field_types(BackendSettings), *plugins.switches}
        self.of_folder.update(*(backend.folder_keys for backend in backends))
        self.of_load_request = self.of_folder.union(*(backend.load_keys for backend in backends))
        # TabbyAPI's front ends always send `backend`, so a load request may have it although it has no effect.
        self.of_config_only = self.of_model.keys() - self.of_load_request - {"backend"}

    def has_section(self, name: str) -> bool:
        return name in self.by_section or name in tabbyapi.SECTIONS

    def known(self, section: str, entries: Entries, *, of_one_model: bool = False) -> Entries:
        """Return the entries that have an effect. Warn of the others, except TabbyAPI's that ask for nothing."""
        keys = self.of_model if of_one_model else self.by_section.get(section, {})
        if section in self.model_sections:
            entries = tabbyapi.with_samplers_gathered(entries, keys)
        for key, entry in entries.items():
            if key in keys:
                continue
            if not tabbyapi.is_known(section, key):
                note = self._hint_for_model(key, entry) if section in self.model_sections else ""
                logger.warning("%s: unknown key '%s'%s", entry.origin, key, note or suggestion(key, keys))
            elif reason := tabbyapi.why_ignored(section, key, entry.value):
                logger.warning("%s: %s has no effect, because %s", entry.origin, key, reason)
        return {key: entry for key, entry in entries.items() if key in keys}

    def _hint_for_model(self, key: str, entry: Entry) -> str:
        if key in SAMPLERS:
            return f"; to set that sampler, write '{key}: {{override: {entry.value}}}'"
        return self._plugins.left_out_note("tabby_backends")

    def warn_of_section(self, name: str, origin: str) -> None:
        home = next((section for section, keys in self.by_section.items() if name in keys), None)
        if home:
            hint = f"; it belongs under '{home}:'"
        else:
            similar_name = suggestion(name, [*self.by_section, "models", "data_dir"])
            hint = self._plugins.left_out_note("tabby_config_sections") or similar_name
        logger.warning("%s: unknown section '%s'%s", origin, name, hint)

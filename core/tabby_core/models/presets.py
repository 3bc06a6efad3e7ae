"""Reads sampler presets, which give default or forced values for the sampling fields of requests."""

import logging
from pathlib import Path
from typing import Any

from msgspec import Struct

from tabby_core.api import JsonObject, SetupError
from tabby_core.api.clients.sampler_names import ALIASES, as_sampler_value
from tabby_core.config.entries import BOOLEANS, Entries, Entry, convert, field_types
from tabby_core.config.schema import SAMPLERS
from tabby_core.config.settings import FolderSettings
from tabby_core.config.yaml_file import entries_of, read_yaml
from tabby_core.runtime.spelling import suggestion

logger = logging.getLogger(__name__)

PRESETS_DIR = Path("sampler_overrides")
_BUNDLED_DIR = Path(__file__).parent / "sampler_overrides"

# TabbyAPI's presets may also contain these keys, which a preset here cannot override. Each maps to the value that
# matches this server's behaviour; any other value gets a warning.
_NOT_OVERRIDABLE = {
    "add_bos_token": True,
    "skip_special_tokens": True,
    "cfg_scale": 1,
    "loop_detect_error": False,
    "mirostat": False,
    "negative_prompt": "",
    "speculative_ngram": False,
    "reasoning_override": {},
}


class Override(Struct, frozen=True):
    """A preset's entry for one sampler. By default, its value applies only if the request gives none."""

    override: Any = None
    force: bool = False  # use the value even if the request has its own
    additive: bool = False  # add the value, a list or a mapping, to the request's own


class Preset(Struct, frozen=True):
    """A set of overrides, by sampler name. It never changes, so threads may share it."""

    name: str | None = None
    overrides: dict[str, Override] = {}

    def apply(self, key: str, requested: Any) -> Any:
        entry = self.overrides.get(key)
        if entry is None:
            return requested
        if entry.force or requested in (None, (), {}):
            return entry.override
        if entry.additive and isinstance(requested, tuple):
            return (*requested, *entry.override)
        if entry.additive and isinstance(requested, dict):
            return entry.override | requested
        return requested


def preset_files() -> dict[str, Path]:
    return {file.stem: file for folder in (_BUNDLED_DIR, PRESETS_DIR) for file in sorted(folder.glob("*.y*ml"))}


def read_preset(name: str | None) -> Preset:
    """Read a preset's file. The name is looked up in a listing and never used as a path, so `..` finds nothing."""
    if name is None:
        return Preset()
    files = preset_files()
    for key, file in files.items():
        if name.lower() in (key.lower(), file.name.lower()):
            return Preset(file.stem, _overrides(entries_of(read_yaml(file), file, str(file))))
    raise SetupError(f"there is no sampler preset {name!r:.80} in {PRESETS_DIR}{suggestion(name[:80], files)}")


def configured_preset(settings: FolderSettings) -> Preset:
    """Return the preset that a model's settings describe. Its own `sampling` overrides the global keys."""
    model_entries = _entries(settings.sampling, "the model's sampling")
    name_entry = model_entries.pop("override_preset", Entry(value=None, origin=""))
    model_preset_name = convert("override_preset", name_entry, str | None)
    global_preset = read_preset(settings.override_preset)
    model_preset = read_preset(model_preset_name or None)
    global_overrides = _overrides(_entries(settings.sampler_overrides, "sampling"))
    overrides = global_preset.overrides | global_overrides | model_preset.overrides | _overrides(model_entries)
    return Preset(model_preset.name or global_preset.name, overrides)


def recommended_preset(sampling: JsonObject, model_name: str) -> Preset:
    """Return the samplers that a model's own files recommend. One with a wrong value is left out, with a warning."""
    overrides: dict[str, Override] = {}
    for key, entry in _entries(sampling, f"the samplers in the files of {model_name}").items():
        try:
            overrides |= _overrides({key: entry})
        except SetupError as error:
            logger.warning("%s, so it has no effect", error)
    return Preset(overrides=overrides)


def preset_of(overrides: JsonObject) -> Preset:
    """Return a preset of overrides from a request. An unknown key is an error, as the client cannot see the log."""
    entries = _entries(overrides, "overrides")
    if unknown_keys := entries.keys() - {*SAMPLERS, *ALIASES, *_NOT_OVERRIDABLE}:
        key = next(iter(unknown_keys))
        raise SetupError(f"{key!r:.80} is not a known sampler{suggestion(key[:80], SAMPLERS)}")
    return Preset(overrides=_overrides(entries))


def _entries(overrides: JsonObject, origin: str) -> Entries:
    return {str(key).strip().lower(): Entry(value, origin) for key, value in overrides.items()}


def _overrides(entries: Entries) -> dict[str, Override]:
    """Return a preset's overrides by their samplers' usual names. Warn of each entry that can have no effect."""
    overrides = {}
    for given_name, entry in entries.items():
        key = ALIASES.get(given_name, given_name)
        if key in _NOT_OVERRIDABLE:
            # `reasoning_override` holds a mapping of its own, and not `override`, `force` and `additive`.
            value = entry.value if key == "reasoning_override" else _read(given_name, entry).override
            if BOOLEANS.get(str(value).lower(), value) not in (None, _NOT_OVERRIDABLE[key]):
                logger.warning("%s: overriding %s is not supported, so it has no effect", entry.origin, given_name)
        elif key not in SAMPLERS:
            hint = suggestion(key, SAMPLERS)
            logger.warning("%s: '%s' is not a known sampler, so it has no effect%s", entry.origin, given_name, hint)
        else:
            unconverted = _read(given_name, entry)
            value = as_sampler_value(key, unconverted.override)
            if value is None:
                continue
            if key == "stop" and isinstance(value, list) and any(type(stop) is int for stop in value):
                logger.warning("%s: a preset's stop takes only text, so its token ids have no effect", entry.origin)
                value = [stop for stop in value if type(stop) is not int]
            converted = convert(given_name, Entry(value, entry.origin), SAMPLERS[key])
            overrides[key] = Override(converted, unconverted.force, unconverted.additive)
    return overrides


def _read(key: str, entry: Entry) -> Override:
    """Return one sampler's entry, with its value not yet converted. A plain value is an override without flags."""
    if not isinstance(entry.value, dict):
        return Override(entry.value)
    fields = {str(name).lower(): value for name, value in entry.value.items()}
    if unknown_names := fields.keys() - field_types(Override):
        name = next(iter(unknown_names))
        raise SetupError(f"{entry.origin}: {key} takes override, force and additive as keys, but not {name!r:.40}")
    force = convert("force", Entry(fields.get("force") or False, entry.origin), bool)
    additive = convert("additive", Entry(fields.get("additive") or False, entry.origin), bool)
    return Override(fields.get("override"), force, additive)

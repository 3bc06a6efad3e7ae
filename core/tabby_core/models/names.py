"""The names by which requests reach models: a model's own name, its further aliases, and its globs."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from tabby_core.config.layers import ModelEntry
from tabby_core.models.files.locate import served_name

_SUFFIX = re.compile(r"\.[a-z]+$")
_LONGEST_NAME = 1000  # a longer name is not tried against globs, which could take long


def name_of(entry: ModelEntry) -> str:
    """Return a model's own name, which is its first alias that is no glob, or else the end of `model_name`."""
    plain = (alias for alias in aliases_of(entry) if not is_glob(alias))
    return next(plain, None) or served_name(entry.settings.model_name or "")


def aliases_of(entry: ModelEntry) -> tuple[str, ...]:
    return tuple(filter(None, entry.settings.alias))


def is_glob(alias: str) -> bool:
    return "*" in alias or "?" in alias


def match_name(name: str, known: Iterable[str], aliases: Mapping[str, str]) -> str | None:
    """Return the known model that a name means. `aliases` maps each alias and glob to its model, in config order.

    Letter case, a path before the name, a file's suffix and Ollama's `:latest` do not count. Globs come last.
    """
    models_by_name = {model: model for model in known}
    reachable = {alias: model for alias, model in aliases.items() if model in models_by_name}
    for alias, model in reachable.items():
        if not is_glob(alias):
            models_by_name.setdefault(alias, model)
    if name in models_by_name:
        return models_by_name[name]

    loose_spellings = _loose_spellings(name)
    for known_name, model in models_by_name.items():
        if loose_spellings & {known_name.lower().removesuffix(":latest"), _SUFFIX.sub("", known_name.lower())}:
            return model

    if not name or len(name) > _LONGEST_NAME:
        return None
    spellings = {name.lower(), *loose_spellings}
    for glob in filter(is_glob, reachable):
        if any(fnmatchcase(spelling, glob.lower()) for spelling in spellings):
            return reachable[glob]
    return None


def _loose_spellings(name: str) -> set[str]:
    """Return the other spellings under which a name is tried: org/qwen and qwen for Org/Qwen:latest."""
    if ".." in name:  # a path such as ../qwen is not taken for the model that it ends in
        return set()
    whole = name.lower().removesuffix(":latest")
    return {whole, whole.split("/")[-1]} - {""}

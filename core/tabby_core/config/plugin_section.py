"""Reads the `plugins:` section ahead of the rest of the config, whose keys depend on the plugins that load."""

from collections.abc import Sequence
from pathlib import Path

from tabby_core.config.assignments import read_assignments
from tabby_core.config.entries import Entries, build
from tabby_core.config.layers import DEFAULT_FILE
from tabby_core.config.settings import PluginSettings
from tabby_core.config.sources import read_sections, variables_of
from tabby_core.config.yaml_file import entries_of
from tabby_core.plugins.choice import DEFAULT_PLUGINS
from tabby_core.plugins.loading import Plugins


def with_configured_plugins(
    only: Sequence[str] | None, file: Path | None, assignments: Sequence[str] = ()
) -> Sequence[str] | None:
    """Return the words for `plugins/choice.py`: the config's, and then `only`, which is from `--plugins`."""
    settings = build(PluginSettings, _from_file(file) | variables_of("plugins") | _from_assignments(assignments))
    words = [f"+{name}" for name in _names_in(settings.require)]
    words += [f"-{name}" for name in _names_in(settings.disable)]
    if not words:
        return only
    if only is None:
        return words
    # An empty `only` names no plugin. The defaults stand in for it, because signed words alone would load all.
    return [*words, *(only or DEFAULT_PLUGINS)]


def _names_in(items: Sequence[str]) -> list[str]:
    return [name.strip() for item in items for name in item.split(",") if name.strip()]


def _from_file(file: Path | None) -> Entries:
    if file is None and not DEFAULT_FILE.exists():
        return {}
    file = file or DEFAULT_FILE
    node = read_sections(file).get("plugins")
    return entries_of(node.value, file, node.origin) if node else {}


def _from_assignments(assignments: Sequence[str]) -> Entries:
    relevant = [assignment for assignment in assignments if assignment.strip().lower().startswith("plugins.")]
    return read_assignments(relevant, Plugins([]))["plugins"] if relevant else {}

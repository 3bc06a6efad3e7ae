"""Decides which installed plugins load, from the words of `--plugins` and the config's `plugins:` section.

A bare word means that only the named plugins load. `+word` requires a plugin, and `-word` leaves it out. Of two words
for one plugin, the later counts.
"""

import re
from collections.abc import Sequence

from tabby_core.api import SetupError, ToolFormat
from tabby_core.plugins.plugin import Plugin
from tabby_core.runtime.spelling import suggestion

DEFAULT_PLUGINS = ("openai",)  # these load with any list, unless it leaves them out by name


def choose(installed: Sequence[Plugin], only: Sequence[str] | None) -> list[Plugin]:
    """Return the plugins that load, and mark the named ones as required. An empty `only` loads just the defaults."""
    words = only or ()
    loads_all = only is None or (bool(words) and all(word.startswith(("+", "-")) for word in words))
    loads = {plugin: loads_all or plugin.name in DEFAULT_PLUGINS for plugin in installed}
    for word in words:
        for plugin in _named(word.lstrip("+-").strip(), installed):
            loads[plugin] = plugin.required = not word.startswith("-")
    return [plugin for plugin in installed if loads[plugin]]


def providers_of_format(name: str, plugins: Sequence[Plugin]) -> list[Plugin]:
    """Return the plugins that have a format of this name or alias. This imports them."""
    return [plugin for plugin in plugins if name.lower() in _format_names(plugin)]


def inspected(plugin: Plugin) -> Plugin:
    """Return a loaded copy of the plugin, whose failure stops nothing."""
    copy = Plugin(plugin.name, plugin.source, plugin.package, plugin.version)
    copy.load()
    return copy


def _named(word: str, installed: Sequence[Plugin]) -> list[Plugin]:
    """Return the plugins that a word names: as NAME or DISTRIBUTION:NAME, as a distribution, or as a format."""
    package, _, name = word.rpartition(":")
    candidates = [plugin for plugin in installed if not package or _normal(plugin.package) == _normal(package)]
    found = (
        [plugin for plugin in candidates if _normal(plugin.name) == _normal(name)]
        or [plugin for plugin in candidates if _normal(plugin.package) == _normal(name)]
        or providers_of_format(name, candidates)
    )
    if not found:
        raise SetupError(f"no plugin '{word}' is installed{suggestion(name, (plugin.name for plugin in installed))}")
    return found


def _format_names(plugin: Plugin) -> set[str]:
    formats = inspected(plugin).call("tabby_tool_formats", ToolFormat)
    return {name.lower() for format_ in formats for name in (format_.name, *format_.aliases)}


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()

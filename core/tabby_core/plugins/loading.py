"""Finds and loads plugins. Each is loaded by itself, so that one bad import stops no other."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pluggy
from msgspec import Struct

from tabby_core.api import (
    Backend,
    Config,
    ReasoningExtractor,
    RequestFilter,
    Route,
    SearchProvider,
    Services,
    SetupError,
    ToolFormat,
)
from tabby_core.api.hooks import Hooks
from tabby_core.config.entries import suggestion
from tabby_core.plugins.route_paths import is_valid_path, path_pattern
from tabby_core.syntax import tags

if TYPE_CHECKING:
    from click import Command

logger = logging.getLogger(__name__)

T = TypeVar("T")

GROUP = "tabby_core"
DEFAULT_PLUGINS = ("openai",)


@dataclass(eq=False)
class Plugin:
    """One entry point or object with hooks: what it provides, or why it failed to load."""

    name: str
    package: str = ""
    version: str = ""
    provides: list[str] = field(default_factory=list)
    needing_extras: list[Backend[Any] | SearchProvider] = field(default_factory=list)
    error: str | None = None  # why it failed to load
    required: bool = False
    gives_way: bool = False  # another plugin may have its name, or the names of its formats, routes and sections
    manager: pluggy.PluginManager = field(default_factory=lambda: pluggy.PluginManager(GROUP))

    def __str__(self) -> str:
        return f"{self.package}:{self.name}" if self.package else self.name

    def fail(self, error: Exception) -> None:
        self.error = f"{type(error).__name__}: {error}"
        if self.required:
            raise SetupError(f"plugin '{self}' failed to load: {self.error}") from error
        logger.warning("Plugin '%s' failed to load and is skipped: %s", self, self.error)

    def call(self, hook: str, kind: type[T], **arguments: object) -> list[T]:
        """Call a hook and return its items, which must be of this kind. A plugin that has failed returns none."""
        try:
            results = [] if self.error else getattr(self.manager.hook, hook)(**arguments)
            items: list[Any] = [
                item for result in results for item in (result.items() if isinstance(result, Mapping) else result)
            ]
            for item in items:
                if not isinstance(item, kind):
                    raise TypeError(f"{hook} must return instances of {kind.__name__}, and returned {item!r:.80}")
        except SetupError:
            raise
        except Exception as error:
            self.fail(error)
            return []
        return items


class Plugins:
    """All plugins, and what they provide, by name. A command makes it at start-up, on the main thread."""

    def __init__(
        self, only: Sequence[str] | None = None, extra: Iterable[object] = (), *, allow_clashes: bool = False
    ) -> None:
        """Load the installed plugins, or `only` those named, and `extra` objects that have hooks."""
        self.all: list[Plugin] = []
        self.formats: dict[str, ToolFormat] = {}
        self.backends: dict[str, Backend[Any]] = {}
        self.extractors: dict[str, ReasoningExtractor] = {}
        self.sections: dict[str, type[Struct]] = {}
        self.unused_sections: list[type[Struct]] = []  # these gave way to others, and keep their defaults
        self.switches: dict[str, ToolFormat] = {}
        self._aliases: dict[str, ToolFormat] = {}
        self._owners: dict[tuple[str, str], Plugin] = {}
        self._routes: list[tuple[Plugin, Route]] = []
        self._filters: list[tuple[Plugin, RequestFilter]] = []
        self._allow_clashes = allow_clashes

        giving_way = []
        for point in _entry_points(only):
            package, version = (point.dist.name, point.dist.version) if point.dist else ("", "")
            plugin = Plugin(
                point.name,
                package,
                version,
                required=only is not None,
                gives_way=package == "tabby-core" or _gives_way(point),
            )
            if plugin.gives_way:
                giving_way.append((plugin, point))
            else:
                self._add(plugin, point)
        for module in extra:
            self._add(Plugin(getattr(module, "__name__", type(module).__name__), required=True), module)
        for plugin, point in giving_way:
            self._add(plugin, point)
        self._add(Plugin("tags", "tabby-core", metadata.version("tabby-core"), required=True), tags)

    def format(self, name: str) -> ToolFormat:
        return _named("tool format", name, self._aliases, self.formats)

    def backend(self, name: str) -> Backend[Any]:
        return _named("backend", name, self.backends, self.backends)

    def extractor(self, name: str) -> ReasoningExtractor:
        return _named("reasoning extractor", name, self.extractors, self.extractors)

    def search_providers(self, config: Config) -> list[tuple[Plugin, SearchProvider]]:
        found = [
            (plugin, provider)
            for plugin in self.all
            for provider in plugin.call("tabby_search_providers", SearchProvider, config=config)
        ]
        for plugin, provider in found:
            self._claim(plugin, "search provider", provider.name)
            plugin.needing_extras.append(provider)
        return found

    def routes(self, services: Services) -> list[Route]:
        """Ask each plugin for its routes, and return `working_routes`."""
        self._routes = []
        for plugin in self.all:
            routes = plugin.call("tabby_routes", Route, services=services)
            if wrong := [route.path for route in routes if not is_valid_path(route.path)]:
                plugin.fail(
                    ValueError(f"in the path {wrong[0]!r}, write a parameter as /{{name}} or a last /{{name:path}}")
                )
            else:
                self._routes += [(plugin, route) for route in routes]
        return self.working_routes()

    def working_routes(self) -> list[Route]:
        """Return the routes of the plugins that have not failed. A route that gave way to a failed one is back."""
        self._owners = {key: owner for key, owner in self._owners.items() if key[0] != "route"}
        for plugin in self.all:
            plugin.provides = [item for item in plugin.provides if not item.startswith("route ")]
        kept = []
        for plugin, route in sorted(self._routes, key=lambda pair: pair[0].gives_way or pair[1].gives_way):
            name = _route_name(route)
            gives_way = (plugin.gives_way or route.gives_way) and self._is_taken("route", name)
            if not (gives_way or (plugin.error and not self._allow_clashes)):
                self._claim(plugin, "route", name)
                kept.append(route)
        return kept

    def lifespans(self, services: Services) -> list[tuple[Plugin, AbstractAsyncContextManager[object]]]:
        return [
            (plugin, lifespan)
            for plugin in sorted(self.all, key=lambda plugin: plugin.name)
            for lifespan in plugin.call("tabby_lifespans", AbstractAsyncContextManager, services=services)
        ]

    def request_filters(self, services: Services) -> list[RequestFilter]:
        """Ask each plugin for its filters, and return `working_filters`."""
        self._filters = [
            (plugin, request_filter)
            for plugin in sorted(self.all, key=lambda plugin: plugin.name)
            for request_filter in plugin.call("tabby_request_filters", RequestFilter, services=services)
        ]
        return self.working_filters()

    def working_filters(self) -> list[RequestFilter]:
        return [request_filter for plugin, request_filter in self._filters if not plugin.error]

    def commands(
        self,
        load_config: Callable[[Path | None], Config],
        open_services: Callable[[Any], AbstractAsyncContextManager[Services]],
    ) -> list["Command"]:
        from click import Command

        found = [
            (plugin, command)
            for plugin in self.all
            for command in plugin.call("tabby_commands", Command, load_config=load_config, open_services=open_services)
        ]
        for plugin, command in found:
            self._claim(plugin, "command", command.name or "")
        return [command for _, command in found]

    def _add(self, plugin: Plugin, module: object) -> None:
        self.all.append(plugin)
        if not plugin.gives_way:
            self._claim(plugin, "plugin name", plugin.name, listed=False)
        plugin.manager.add_hookspecs(Hooks)
        try:
            plugin.manager.register(module.load() if isinstance(module, metadata.EntryPoint) else module)
            plugin.manager.check_pending()
            if not any(
                getattr(plugin.manager.hook, hook).get_hookimpls() for hook in vars(Hooks) if hook.startswith("tabby_")
            ):
                raise TypeError("it has no function marked with @hookimpl")
        except Exception as error:
            plugin.fail(error)
        formats = plugin.call("tabby_tool_formats", ToolFormat)
        backends = plugin.call("tabby_backends", Backend)
        extractors = plugin.call("tabby_reasoning_extractors", ReasoningExtractor)
        sections = plugin.call("tabby_config_sections", tuple)
        if plugin.error:
            return
        for format_ in formats:
            names = [format_.name, *format_.aliases]
            free = [name for name in names if not (plugin.gives_way and self._is_taken("format", name))]
            if format_.name not in free:
                continue
            for name in free:
                self._claim(plugin, "format", name, listed=name == format_.name)
                self._aliases[name] = format_
            self.formats[format_.name] = format_
            if format_.switch:
                self.switches[format_.switch] = format_
        plugin.needing_extras += backends
        self.backends |= {self._claim(plugin, "backend", backend.name): backend for backend in backends}
        self.extractors |= {
            self._claim(plugin, "reasoning extractor", extractor.name): extractor for extractor in extractors
        }
        for name, shape in sections:
            if plugin.gives_way and self._is_taken("config section", name):
                self.unused_sections.append(shape)
            else:
                self.sections[self._claim(plugin, "config section", name)] = shape

    def _is_taken(self, kind: str, name: str) -> bool:
        return (kind, name.lower()) in self._owners

    def _claim(self, plugin: Plugin, kind: str, name: str, *, listed: bool = True) -> str:
        owner = self._owners.setdefault((kind, name.lower()), plugin)
        if owner is not plugin:
            clash = f"'{owner}' and '{plugin}' both claim the {kind} '{name}'; pick one: --plugins DISTRIBUTION:NAME"
            if not self._allow_clashes:
                raise SetupError(clash)
            plugin.error = plugin.error or clash
        if listed:
            plugin.provides.append(f"{kind} {name}")
        return name


def _route_name(route: Route) -> str:
    return " ".join([route.method, path_pattern(route.path), *sorted(route.claims)])


def _entry_points(only: Sequence[str] | None) -> list[metadata.EntryPoint]:
    installed = sorted(metadata.entry_points(group=GROUP), key=lambda point: point.name)
    if only is None:
        return installed
    chosen = []
    for wanted in dict.fromkeys([*only, *DEFAULT_PLUGINS]):
        package, _, name = wanted.rpartition(":")
        matches = [
            point
            for point in installed
            if point.name.lower() == name.lower()
            and (not package or (point.dist and _normal(point.dist.name) == _normal(package)))
        ]
        if not matches:
            raise SetupError(
                f"no plugin '{wanted}' is installed{suggestion(name, (point.name for point in installed))}"
            )
        chosen += matches
    return chosen


def _gives_way(point: metadata.EntryPoint) -> bool:
    """Return whether the plugin sets `tabby_gives_way`, as a newly bundled format does so that no install breaks."""
    try:
        return getattr(point.load(), "tabby_gives_way", False) is True
    except Exception:
        return False  # `_add` loads it again, and reports the failure


def _normal(package: str) -> str:
    return package.lower().replace("_", "-").replace(".", "-")


def _named(kind: str, name: str, items: Mapping[str, T], listed: Iterable[str]) -> T:
    for key, item in items.items():
        if key.lower() == name.strip().lower():
            return item
    raise SetupError(f"unknown {kind} '{name}' (known: {', '.join(listed) or 'none'}){suggestion(name, items)}")

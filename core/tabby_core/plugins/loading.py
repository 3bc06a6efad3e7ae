"""Loads the chosen plugins, and gathers what they provide. `claims.py` settles a name that several provide."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from tabby_core.api import (
    Backend,
    Config,
    ModelInfo,
    ReasoningExtractor,
    RequestFilter,
    Route,
    SearchProvider,
    Services,
    SetupError,
    ToolFormat,
)
from tabby_core.plugins.choice import choose, inspected, providers_of_format
from tabby_core.plugins.claims import THIRD_PARTY, Claims, precedence
from tabby_core.plugins.plugin import BUNDLED, Plugin, installed_plugins
from tabby_core.plugins.route_paths import is_valid_path, path_pattern
from tabby_core.runtime.spelling import suggestion
from tabby_core.syntax import tags

if TYPE_CHECKING:
    from click import Command

T = TypeVar("T")


class Plugins:
    """All plugins, and what they provide, by name. A command makes it at start-up, on the main thread."""

    def __init__(
        self, only: Sequence[str] | None = None, extra: Iterable[object] = (), *, allow_clashes: bool = False
    ) -> None:
        """Load the installed plugins that `only` chooses (see `choice.py`), and `extra` objects that have hooks."""
        self.formats: dict[str, ToolFormat] = {}
        self.backends: dict[str, Backend[Any]] = {}
        self.extractors: dict[str, ReasoningExtractor] = {}
        self.sections: dict[str, type[Struct]] = {}
        self.unused_sections: list[type[Struct]] = []  # others override these, so they keep their defaults
        self.switches: dict[str, ToolFormat] = {}  # by the config key that turns each on or off
        self._aliases: dict[str, ToolFormat] = {}
        self._claims = Claims(allow_clashes)
        self._routes: list[tuple[Plugin, Route]] = []
        self._filters: list[tuple[Plugin, RequestFilter]] = []

        installed = installed_plugins()
        self.all = choose(installed, only)
        self._left_out = [plugin for plugin in installed if plugin not in self.all]
        for hooks in extra:
            name = getattr(hooks, "__name__", type(hooks).__name__)  # a module has a name, and an instance has none
            self.all.append(Plugin(name, hooks, required=True))
        # The extractor of reasoning tags, such as <think>, is part of the core, so it always loads.
        self.all.append(Plugin("tags", tags, BUNDLED, metadata.version(BUNDLED), required=True))
        for plugin in self.all:
            plugin.load()
        self.all.sort(key=precedence)
        for plugin in self.all:
            self._add(plugin)

    def format(self, name: str) -> ToolFormat:
        return self._named("tool format", name, self._aliases, self.formats)

    def backend(self, name: str) -> Backend[Any]:
        return self._named("backend", name, self.backends, self.backends)

    def extractor(self, name: str) -> ReasoningExtractor:
        return self._named("reasoning extractor", name, self.extractors, self.extractors)

    def left_out_note(self, *hooks: str) -> str:
        """Return the end of an error message, which names the plugins that are left out and may have such a hook."""
        left_out = self._left_out_known
        return _note([plugin for plugin in left_out if not plugin.is_bundled or any(map(plugin.has_hook, hooks))])

    def search_providers(self, config: Config) -> list[SearchProvider]:
        providers = []
        for plugin in self.all:
            for provider in plugin.call("tabby_search_providers", SearchProvider, config=config):
                if self._claims.claim(plugin, "search provider", provider.name):
                    plugin.checked_parts.append(provider)
                    providers.append(provider)
        return providers

    def routes(self, services: Services) -> list[Route]:
        self._routes = []
        for plugin in self.all:
            routes = plugin.call("tabby_routes", Route, services=services)
            if invalid_paths := [route.path for route in routes if not is_valid_path(route.path)]:
                advice = "write a parameter as /{name} or a last /{name:path}"
                plugin.fail(ValueError(f"in the path {invalid_paths[0]!r}, {advice}"))
            else:
                self._routes += [(plugin, route) for route in routes]
        return self.working_routes()

    def working_routes(self) -> list[Route]:
        """Return the routes of the plugins that have not failed."""
        self._claims.release("route")  # so that a route comes back if the plugin that overrode it has failed since
        working = []
        for plugin, route in sorted(self._routes, key=_route_precedence):
            if plugin.error and not self._claims.allow_clashes:
                continue
            name = " ".join([route.method, path_pattern(route.path), *sorted(route.claims)])
            if self._claims.claim(plugin, "route", name, gives_way=route.gives_way):
                working.append(route)
        return working

    def lifespans(self, services: Services) -> dict[Plugin, list[AbstractAsyncContextManager[object]]]:
        in_order = sorted(self.all, key=lambda plugin: plugin.name)
        return {one: one.call("tabby_lifespans", AbstractAsyncContextManager, services=services) for one in in_order}

    def request_filters(self, services: Services) -> list[RequestFilter]:
        self._filters = [
            (plugin, request_filter)
            for plugin in sorted(self.all, key=lambda plugin: plugin.name)
            for request_filter in plugin.call("tabby_request_filters", RequestFilter, services=services)
        ]
        return self.working_filters()

    def working_filters(self) -> list[RequestFilter]:
        return [request_filter for plugin, request_filter in self._filters if not plugin.error]

    def notes(self, model: ModelInfo) -> dict[str, str]:
        """Return what the filters say of a model, once `request_filters` has made them."""
        return {label: note for working in self.working_filters() for label, note in working.notes(model).items()}

    def commands(
        self,
        load_config: Callable[[Plugin, Path | None], Config],
        open_services: Callable[[Any], AbstractAsyncContextManager[Services]],
    ) -> list["Command"]:
        """Ask each plugin for its subcommands. They get the two functions, to read a config and to use the models."""
        from click import Command  # only the command line needs click

        commands: list[Command] = []
        for plugin in self.all:
            load_its_config = partial(load_config, plugin)
            offered = plugin.call("tabby_commands", Command, load_config=load_its_config, open_services=open_services)
            commands += [command for command in offered if self._claims.claim(plugin, "command", command.name or "")]
        return commands

    def _add(self, plugin: Plugin) -> None:
        """Call the hooks that need no config, and keep their items only if none of them has failed."""
        claim = partial(self._claims.claim, plugin)
        if precedence(plugin) == THIRD_PARTY:  # two such plugins with one name clash, whatever they provide
            claim("plugin name", plugin.name, listed=False)
        formats = plugin.call("tabby_tool_formats", ToolFormat)
        backends = plugin.call("tabby_backends", Backend)
        extractors = plugin.call("tabby_reasoning_extractors", ReasoningExtractor)
        sections = plugin.call("tabby_config_sections", tuple)
        if not all(isinstance(shape, type) and issubclass(shape, Struct) for _name, shape in sections):
            plugin.fail(TypeError("tabby_config_sections must map names to subclasses of msgspec.Struct"))
        if plugin.error:
            return
        for format_ in formats:
            if claim("format", format_.name):
                self.formats[format_.name] = self._aliases[format_.name] = format_
                self._aliases |= {alias: format_ for alias in format_.aliases if claim("format", alias, listed=False)}
                if format_.switch:
                    self.switches.setdefault(format_.switch, format_)
        plugin.checked_parts += backends
        self.backends |= {backend.name: backend for backend in backends if claim("backend", backend.name)}
        self.extractors |= {item.name: item for item in extractors if claim("reasoning extractor", item.name)}
        for name, shape in sections:
            if claim("config section", name):
                self.sections[name] = shape
            else:
                self.unused_sections.append(shape)

    def _named(self, kind: str, name: str, items: Mapping[str, T], shown_names: Iterable[str]) -> T:
        """Return the item of this name, in any letter case. The error says if a plugin that is left out has it."""
        wanted = name.strip().lower()
        for key, item in items.items():
            if key.lower() == wanted:
                return item
        owners = [plugin for plugin in self._left_out if plugin.name.lower() == wanted]
        if kind == "tool format" and not owners:
            owners = providers_of_format(wanted, [plugin for plugin in self._left_out if plugin.is_bundled])
        hint = _note(owners) or (suggestion(name, items) + self.left_out_note())
        raise SetupError(f"unknown {kind} '{name}' (known: {', '.join(shown_names) or 'none'}){hint}")

    @cached_property
    def _left_out_known(self) -> list[Plugin]:
        """The plugins that are left out. Only bundled ones are imported, because another may be left out as harmful."""
        return [inspected(plugin) if plugin.is_bundled else plugin for plugin in self._left_out]


def _note(left_out: list[Plugin]) -> str:
    names = ", ".join(plugin.name for plugin in left_out)
    return f"; --plugins or the config's plugins section leaves out: {names}" if names else ""


def _route_precedence(owned_route: tuple[Plugin, Route]) -> int:
    plugin, route = owned_route
    return precedence(plugin, route.gives_way)

"""The hooks. Each runs once, at start-up, and returns plain objects.

A plugin is a module, named by an entry point in the group `tabby_core`, that marks its functions with `hookimpl`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import pluggy

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from pathlib import Path
    from typing import Any

    from click import Command
    from msgspec import Struct

    from tabby_core.api.backends import Backend
    from tabby_core.api.filters import RequestFilter
    from tabby_core.api.formats import ToolFormat
    from tabby_core.api.reasoning import ReasoningExtractor
    from tabby_core.api.routes import Route
    from tabby_core.api.search import SearchProvider
    from tabby_core.api.services import Config, Services

hookspec = pluggy.HookspecMarker("tabby_core")
hookimpl = pluggy.HookimplMarker("tabby_core")


class Hooks(Protocol):
    @hookspec
    def tabby_backends(self) -> Iterable[Backend[Any]]:
        """Ways to run a model."""

    @hookspec
    def tabby_tool_formats(self) -> Iterable[ToolFormat]:
        """Ways in which models write tool calls."""

    @hookspec
    def tabby_reasoning_extractors(self) -> Iterable[ReasoningExtractor]:
        """Ways to tell reasoning from the answer."""

    @hookspec
    def tabby_search_providers(self, config: Config) -> Iterable[SearchProvider]:
        """Ways to search repositories."""

    @hookspec
    def tabby_routes(self, services: Services) -> Iterable[Route]:
        """HTTP routes. No model is loaded yet when this runs."""

    @hookspec
    def tabby_request_filters(self, services: Services) -> Iterable[RequestFilter]:
        """Steps that may change or refuse each request before its prompt is built."""

    @hookspec
    def tabby_commands(self, load_config: Callable[[Path | None], Config]) -> Iterable[Command]:
        """Subcommands of `tabby-core`. `load_config(None)` reads ./config.yml if there is one."""

    @hookspec
    def tabby_config_sections(self) -> Mapping[str, type[Struct]]:
        """Top-level sections of config.yml, each a struct whose fields all have defaults."""

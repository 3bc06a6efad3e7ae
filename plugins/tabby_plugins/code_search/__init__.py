"""Search over the definitions in the operator's repositories, and `tabby-core index`, which builds the index."""

from collections.abc import Callable
from pathlib import Path

from click import Command
from msgspec import Struct

from tabby_core.api import Config, SearchProvider, hookimpl
from tabby_plugins.code_search.command import index_command
from tabby_plugins.code_search.provider import CodeSearch
from tabby_plugins.code_search.settings import SearchSettings


@hookimpl
def tabby_config_sections() -> dict[str, type[Struct]]:
    return {"code_search": SearchSettings}


@hookimpl
def tabby_search_providers(config: Config) -> list[SearchProvider]:
    return [CodeSearch(config.data_dir)]


@hookimpl
def tabby_commands(load_config: Callable[[Path | None], Config]) -> list[Command]:
    return [index_command(load_config)]

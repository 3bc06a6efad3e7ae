"""Code completion for editors: TabbyML's API, llama-server's /infill, and the command `tabby-core events`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from click import Command
from msgspec import Struct

from tabby_core.api import Config, RequestFilter, Route, Services, hookimpl
from tabby_plugins.code_completion.completer import Completer
from tabby_plugins.code_completion.events.acceptance import events_command
from tabby_plugins.code_completion.events.log import EventLog
from tabby_plugins.code_completion.health import health, server_setting
from tabby_plugins.code_completion.infill import InfillHandler
from tabby_plugins.code_completion.infill_request import InfillRequest
from tabby_plugins.code_completion.search import search
from tabby_plugins.code_completion.settings import CompletionSettings
from tabby_plugins.code_completion.suffix import SuffixFilter
from tabby_plugins.code_completion.wire import CompletionRequest, EditorEvent


@hookimpl
def tabby_config_sections() -> dict[str, type[Struct]]:
    return {"code_completion": CompletionSettings}


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    settings = services.config.section(CompletionSettings)
    log = EventLog(services.config.data_dir)
    completer = Completer(services, settings, log)
    report = partial(health, services.models, settings.model)
    # OpenAI's plugin has /v1/completions too. This route gets the requests whose body has one of these keys.
    claims = frozenset({"segments", "debug_options"})
    return [
        Route("POST", "/v1/completions", completer.answer, "user", CompletionRequest, claims=claims),
        Route("POST", "/infill", InfillHandler(services, settings).answer, "user", InfillRequest),
        Route("POST", "/v1/events", log.answer, "user", EditorEvent),
        Route("GET", "/v1/health", report, "user"),
        Route("POST", "/v1/health", report, "user"),
        Route("GET", "/v1beta/server_setting", server_setting, "user"),
        Route("GET", "/v1beta/search", partial(search, services, settings), "user"),
    ]


@hookimpl
def tabby_request_filters(services: Services) -> list[RequestFilter]:
    return [SuffixFilter(services, services.config.section(CompletionSettings))]


@hookimpl
def tabby_commands(load_config: Callable[[Path | None], Config]) -> list[Command]:
    return [events_command(load_config)]

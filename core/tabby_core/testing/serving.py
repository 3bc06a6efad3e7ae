"""Runs the real server on a thread of the test's own process."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tabby_core.api import JsonObject, Route, Services
from tabby_core.config.layers import Configuration
from tabby_core.config.plugin_section import with_configured_plugins
from tabby_core.http.server import Server
from tabby_core.plugins.loading import Plugins


@dataclass(frozen=True)
class RunningServer:
    """The address, services and routes of a server that `serve` started."""

    url: str  # the base URL, without /v1
    services: Services  # its coroutines must run on the server's event loop, which is on another thread
    routes: Sequence[Route]


@contextmanager
def serve(
    config: JsonObject, plugins: Iterable[object] = (), only: Sequence[str] | None = None
) -> Iterator[RunningServer]:
    """Start a server on a free port and without API keys, and yield it once its models are loaded.

    `config` holds what a config.yml would. `plugins` are modules or objects with hooks, which load in addition to the
    installed plugins. If `only` is given, just the installed plugins that it names are loaded.
    """
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "config.yml")
        network = {"port": 0, "disable_auth": True} | config.get("network", {})
        whole_config = {"data_dir": Path(scratch, "data")} | config | {"network": network}
        file.write_text(json.dumps(whole_config, default=str, indent=1))  # JSON is valid YAML
        loaded = Plugins(with_configured_plugins(only, file), plugins)
        server = Server(Configuration(loaded, file))
        with server.on_a_thread(show_progress=lambda _name: lambda _done, _total: None):
            yield RunningServer(server.url, server.services, server.routes)

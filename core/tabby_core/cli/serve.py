"""tabby-core serve"""

import logging
import sys
from pathlib import Path

import click

from tabby_core.api import Progress
from tabby_core.cli.options import config_option, flag_entries, model_flags, plugins_option
from tabby_core.config.layers import Configuration
from tabby_core.plugins import Plugins

logger = logging.getLogger(__name__)


@click.command("serve")
@config_option
@click.option("--model", metavar="FOLDER|FILE|HUB_ID", help="Serve this model, in place of those in the config.")
@click.option("--backend", metavar="NAME", help="Default: the one that suits the model best.")
@click.option("--tool-format", metavar="NAME", help="Default: detected.")
@plugins_option
@click.option("--host", help="Default: 127.0.0.1.")
@click.option("--port", help="Default: 5000.")
@click.option("--disable-auth", is_flag=True, default=None, help="Ask for no API key.")
def command(
    config_file: Path | None,
    only: list[str] | None,
    model: str | None,
    backend: str | None,
    tool_format: str | None,
    **network: str | bool | None,
) -> None:
    """Serve models over HTTP."""
    from tabby_core.http.server import Server

    _allow_many_connections()
    plugins = Plugins(only)
    flags = {
        "network": flag_entries(network),
        "model": model_flags(model, {"backend": backend, "tool_format": tool_format}),
    }
    config = Configuration(plugins, config_file, flags)
    server = Server(config, plugins)

    def on_ready() -> None:
        if not config.models():
            logger.warning("No model is configured: give --model, or model_name in config.yml")
        logger.info("Serving at %s/v1%s", server.url, " without API keys" if config.network.disable_auth else "")

    server.run(_progress, on_ready)


def _allow_many_connections() -> None:
    """A remote stream takes two descriptors, and the usual soft limit is 1,024."""
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _progress(name: str) -> Progress:
    shown = -1

    def show(done: int, total: int) -> None:
        nonlocal shown
        if total and (tenths := 10 * done // total) > shown:
            shown = tenths
            logger.info("Loading %s: %d%%", name, 100 * done // total)

    return show

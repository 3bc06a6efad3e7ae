"""`tabby-core serve`, which runs the server until it is stopped."""

import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from tabby_core.cli.options import config_option, flag_entries, load_config, model_options, name_entry, plugins_option
from tabby_core.cli.terminal import logged_progress
from tabby_core.config import tabbyml

logger = logging.getLogger(__name__)

_MOST_FILES_ON_MACOS = 10_240  # it refuses a higher limit, even where the hard one is infinite


@click.command("serve")
@click.argument("named", metavar="[MODEL]...", nargs=-1)
@click.option("-m", "--model", metavar="MODEL", help="Another way to give MODEL.")
@config_option
@model_options
@click.option("--host", help="Listen on this address. Default: 127.0.0.1.")
@click.option("--port", metavar="NUMBER", help="Listen on this port. Default: 5000.")
@click.option("--disable-auth", is_flag=True, help="Ask for no API key.")
@plugins_option
def command(
    named: tuple[str, ...], model: str | None, host: str | None, port: str | None, disable_auth: bool, **options: Any
) -> None:
    """Serve models over HTTP.

    Each MODEL is a folder, a file, a name that `list` shows or a Hugging Face id. Default: the models in the config.
    """
    from tabby_core.cli.servers.records import announced
    from tabby_core.cli.welcome import welcome
    from tabby_core.http.keys.file import KEYS_FILE
    from tabby_core.http.server import Server

    # Each name keeps the place where it was given, for errors.
    origins = {model: "--model"} | dict.fromkeys(named, "MODEL")
    names = {name: name_entry(name, origin) for name, origin in origins.items() if name}
    network = flag_entries({"host": host, "port": port, "disable_auth": disable_auth})
    _allow_many_connections()
    config = load_config(sections={"network": network, "models": names}, **options)
    server = Server(config)

    def on_ready() -> None:
        if not config.models():
            logger.warning("No model is configured: run `tabby-core serve MODEL`, or set model_name in config.yml")
            if advice := tabbyml.advice_on(Path("config.toml")):
                logger.warning("%s", advice)
        keys_file = None if config.network.disable_auth else KEYS_FILE
        logger.info("%s", welcome(server.url, server.routes, server.services.models.loaded(), keys_file))

    with announced(config.data_dir, server.url, KEYS_FILE):  # lets commands such as `chat` find the server
        server.run(logged_progress, on_ready)


def _allow_many_connections() -> None:
    """Raise the limit on open files, which is often 1,024 on Linux and 256 on macOS. A remote stream takes two."""
    if sys.platform != "win32":
        import resource  # Windows has no such module

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = max(soft, min(hard, _MOST_FILES_ON_MACOS)) if sys.platform == "darwin" else hard
        with suppress(ValueError, OSError):  # the server also works within the old limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

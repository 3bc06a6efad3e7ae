"""The server that `launch` starts when no running one has the model. It lives in the process of `launch`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

import click

from tabby_core.api import SetupError
from tabby_core.cli.servers.client import ServerClient
from tabby_core.cli.servers.records import ServerRecord, announced, has_guests
from tabby_core.cli.terminal import logged_progress, quiet_log
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.http.keys.editing import create_keys_file
from tabby_core.http.keys.file import KEYS_FILE
from tabby_core.http.server import Server
from tabby_core.runtime.logs import LogFormatter

_NETWORK = {"host": "127.0.0.1", "port": 0, "disable_auth": False}  # a free port, for this user alone
_LOG_BYTES = 10 * 2**20
_SECONDS_BETWEEN_LOOKS = 0.25


@contextmanager
def own_server(config: Configuration) -> Iterator[ServerClient]:
    """Serve while the block runs, and then for as long as other commands use the server.

    The working folder is the user's project, so the keys and the log are under `data_dir`. The keys stay the same from
    one run to the next, because the prompt cache that is kept on disk is separate for each key.
    """
    folder = config.data_dir.absolute() / "launch"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot create {folder}: {error.strerror}; set data_dir to another folder") from None
    keys_file = folder / KEYS_FILE
    log_file = folder / "server.log"
    create_keys_file(keys_file)  # the server would print keys that it had to make
    with quiet_log(logging.WARNING):  # the config's warnings were shown when it was first read
        config = config.with_flags("network", {key: Entry(value, "launch") for key, value in _NETWORK.items()})
    server = Server(config, keys_file)
    with announced(config.data_dir, server.url, keys_file) as record, server.on_a_thread(logged_progress):
        click.echo(f"Started a server, which stops when the agent ends. Its log is {log_file}", err=True)
        with _logging_to(log_file, config):
            yield ServerClient(record)
            with suppress(KeyboardInterrupt):
                _wait_for_guests(config.data_dir, record)


def _wait_for_guests(data_dir: Path, record: ServerRecord) -> None:
    if has_guests(data_dir, record):
        with suppress(OSError):  # the agent may have ended because the terminal was closed
            click.echo("Another command uses this server, so it runs until that ends. Ctrl-C stops it.", err=True)
    while has_guests(data_dir, record):
        time.sleep(_SECONDS_BETWEEN_LOOKS)


@contextmanager
def _logging_to(file: Path, config: Configuration) -> Iterator[None]:
    """Keep the log off the terminal, which belongs to the agent."""
    handler = RotatingFileHandler(file, maxBytes=_LOG_BYTES, backupCount=1, encoding="utf-8")
    handler.setFormatter(LogFormatter(config.logging))
    former_handlers = logging.root.handlers
    logging.root.handlers = [handler]
    try:
        yield
    finally:
        logging.root.handlers = former_handlers
        handler.close()

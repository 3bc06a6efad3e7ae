"""`tabby-core chat`, a conversation with a model in the terminal. It uses a running server, but needs none."""

import logging
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from tabby_core.api import SetupError
from tabby_core.cli.chat.dialogue import Dialogue
from tabby_core.cli.chat.display import Display
from tabby_core.cli.chat.repl import Repl
from tabby_core.cli.chat.running import LoopThread
from tabby_core.cli.chat.speakers import LocalSpeaker, ServedSpeaker, Speaker
from tabby_core.cli.options import config_option, load_config, model_options, needs_own_load, plugins_option
from tabby_core.cli.terminal import quiet_log
from tabby_core.services.server import open_services


@click.command("chat")
@click.argument("model", required=False)
@click.option("--system", metavar="TEXT", default="", help="Begin with this system message.")
@config_option
@model_options
@plugins_option
def command(model: str | None, system: str, config_file: Path | None, **options: Any) -> None:
    """Chat with a model in the terminal.

    MODEL is as for `serve`. Default: the running server's first model, or else the config's. If no running server has
    it, it is loaded for this chat.

    If the input is piped, all of it is one message, and only the answer goes to standard output.
    """
    from tabby_core.cli.servers.finding import server_with
    from tabby_core.cli.servers.records import as_guest

    config = load_config(model, config_file=config_file, **options)
    display = Display()
    with quiet_log(logging.INFO), closing(LoopThread()) as loop, ExitStack() as stack:
        served = None if needs_own_load(config.plugins, **options) else loop.run(server_with(model, config))
        if not (served or config.models()):
            raise click.UsageError("Name a MODEL. `tabby-core list` shows those that are on this machine.")
        question = None if sys.stdin.isatty() else _piped_message()
        speaker: Speaker
        if served:
            stack.enter_context(as_guest(config.data_dir, served.client.record))
            speaker = ServedSpeaker(served)
        else:
            services = stack.enter_context(loop.entering(open_services(config)))
            if display.errors_on_screen:
                display.note("Loading the model...")
            speaker = LocalSpeaker(services, loop.run(services.models.get()))
        if "generate" not in speaker.capabilities:
            raise SetupError(f"{speaker.name} cannot chat, because it is a model for embeddings or ranking")
        dialogue = Dialogue(speaker, display, system)
        if question is None:
            Repl(dialogue, loop).run()
        elif not loop.run(dialogue.ask(question)).strip():
            raise SetupError("the model gave no answer")


def _piped_message() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"the input is not UTF-8: {error}") from None
    if not text.strip():
        raise SetupError("the input is empty: pipe a message in, or run the command in a terminal")
    return text.replace("\r\n", "\n").strip("\n")

"""`tabby-core list`, which shows the models that are on this machine."""

import logging
from typing import Any

import click
import msgspec
from rich.filesize import decimal

from tabby_core.cli.options import config_option, json_option, load_config, plugins_option, set_option
from tabby_core.cli.terminal import printable, quiet_log, table
from tabby_core.models.registry.inventory import Inventory, StoredModel

_HEADINGS = ("NAME", "SIZE", "BACKEND", "FORMAT", "CONTEXT", "SOURCE")


@click.command("list")
@json_option
@config_option
@set_option
@plugins_option
def command(as_json: bool, **options: Any) -> None:
    """List the models in model_dir, in the Hugging Face cache, and those of Ollama and LM Studio.

    It needs no network, and loads no weights.
    """
    config = load_config(**options)
    with quiet_log(logging.INFO):
        models = list(Inventory(config))
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(models)))
    elif models:
        usable = [_cells(model) for model in models if not model.error]
        paragraphs = [table([_HEADINGS, *usable])] if usable else []
        for error in dict.fromkeys(model.error for model in models if model.error):  # many may lack the same backend
            names = ", ".join(model.name for model in models if model.error == error)
            paragraphs.append(printable(f"Cannot serve {names}: {error}"))
        click.echo("\n\n".join(paragraphs))
    else:
        click.echo("There is no model on this machine. To get one: tabby-core pull MODEL")


def _cells(model: StoredModel) -> tuple[object, ...]:
    format_ = model.tool_format if model.task in (None, "generate") else f"({model.task})"
    return model.name, decimal(model.size), model.backend, format_, model.context_length, model.source

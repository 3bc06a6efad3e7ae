"""`tabby-core list`, which shows the models that are on this machine."""

import logging
from pathlib import Path

import click
import msgspec
from rich.filesize import decimal

from tabby_core.cli.options import config_option, json_option, load_plugins, plugins_option, read_config, set_option
from tabby_core.cli.terminal import printable, quiet_log
from tabby_core.models.registry.inventory import Inventory, StoredModel

_HEADINGS = ("NAME", "SIZE", "BACKEND", "FORMAT", "CONTEXT")


@click.command("list")
@json_option
@config_option
@set_option
@plugins_option
def command(as_json: bool, config_file: Path | None, assignments: tuple[str, ...], only: list[str] | None) -> None:
    """List the models in model_dir and in the Hugging Face cache.

    It needs no network, and loads no weights.
    """
    plugins = load_plugins(only, config_file, assignments)
    config = read_config(plugins, config_file, assignments)
    with quiet_log(logging.INFO):
        models = list(Inventory(config, plugins))
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(models)))
    elif models:
        click.echo(printable(_table(models)))
    else:
        click.echo(f"There is no model in {config.model_dir} or the hub's cache. To get one: tabby-core pull MODEL")


def _table(models: list[StoredModel]) -> str:
    rows = [_HEADINGS, *map(_cells, models)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = [f"{model.name}: {model.error}" for model in models if model.error]
    return "\n".join([*lines, "", *notes] if notes else lines)


def _cells(model: StoredModel) -> tuple[str, ...]:
    format_ = model.tool_format if model.task in (None, "generate") else f"({model.task})"
    cells = (model.name, model.size and decimal(model.size), model.backend, format_, model.context_length)
    return tuple(str(cell or "-") for cell in cells)

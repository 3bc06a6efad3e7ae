"""The command-line options that several commands share, and their translation to config entries."""

from collections.abc import Mapping
from pathlib import Path

import click

from tabby_core.config.entries import Entries, Entry


def flag_entries(flags: Mapping[str, str | bool | None]) -> Entries:
    """Return the flags that were given as config entries. Each records its flag, so that errors can name it."""
    return {key: Entry(value, "--" + key.replace("_", "-")) for key, value in flags.items() if value}


def model_flags(model: str | None, keys: Mapping[str, str | None], *, origin: str = "--model") -> Entries:
    """Return the config entries for a model that was named on the command line.

    A path that exists relative to the current folder wins over a model of the same name in `model_dir`.
    """
    if not model:
        return flag_entries(keys)
    return flag_entries(keys) | {
        "model_name": Entry(str(Path(model).absolute()) if Path(model).exists() else model, origin)
    }


def _names(_context: click.Context, _option: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else [name.strip() for name in value.split(",") if name.strip()]


config_option = click.option(
    "--config",
    "config_file",
    type=click.Path(path_type=Path),
    help="Read this config file. Default: ./config.yml, if there is one.",
)
plugins_option = click.option(
    "--plugins",
    "only",
    metavar="A,B,C",
    callback=_names,
    help="Load only these plugins. Give each as NAME, or as DISTRIBUTION:NAME if two packages use that name.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

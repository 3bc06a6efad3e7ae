"""The command-line options that several commands share, and the config that they give."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from tabby_core.api import SetupError
from tabby_core.config.assignments import read_assignments
from tabby_core.config.entries import Entries, Entry
from tabby_core.config.layers import Configuration
from tabby_core.config.plugin_section import with_configured_plugins
from tabby_core.detection.format_choice import AUTO
from tabby_core.models.presets import preset_of
from tabby_core.plugins.loading import Plugins

CommandT = TypeVar("CommandT", bound=Callable[..., Any])

_KEYS_OF_FLAGS = {"context_length": "max_seq_len"}  # any other flag has the name of its key


def load_config(
    model: str | None = None,
    *,
    config_file: Path | None,
    set_options: Sequence[str],
    plugin_choice: Sequence[str] | None = None,
    sections: Mapping[str, Entries] | None = None,
    **load_flags: str | None,
) -> Configuration:
    """Load the plugins, and return the config that the shared options give. `sections` adds a command's own flags."""
    plugins = load_plugins(plugin_choice, config_file, set_options)
    return read_config(plugins, config_file, set_options, model=model_flags(model, load_flags), **(sections or {}))


def needs_own_load(
    plugins: Plugins, set_options: Sequence[str], plugin_choice: Sequence[str] | None, **load_flags: str | None
) -> bool:
    """Return whether the options choose plugins or say how to load a model, which a running server could not follow."""
    if plugin_choice is not None or any(load_flags.values()):
        return True
    return bool(read_assignments(set_options, plugins).get("model"))


def flag_entries(flags: Mapping[str, str | bool | None]) -> Entries:
    """Return the flags that were given as config entries. Each records its flag, so that errors can name it."""
    return {
        _KEYS_OF_FLAGS.get(name, name): Entry(value, "--" + name.replace("_", "-"))
        for name, value in flags.items()
        if value
    }


def model_flags(model: str | None, load_flags: Mapping[str, str | None]) -> Entries:
    entries = flag_entries(load_flags)
    if model:
        entries["model_name"] = name_entry(model, origin="MODEL")
    return entries


def name_entry(model: str, origin: str) -> Entry:
    """Return a `model_name`. A path that exists here wins over a model of the same name in `model_dir`."""
    return Entry(str(Path(model).absolute()) if Path(model).exists() else model, origin)


def load_plugins(
    plugin_choice: Sequence[str] | None,
    file: Path | None,
    set_options: Sequence[str] = (),
    *,
    allow_clashes: bool = False,
) -> Plugins:
    return Plugins(with_configured_plugins(plugin_choice, file, set_options), allow_clashes=allow_clashes)


def read_config(plugins: Plugins, file: Path | None, set_options: Sequence[str], **flags: Entries) -> Configuration:
    """Read the config. `flags` are the flags other than `--set`, by section, and they win."""
    given = read_assignments(set_options, plugins)
    for section, entries in flags.items():
        given[section] = given.get(section, {}) | entries
    model = given.get("model", {})
    if url := model.get("remote_url"):
        # The URL then decides the backend, even if the config file names another for its own model.
        model.setdefault("backend", Entry(AUTO, url.origin))
    if (overrides := model.get("sampler_overrides")) and isinstance(overrides.value, dict):
        try:  # a config file would only get a warning of an unknown sampler
            preset_of(overrides.value)
        except SetupError as error:
            raise SetupError(f"--set sampler_overrides: {str(error).removeprefix('overrides: ')}") from None
    return Configuration(plugins, file, given)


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
    "plugin_choice",
    metavar="A,+B,-C",
    callback=_names,
    help="Load only plugin A. Or load all, but require B and leave out C. A package's or a format's name works too.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
set_option = click.option(
    "--set",
    "set_options",
    metavar="KEY=VALUE",
    multiple=True,
    help="Set any config key; repeat it for more. A key with no section is a model's, and dots go deeper.",
)
backend_option = click.option(
    "--backend", metavar="NAME", help="Load the model with this backend. Default: the one that suits it best."
)
_MODEL_OPTIONS = (
    backend_option,
    click.option("--tool-format", metavar="NAME", help="Parse calls in this format. Default: the detected one."),
    click.option(
        "--context-length",
        "--max-seq-len",
        metavar="TOKENS",
        help="The most tokens of a prompt and its reply. Default: chosen by the backend.",
    ),
    click.option("--gpu-layers", metavar="N", help="Put N layers of a GGUF model on the GPU. Default: all that fit."),
    click.option(
        "--remote-url", metavar="URL", help="Generate on the engine at this URL. MODEL then needs no weights."
    ),
    set_option,
)


def model_options(command: CommandT) -> CommandT:
    """Add the options of a command that loads a model."""
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command

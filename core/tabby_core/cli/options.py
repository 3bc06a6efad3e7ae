"""The command-line options that several commands share, and their translation to config entries.

An entry is a key's value with its origin, which an error names. A command gets `--plugins` as `plugin_choice`, each
`--set KEY=VALUE` in `set_options`, and the flags that say how to load a model as `load_flags`.
"""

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


def flag_entries(flags: Mapping[str, str | bool | None]) -> Entries:
    """Return the flags that were given as config entries. Each records its flag, so that errors can name it."""
    return {
        _KEYS_OF_FLAGS.get(name, name): Entry(value, "--" + name.replace("_", "-"))
        for name, value in flags.items()
        if value
    }


def model_flags(model: str | None, load_flags: Mapping[str, str | None]) -> Entries:
    """Return the config entries for a command's MODEL argument, and for the flags that say how to load it."""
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
    """Load the plugins that `--plugins` and the config choose."""
    return Plugins(with_configured_plugins(plugin_choice, file, set_options), allow_clashes=allow_clashes)


def read_config(plugins: Plugins, file: Path | None, set_options: Sequence[str], **flags: Entries) -> Configuration:
    """Return a command's config. `flags` are the flags other than `--set`, by section, and they win."""
    given = read_assignments(set_options, plugins)
    for section, entries in flags.items():
        given[section] = given.get(section, {}) | entries
    model = given.get("model", {})
    if url := model.get("remote_url"):
        # The URL then decides the backend, even if the config file names another for its own model.
        model.setdefault("backend", Entry(AUTO, url.origin))
    if (overrides := model.get("sampler_overrides")) and isinstance(overrides.value, dict):
        _check_samplers(overrides)
    return Configuration(plugins, file, given)


def _check_samplers(overrides: Entry) -> None:
    """Refuse a sampler that is unknown, of which a config file would only get a warning."""
    try:
        preset_of(overrides.value)
    except SetupError as error:
        raise SetupError(f"--set sampler_overrides: {str(error).removeprefix('overrides: ')}") from None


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


def changes_the_model(load_flags: Mapping[str, str | None], set_options: Sequence[str], plugins: Plugins) -> bool:
    """Return whether the flags say how to load a model, which a server that is already running could not follow."""
    return bool(flag_entries(load_flags) or read_assignments(set_options, plugins).get("model"))


def model_options(command: CommandT) -> CommandT:
    """Add the options of a command that loads a model. It gets `set_options` and `**load_flags`."""
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command

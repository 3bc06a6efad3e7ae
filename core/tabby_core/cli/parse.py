"""`tabby-core parse`, which runs the parser on saved model output, without a model or a server."""

import json
from pathlib import Path

import click
import msgspec

from tabby_core.api import JsonObject, Reply, SetupError, Tool
from tabby_core.cli.options import config_option, load_plugins
from tabby_core.config.layers import Configuration
from tabby_core.generation.log.files import FOLDER, find_entries
from tabby_core.generation.log.replay import replay
from tabby_core.models.files.folder import read_text
from tabby_core.parsing import parse


class _Function(msgspec.Struct):
    """Only what the parser needs, since clients may send the other fields as null."""

    name: str
    parameters: JsonObject | None = None


class _Declaration(msgspec.Struct):
    function: _Function


class _Request(msgspec.Struct):
    tools: list[_Declaration]


@click.command("parse")
@click.option("--format", "format_name", metavar="NAME", help="The tool format of the output, such as hermes.")
@click.option(
    "--tools",
    type=click.Path(path_type=Path),
    help="A JSON file with a list of OpenAI tools, or a chat request. The schemas give arguments their types.",
)
@click.option("--request", "request_id", metavar="ID", help="Replay this request from the server's generation log.")
@config_option
@click.argument("file", type=click.Path(path_type=Path, allow_dash=True), required=False)
def command(
    format_name: str | None, tools: Path | None, request_id: str | None, config_file: Path | None, file: Path | None
) -> None:
    """Parse a model's raw output, and print it as an OpenAI assistant message.

    The output is read from FILE, or from standard input if no FILE is given.

    With --request, the output, the format and the tools come from the generation log under the config's data_dir, or
    from a copy of that log in FILE. --format and --tools then replace the logged ones.
    """
    declared = _read_tools(tools) if tools else None
    if request_id is not None:
        _replay(request_id.strip(), file, config_file, format_name, declared)
    elif format_name:
        _show(parse(_read_output(file or Path("-")), format_name, declared))
    else:
        raise click.UsageError("Missing option '--format', or '--request' to replay a logged request.")


def _replay(
    request_id: str, file: Path | None, config_file: Path | None, format_name: str | None, tools: list[Tool] | None
) -> None:
    """Parse each logged output of a request again. It has one for each choice, and more if a call was tried again."""
    plugins = load_plugins(plugin_choice=None, file=config_file)
    entries = find_entries(file or Configuration(plugins, config_file).data_dir / FOLDER, request_id)
    format_ = plugins.format(format_name) if format_name else None
    for entry in entries:
        if len(entries) > 1 or entry.outcome in ("error", "cancelled"):  # one output that ended well needs no heading
            reason = f": {entry.error!r}" if entry.error else ""
            try_ = f", try {entry.attempt}," if entry.attempt > 1 or entry.outcome == "rejected" else ""
            click.echo(f"Choice {entry.index}{try_} ended at {entry.time} with {entry.outcome}{reason}", err=True)
        _show(replay(entry, plugins, format_, tools))


def _show(reply: Reply) -> None:
    click.echo(json.dumps(reply.message(), indent=2, ensure_ascii=False).encode())


def _read_output(file: Path) -> str:
    try:
        with click.open_file(file, "rb") as stream:  # as bytes, so that its line endings stay unchanged
            return str(stream.read(), "utf-8-sig")
    except OSError as error:
        raise click.BadParameter(f"'{file}': {error.strerror}", param_hint="FILE") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{'<stdin>' if file.name == '-' else file} is not UTF-8: {error}") from None


def _read_tools(file: Path) -> list[Tool]:
    try:
        given = msgspec.json.decode(read_text(file), type=list[_Declaration] | _Request)
    except msgspec.DecodeError as error:
        raise SetupError(
            f"{file} holds no list of tools: {error}; give OpenAI's `tools` array or a whole chat request"
        ) from None
    declarations = given.tools if isinstance(given, _Request) else given
    return [Tool(tool.function.name, parameters=tool.function.parameters) for tool in declarations]

"""`tabby-core parse`, which runs the parser on saved model output, without a model or a server."""

import json
from pathlib import Path
from typing import BinaryIO

import click
import msgspec

from tabby_core.api import SetupError, Tool
from tabby_core.models.files import read_text
from tabby_core.parsing import parse


class _Declaration(msgspec.Struct):
    function: Tool


class _Request(msgspec.Struct):
    tools: list[_Declaration]


@click.command("parse")
@click.option(
    "--format", "format_name", required=True, metavar="NAME", help="The tool format of the output, such as hermes."
)
@click.option(
    "--tools",
    type=click.Path(path_type=Path),
    help="A JSON file with a list of OpenAI tools, or a chat request. The schemas give arguments their types.",
)
@click.argument("file", type=click.File("rb"), default="-")
def command(format_name: str, tools: Path | None, file: BinaryIO) -> None:
    """Parse a model's raw output, and print it as an OpenAI assistant message.

    The output is read from FILE, or from standard input if no FILE is given.
    """
    declared = _read_tools(tools) if tools else None
    try:
        text = file.read().decode("utf-8-sig")  # the file is read as bytes, so that its line endings stay unchanged
    except UnicodeDecodeError as error:
        raise SetupError(f"{file.name} is not UTF-8: {error}") from None
    click.echo(json.dumps(parse(text, format_name, declared).message(), indent=2, ensure_ascii=False).encode())


def _read_tools(file: Path) -> list[Tool]:
    try:
        given = msgspec.json.decode(read_text(file), type=list[_Declaration] | _Request)
    except msgspec.DecodeError as error:
        raise SetupError(
            f"{file} holds no list of tools: {error}; give OpenAI's `tools` array or a whole chat request"
        ) from None
    return [declaration.function for declaration in (given.tools if isinstance(given, _Request) else given)]

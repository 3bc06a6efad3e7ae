"""Finds the mistakes in a list of tools, each with the path of the value that has it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tabby_core.api import Fault, JsonObject, Tool
from tabby_core.syntax.grammar.branches import Flattener
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.literals import name_faults
from tabby_core.syntax.schema.types import Path, resolve, subschemas

_DECLARE_ARGUMENTS = {"properties", "patternProperties", "$ref", "anyOf", "oneOf", "allOf"}
_NOTES = ("type", "title", "description", "$schema", "$id", "$comment")  # a tool without arguments may have these


def check_tools(tools: Sequence[Tool]) -> list[Fault]:
    """Return the faults for which a request would be refused, and the mistakes that the grammar would pass over."""
    faults = list(name_faults(tools))
    for index, tool in enumerate(tools):
        if root := tool.parameters:
            with suppress(RecursionError):  # a schema may nest too deeply to check
                path = (index, "parameters")
                faults += list(_mistakes(root, tool, path)) or _misplaced_arguments(root, path)
    return faults


def _misplaced_arguments(root: JsonObject, path: Path) -> list[Fault]:
    """Return a fault if the schema seems to be meant to have arguments, but has nothing that could declare one."""
    if root.keys() & _DECLARE_ARGUMENTS or root.get("additionalProperties"):
        return []
    strays = [key for key, value in root.items() if value and not (key in _NOTES and isinstance(value, str))]
    if not strays:
        return []
    message = 'The schema has no "properties", so it declares no argument. Each belongs under that key.'
    return [Fault("schema", message, path=(*path, strays[0]))]


def _mistakes(schema: Any, tool: Tool, path: Path) -> Iterator[Fault]:
    """Yield the mistakes in `schema`, which lies at `path` and is a part of the tool's whole schema."""
    if not isinstance(schema, dict):
        yield from _refusal(schema, tool, path)
        return
    # Each keyword is read by itself, so that a mistake is reported once and at its own place.
    for keyword, value in schema.items():
        if parts := subschemas(keyword, value):
            for steps, part in parts:
                yield from _mistakes(part, tool, (*path, keyword, *steps))
        elif keyword == "$ref" and isinstance(value, str) and resolve(value, tool.parameters) is not None:
            continue  # its target is checked at its own place
        else:
            yield from _refusal({keyword: value}, tool, (*path, keyword))


def _refusal(schema: Any, tool: Tool, path: Path) -> Iterator[Fault]:
    """Yield a mistake such as a `$ref` to nothing, or a keyword of a strict tool that cannot be enforced."""
    try:
        Flattener(tool.parameters, tool.strict).branches(schema)
    except GrammarError as error:
        yield Fault("schema", f"{error}.", path=path)

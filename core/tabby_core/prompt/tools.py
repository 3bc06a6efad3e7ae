"""Prepares a request's tools for a chat template, or describes them as text if the template does not print tools."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tabby_core.api import JsonObject, Tool, ToolFormat
from tabby_core.prompt.escaping import ControlTokenEscaper
from tabby_core.syntax.schema.types import resolve
from tabby_core.syntax.verbatim_json import to_json
from tabby_core.syntax.writer import WrittenCall, write_calls

_EXAMPLE = WrittenCall("tool_name", {"parameter": "value"})
_DEFINITIONS = ("$defs", "definitions")
_MAX_WRITTEN_OUT = 5_000  # the most JSON values that expanding references may add to one schema
_MAX_DEPTH = 32


def declare(tools: Sequence[Tool], escaper: ControlTokenEscaper) -> list[JsonObject]:
    """Return the tools in OpenAI's shape, which templates expect, with their control tokens escaped."""
    declared: list[JsonObject] = []
    for tool in tools:
        parameters = tool.parameters or {"type": "object", "properties": {}}
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        declared.append({"type": "function", "function": function})
    return list(map(escaper.value, declared)) if escaper.suspects(msgspec.json.encode(declared).decode()) else declared


def without_type_lists(value: Any) -> Any:
    """Return a copy in which each list of types is an `anyOf`, because some templates fail on such lists."""
    if isinstance(value, list):
        return list(map(without_type_lists, value))
    if not isinstance(value, dict):
        return value
    schema = {key: without_type_lists(item) for key, item in value.items()}
    if isinstance(schema.get("type"), list) and "anyOf" not in schema:
        schema["anyOf"] = [{"type": name} for name in schema.pop("type")]
    return schema


def without_references(root: JsonObject) -> JsonObject:
    """Return the schema with each `$ref` replaced by its target, unless it is recursive or adds too much."""
    if b'"$ref"' not in msgspec.json.encode(root):
        return root
    room = _MAX_WRITTEN_OUT

    def expand(value: Any, open_references: tuple[str, ...], depth: int) -> Any:
        nonlocal room
        if open_references:  # only a value from a reference's target adds to the schema
            room -= 1
        if isinstance(value, list):
            return [expand(item, open_references, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        reference = value.get("$ref", "")
        target = resolve(reference, root)
        if isinstance(target, dict) and reference not in open_references and room > 0 and depth < _MAX_DEPTH:
            beside = {key: item for key, item in value.items() if key != "$ref"}
            return expand(target | beside, (*open_references, reference), depth + 1)
        return {
            key: item if key in _DEFINITIONS else expand(item, open_references, depth + 1)
            for key, item in value.items()
        }

    schema: JsonObject = expand(root, (), 0)
    return schema


def describe(declared: list[JsonObject], format_: ToolFormat | None) -> str:
    """Return text for the system message that lists the tools, and shows how to call one in this format."""
    listing = "\n".join(to_json(tool["function"]) for tool in declared)
    text = f"You have these tools, each with the JSON Schema of its parameters:\n{listing}"
    return f"{text}\n\nTo call a tool, write:\n{write_calls(format_, [_EXAMPLE])}" if format_ else text

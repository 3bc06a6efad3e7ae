"""Reads a request's tools, and repairs the schemas that Ollama's clients write."""

from typing import Literal

from msgspec import Struct

from tabby_core.api import JsonObject, Tool

_NULL_IS_A_VALUE = ("const", "default")


class DeclaredFunction(Struct):
    """The `function` of a tool."""

    name: str
    description: str | None = None
    parameters: JsonObject | None = None


class DeclaredTool(Struct):
    """One entry of `tools`."""

    function: DeclaredFunction
    type: Literal["function", ""] | None = None

    def translate(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description or "", function.parameters and _repaired(function.parameters))


def _repaired(schema: JsonObject) -> JsonObject:
    """Return a schema without the two habits of Ollama's clients that are not valid JSON Schema."""
    # Go programs write null or "" for a keyword that they did not set.
    repaired = {key: value for key, value in schema.items() if value is not None or key in _NULL_IS_A_VALUE}
    kind = repaired.get("type")
    if kind in ("", []):
        del repaired["type"]
    elif isinstance(kind, str) and "," in kind:  # the Python client writes `int | str` as "integer, string"
        # The client takes the names from a set, so only sorting them gives the same prompt in each of its runs.
        repaired["type"] = sorted(name.strip() for name in kind.split(","))
    if isinstance(properties := repaired.get("properties"), dict):
        repaired["properties"] = {
            name: _repaired(inner) if isinstance(inner, dict) else inner for name, inner in properties.items()
        }
    return repaired

"""Converts a request's tools to the flat list of functions that models know, and maps calls back.

A tool in a namespace becomes the function `namespace__name`. A custom tool, whose input is free text, becomes a
function with one string parameter. Hosted tools, which OpenAI's own servers run, are skipped.
"""

import time
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from tabby_core.api import ApiError, JsonObject, Tool
from tabby_plugins.responses.fields import read
from tabby_plugins.responses.lark_pattern import lark_to_pattern
from tabby_plugins.responses.lark_syntax import LarkError

INPUT_KEY = "input"  # the one parameter of a free-text tool
_DEFAULT_NAMESPACE = "functions"  # the namespace of a tool that names none
_SECONDS_FOR_GRAMMARS = 2  # for all the custom tools of a request


class ClientTool(Struct, frozen=True):
    """A tool's name, namespace and kind, as the client declared them."""

    name: str
    namespace: str | None = None
    free_text: bool = False


class _Format(Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(Struct):
    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: _Format | None = None


class _Namespace(Struct):
    name: str
    tools: list[_Tool]
    description: str | None = None


class _Typed(Struct):
    type: str


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


class DeclaredTools:
    """The tools of one request. `ResponsesRequest.translate` makes it on a worker, and the event loop reads it."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + _SECONDS_FOR_GRAMMARS
        self.tools: dict[str, Tool] = {}
        self.served: list[JsonObject] = []  # the declarations that were not skipped, which the response repeats
        self._client_tools: dict[str, ClientTool] = {}

    def declare(self, declarations: Iterable[JsonObject], field: str) -> None:
        """Add a list of tools. A tool replaces one of the same name from an earlier list."""
        names = set()
        for index, declaration in enumerate(declarations):
            for tool in self._functions(declaration, f"{field}[{index}]"):
                if tool.name in names:
                    raise ApiError(
                        f"{field}: two are named {tool.name!r:.80}; give each tool its own name", param=field
                    )
                names.add(tool.name)
                self.tools[tool.name] = tool

    def client_tool(self, called: str) -> ClientTool:
        """Return the client's tool for a function that the model called. An undeclared name is returned unchanged."""
        return self._client_tools.get(called) or ClientTool(called)

    def chosen(self, references: Iterable[ClientTool], namespaces: Collection[str]) -> tuple[str, ...]:
        """Return the names of the functions that a `tool_choice` selects. A reference may omit its namespace."""
        names = dict.fromkeys(flat_name(reference.name, reference.namespace) for reference in references)
        unplaced = names.keys() - self._client_tools.keys()
        for flat, client_tool in self._client_tools.items():
            if client_tool.name in unplaced:
                names.pop(client_tool.name, None)
            if client_tool.name in unplaced or client_tool.namespace in namespaces:
                names[flat] = None
        return tuple(names)

    def _functions(self, declaration: JsonObject, field: str) -> Iterator[Tool]:
        """Yield the functions for one declaration. A hosted tool has none."""
        match read(declaration, _Typed, field).type:
            case "function" | "custom":
                self.served.append(declaration)
                yield self._function(read(declaration, _Tool, field))
            case "namespace":
                group = read(declaration, _Namespace, field)
                self.served.append(declaration | {"description": group.description or ""})
                # The namespace's description is shown only once, before that of its first tool.
                for index, tool in enumerate(group.tools):
                    yield self._function(tool, group.name, None if index else group.description)

    def _function(self, tool: _Tool, namespace: str | None = None, preface: str | None = None) -> Tool:
        name = flat_name(tool.name, namespace)
        self._client_tools[name] = ClientTool(tool.name, namespace, tool.type == "custom")
        description = "\n\n".join(filter(None, (preface, tool.description)))
        if tool.type == "custom":
            return _free_text_tool(name, description, tool.format or _Format(), self._deadline)
        return Tool(name, description, tool.parameters, bool(tool.strict))


def _free_text_tool(name: str, description: str, format_: _Format, deadline: float) -> Tool:
    """Return the function for a custom tool. One with a grammar is strict, so the grammar is enforced or refused."""
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if format_.type == "text":
        return Tool(name, description, _with_input(text))
    if format_.syntax == "regex":
        pattern = format_.definition.removeprefix("^")
        pattern = pattern if pattern.endswith("\\$") else pattern.removesuffix("$")
        return Tool(name, description, _with_input(text | {"pattern": f"^(?:{pattern})$"}), strict=True)
    try:
        enforced = _with_input({"type": "string", "pattern": lark_to_pattern(format_.definition, deadline)})
    except LarkError as error:
        message = f"tools: the Lark grammar of {name!r:.80} cannot be enforced: {error}"
        raise ApiError(message, param="tools", code="invalid_schema") from None
    text["description"] += f" It must follow this Lark grammar:\n{format_.definition}"
    return Tool(name, description, _with_input(text), strict=True, enforced_parameters=enforced)


def _with_input(text: JsonObject) -> JsonObject:
    return {"type": "object", "properties": {INPUT_KEY: text}, "required": [INPUT_KEY], "additionalProperties": False}

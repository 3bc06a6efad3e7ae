"""Converts a request's tools to the flat list of functions that models know, and maps calls back.

A tool in a namespace becomes the function `namespace__name`. Hosted tools, which OpenAI itself runs, are skipped.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from tabby_core.api import ApiError, JsonObject, Tool, read_field
from tabby_plugins.common.custom_tools.declaration import CustomTools, InputGrammar
from tabby_plugins.common.fields import paragraphs, with_fields

_DEFAULT_NAMESPACE = "functions"  # the namespace of a tool that names none
_CLIENT_TYPES = ("function", "custom", "namespace")  # a tool of any other type is hosted


class ClientTool(Struct, frozen=True):
    """A tool's name, namespace and kind, as the client declared them."""

    name: str
    namespace: str | None = None
    free_text: bool = False


class ToolReference(Struct, omit_defaults=True):
    """A tool or a namespace, as a `tool_choice` or a `configuration_update` names it."""

    type: str
    name: str | None = None
    namespace: str | None = None


class _Format(InputGrammar):
    type: Literal["text", "grammar"] = "text"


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
        self._custom_tools = CustomTools()
        self._tools: dict[str, Tool] = {}  # by flat name
        self._withdrawn: set[str] = set()  # those that the history has taken off the offer
        self._declarations: list[tuple[JsonObject, set[str]]] = []  # each with the names of its functions
        self._client_tools: dict[str, ClientTool] = {}
        self._by_namespace: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def offered(self) -> tuple[Tool, ...]:
        return tuple(tool for name, tool in self._tools.items() if name not in self._withdrawn)

    @property
    def served(self) -> list[JsonObject]:
        """The declarations that were neither skipped nor withdrawn, which the response repeats."""
        return [declaration for declaration, names in self._declarations if not (names and names <= self._withdrawn)]

    def declare(self, declarations: Iterable[JsonObject], field: str) -> None:
        """Add a list of tools. A tool replaces one of the same name from an earlier list."""
        names: set[str] = set()
        for declaration, path in with_fields(declarations, field):
            for name in self.declare_one(declaration, path):
                if name in names:
                    raise ApiError(f"{field}: two are named {name!r:.80}; give each tool its own name", param=field)
                names.add(name)

    def declare_one(self, declaration: JsonObject, field: str) -> list[str]:
        """Add a tool or a namespace, and return the names of its functions. A hosted tool has none."""
        match read_field(declaration, _Typed, field).type:
            case "function" | "custom":
                tools = [self._function(read_field(declaration, _Tool, field))]
            case "namespace":
                group = read_field(declaration, _Namespace, field)
                # The response repeats the declaration, and there the description is always a string.
                declaration = declaration | {"description": group.description or ""}
                prefaces = iter([group.description])  # only the first function shows the namespace's description
                tools = [self._function(member, group.name, next(prefaces, None)) for member in group.tools]
            case _:
                return []
        names = [tool.name for tool in tools]
        self._tools |= zip(names, tools, strict=True)
        self._withdrawn.difference_update(names)
        self._declarations.append((declaration, set(names)))
        return names

    def withdraw(self, reference: ToolReference) -> None:
        self._withdrawn |= self._named_by(reference)

    def withdraw_all(self) -> None:
        self._withdrawn = set(self._tools)

    def restore(self, reference: ToolReference, field: str) -> None:
        """Offer a tool or a namespace again. A hosted tool is skipped, as it is in `tools`."""
        names = self._named_by(reference)
        if not names and reference.type in _CLIENT_TYPES:
            raise ApiError(f"{field}: no {reference.type} {reference.name!r:.80} is declared", param=field)
        self._withdrawn -= names

    def client_tool(self, called: str) -> ClientTool:
        return self._client_tools.get(called) or ClientTool(called)

    def chosen(self, references: Iterable[ToolReference]) -> tuple[str, ...]:
        """Return the flat names of the functions that a `tool_choice` selects. Hosted tools are skipped.

        A reference may omit its namespace. If no function has its name, it selects the tools of that name in all
        namespaces. One that matches nothing is returned as it is, for the core to refuse.
        """
        selected: dict[str, None] = {}  # a set that keeps its order
        namespaces = set()
        for reference in references:
            if reference.type not in _CLIENT_TYPES:
                continue
            if not reference.name:
                raise ApiError(f"tool_choice: a {reference.type} needs a name", param="tool_choice")
            if reference.type == "namespace":
                namespaces.add(reference.name)
            else:
                selected[flat_name(reference.name, reference.namespace)] = None

        bare_names = selected.keys() - self._client_tools.keys()  # no function has these names
        for flat, client_tool in self._client_tools.items():
            if flat in self._withdrawn:
                continue
            if client_tool.name in bare_names:
                selected.pop(client_tool.name, None)  # the flat name takes its place
                selected[flat] = None
            elif client_tool.namespace in namespaces:
                selected[flat] = None
        return tuple(selected)

    def _named_by(self, reference: ToolReference) -> set[str]:
        if reference.type == "namespace":
            return self._by_namespace.get(reference.name or "", set())
        name = flat_name(reference.name or "", reference.namespace)
        return {name} if reference.type in ("function", "custom") and name in self._tools else set()

    def _function(self, tool: _Tool, namespace: str | None = None, preface: str | None = None) -> Tool:
        """Return the function that the model sees, and note how to map it back. `preface` starts its description."""
        name = flat_name(tool.name, namespace)
        self._client_tools[name] = ClientTool(tool.name, namespace, tool.type == "custom")
        self._by_namespace[namespace or _DEFAULT_NAMESPACE].add(name)
        description = paragraphs((preface, tool.description))
        if tool.type == "custom":
            grammar = tool.format if tool.format and tool.format.type == "grammar" else None
            return self._custom_tools.function(name, description, grammar)
        return Tool(name, description, tool.parameters, bool(tool.strict))

"""Reads a request's tools, and applies the blocks with which its messages add and remove tools."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from tabby_core.api import ApiError, JsonObject, Tool, read_field, unsupported_field
from tabby_plugins.anthropic.history import TOOL_CHANGES, InputMessage
from tabby_plugins.common.fields import required, with_fields


class DeclaredTool(Struct):
    """One entry of `tools`."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] | None = None
    strict: bool | None = None

    def translate(self, field: str) -> Tool | None:
        """Return the tool, or None if it is skipped. The type "custom" is that of any tool that the client defines."""
        kind = self.type or "custom"
        if kind.startswith("tool_search_"):
            return None  # a search tool is not needed, because the prompt already shows every tool
        if kind != "custom":
            reason = f"{kind!r:.40} is defined by Anthropic; declare a tool with a name and an input_schema"
            raise unsupported_field(field, reason)
        examples = (f"Example input: {msgspec.json.encode(given).decode()}" for given in self.input_examples or ())
        description = "\n".join(filter(None, (self.description, *examples)))
        return Tool(required(self.name, f"{field}.name"), description, self.input_schema, bool(self.strict))


class _ChangedTool(Struct):
    type: str
    name: str | None = None
    definition: DeclaredTool | None = None


class _ToolChange(Struct):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool


class _Compaction(Struct):
    tool_changes: list[JsonObject] | None = None


def read_tools(declared: list[DeclaredTool], turns: list[InputMessage]) -> tuple[Tool, ...]:
    """Return the tools that are on offer at the end of the conversation, in the order of their declaration."""
    tools = list(filter(None, (tool.translate(field) for tool, field in with_fields(declared, "tools"))))
    known_names = {tool.name for tool in declared}  # skipped tools too, since a change may name one
    redefined: dict[str, Tool] = {}  # the tools that messages define
    removed: set[str | None] = set()
    for block, block_field in _changes_in(turns):
        change = read_field(block, _ToolChange, block_field)
        field = f"{block_field}.tool"
        name = change.tool.name
        if change.type == "tool_addition" and change.tool.type == "tool_definition" and change.tool.definition:
            name = change.tool.definition.name
            known_names.add(name)
            if tool := change.tool.definition.translate(f"{field}.definition"):
                redefined[tool.name] = tool
        elif change.tool.type != "tool_reference":
            reason = "this server takes only a tool_reference or a tool_definition, and no MCP tools"
            raise unsupported_field(field, reason)
        elif name is None or name not in known_names:
            raise ApiError(f"{field}.name: no tool {name!r:.80} is declared", param=f"{field}.name")
        if change.type == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
    # A tool that a message defines again keeps its place, and a new one goes last.
    tools = [redefined.pop(tool.name, tool) for tool in tools] + list(redefined.values())
    return tuple(tool for tool in tools if tool.name not in removed)


def _changes_in(turns: list[InputMessage]) -> Iterator[tuple[JsonObject, str]]:
    for turn, turn_field in with_fields(turns, "messages"):
        if not isinstance(turn.content, list):
            continue
        for block, field in with_fields(turn.content, f"{turn_field}.content"):
            if block.get("type") in TOOL_CHANGES:
                yield block, field
            elif block.get("type") == "compaction":  # it carries the changes of the turns that it stands for
                yield from with_fields(read_field(block, _Compaction, field).tool_changes, f"{field}.tool_changes")

"""Reads the `tools` and the `tool_choice` that are in the shape of OpenAI's chat API."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tabby_core.api import Conversation, JsonObject, Tool, run_in_worker
from tabby_plugins.common.custom_tools.declaration import CustomTools, InputGrammar
from tabby_plugins.common.fields import required, with_fields
from tabby_plugins.common.translation import with_forced_call


class Function(Struct):
    """The declaration of a function. In a `tool_choice`, only its name is read."""

    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class InputFormat(Struct):
    """What a custom tool takes: any text, or text that follows a grammar."""

    type: Literal["text", "grammar"] | None = None  # without it, a grammar applies if there is one
    grammar: InputGrammar | None = None


class Custom(Struct):
    """The declaration of a tool whose input is free text."""

    name: str
    description: str | None = None
    format: InputFormat | None = None


class DeclaredTool(Struct):
    """One entry of `tools`. Its `type` names the field that has the declaration."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def declaration(self, field: str) -> Function | Custom:
        return required(self.custom if self.type == "custom" else self.function, f"{field}.{self.type}")


class AllowedTools(Struct):
    """The subset of the tools that a `tool_choice` allows, and whether the model must call one."""

    tools: list[DeclaredTool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Struct):
    """A `tool_choice` that is an object. It names one tool, or a subset of the tools."""

    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None

    def applied_to(self, conversation: Conversation) -> Conversation:
        if self.type != "allowed_tools":
            named = DeclaredTool(self.type, self.function, self.custom).declaration("tool_choice")
            return with_forced_call(conversation, named.name)
        subset = required(self.allowed_tools, "tool_choice.allowed_tools")
        tools = with_fields(subset.tools, "tool_choice.allowed_tools.tools")
        names = tuple(tool.declaration(field).name for tool, field in tools)
        return replace(conversation, tool_choice=subset.mode, allowed_tools=names)


async def read_tools(declared: list[DeclaredTool]) -> tuple[Tool, ...]:
    """Convert the declarations. With a custom tool that happens on a worker, because its grammar may take a while."""
    has_custom = any(tool.type == "custom" for tool in declared)
    return await run_in_worker(_converted, declared) if has_custom else _converted(declared)


def _converted(declared: list[DeclaredTool]) -> tuple[Tool, ...]:
    custom_tools = CustomTools()
    tools = []
    for entry, field in with_fields(declared, "tools"):
        tool = entry.declaration(field)
        if isinstance(tool, Function):
            tools.append(Tool(tool.name, tool.description or "", tool.parameters, bool(tool.strict)))
            continue
        format_ = tool.format or InputFormat()
        if format_.type == "grammar":
            required(format_.grammar, f"{field}.custom.format.grammar")
        grammar = None if format_.type == "text" else format_.grammar
        tools.append(custom_tools.function(tool.name, tool.description or "", grammar))
    return tuple(tools)

"""The body of a Messages API request, and its translation to a `GenerationRequest`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from tabby_core.api import (
    ApiError,
    Constraint,
    Conversation,
    GenerationRequest,
    JsonObject,
    SamplerFields,
    ThinkingOptions,
    unsupported_field,
)
from tabby_plugins.anthropic.errors import THREAD_UNSUPPORTED
from tabby_plugins.anthropic.history import InputMessage, effort_of_turn, read_messages
from tabby_plugins.anthropic.tools import DeclaredTool, read_tools
from tabby_plugins.common.fields import NO_COMPACTION, refuse_fields, required, with_fields
from tabby_plugins.common.translation import token_limit, with_forced_call

_REFUSED = {
    "mcp_servers": "this server runs no tools, so connect to them in the client",
    "container": "this server runs no code",
    "compaction": NO_COMPACTION,
}


class ToolChoice(Struct):
    """A request's `tool_choice`. "any" requires some call, and "tool" requires a call of the tool `name`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Struct):
    """The JSON Schema that the answer must match."""

    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(Struct):
    """A request's `output_config`: the reasoning effort and the answer's format."""

    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(Struct):
    """One entry of `context_management.edits`. Only its type is read."""

    type: str


class ContextManagement(Struct):
    """A request's `context_management`, which asks the server to shorten the history."""

    edits: list[ContextEdit] | None = None


class MessagesRequest(SamplerFields, kw_only=True):
    """The body of `POST /v1/messages` and of `POST /v1/messages/count_tokens`."""

    model: str | None = None
    messages: list[InputMessage]
    system: str | list[JsonObject] | None = None
    tools: list[DeclaredTool] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older name of output_config.format
    stream: bool | None = None

    max_tokens: Annotated[int, Meta(ge=-1)] | None = None  # 0 only fills the cache with the prompt; -1 means no limit
    stop_sequences: list[str] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None

    # The server does not support these fields. It refuses them, because ignoring them would change the answer.
    thread: Any = None
    mcp_servers: Any = None
    container: Any = None
    compaction: Any = None
    context_management: ContextManagement | None = None

    @property
    def hides_thinking(self) -> bool:
        return isinstance(self.thinking, ThinkingOptions) and self.thinking.display == "omitted"

    def translate(self) -> GenerationRequest:
        self._refuse_unsupported()
        output = self.output_config or OutputConfig()
        answer_schema = None
        if format_ := output.format or self.output_format:
            answer_schema = Constraint("json_schema", format_.schema, strict=True, field="output_config.format")
        return GenerationRequest(
            prompt=self._conversation(effort_of_turn(self.messages) or output.effort),
            model=self.model or "",
            max_tokens=token_limit(self.max_tokens),
            stop=tuple(self.stop_sequences or ()),
            sampling=self.sampler_settings(),
            constraint=self.constraint(answer_schema),  # or one from another server's field, such as `grammar`
        )

    def _refuse_unsupported(self) -> None:
        if self.thread is not None:
            reason = "this server stores no conversations, so send the whole history in messages"
            raise unsupported_field("thread", reason, THREAD_UNSUPPORTED)
        refuse_fields(self, _REFUSED)
        # Edits that clear old blocks are ignored, because they only save tokens and change nothing for the client.
        edits = self.context_management.edits if self.context_management else None
        for edit, field in with_fields(edits, "context_management.edits"):
            if not edit.type.startswith("clear_"):
                raise unsupported_field(field, NO_COMPACTION)

    def _conversation(self, effort: str | None) -> Conversation:
        messages = read_messages(self.system, self.messages)
        if not (self.messages and messages):
            raise ApiError("messages must not be empty", param="messages")
        choice = self.tool_choice or ToolChoice("auto")
        forced_tool = required(choice.name or None, "tool_choice.name") if choice.type == "tool" else None
        last = messages[-1]
        conversation = Conversation(
            messages=messages,
            tools=read_tools(self.tools or [], self.messages),
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            parallel_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=effort,
            continue_final_message=last.role == "assistant" and not last.calls,  # it is the start of the reply
        )
        if forced_tool:
            conversation = with_forced_call(conversation, forced_tool)
        conversation = self.with_thinking(conversation)
        thinking_type = self.thinking.type if isinstance(self.thinking, ThinkingOptions) else None
        if thinking_type == "between_tools" and last.role != "tool":  # the model reasons only after a tool's result
            return structs.replace(conversation, thinking=False, reasoning_budget=0)
        # Disabled reasoning is also hidden, because a model may write a few tokens of it before it can be stopped.
        return structs.replace(conversation, hide_reasoning=True) if thinking_type == "disabled" else conversation

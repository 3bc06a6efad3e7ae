"""The body of a Responses API request, and its translation to a `GenerationRequest`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, structs

from tabby_core.api import (
    ApiError,
    Constraint,
    Conversation,
    GenerationRequest,
    JsonObject,
    Message,
    SamplerFields,
    ThinkingOptions,
    read_field,
    unsupported_field,
)
from tabby_plugins.common.fields import NO_COMPACTION, refuse_fields, required
from tabby_plugins.common.translation import with_forced_call
from tabby_plugins.responses.history import read_items, whole_history
from tabby_plugins.responses.tools import DeclaredTools, ToolReference
from tabby_plugins.responses.updates import ConfigurationUpdate

_REFUSED = {
    "conversation": "this server has no conversation objects, so send previous_response_id or the whole history",
    "prompt": "this server stores no prompts, so send the text in instructions",
    "background": "this server generates only while the client is connected, so wait for the response or stream it",
    "context_management": NO_COMPACTION,
    "moderation": "this server has no moderation model",
}

Penalty = Annotated[float, Meta(ge=-2, le=2)]


class ToolChoice(ToolReference):
    """A `tool_choice` that is an object. It names one tool, or with the type "allowed_tools" a subset of them."""

    mode: Literal["auto", "required"] | None = None
    tools: list[ToolReference] | None = None


class TextFormat(Struct):
    """A request's `text.format`: plain text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    schema: JsonObject | None = None
    strict: bool | None = None
    description: str | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return Constraint("json_schema", {"type": "object"}, field="text.format")
        schema = required(self.schema, "text.format.schema")
        return Constraint("json_schema", schema, bool(self.strict), self.description or "", "text.format")


class TextOptions(Struct):
    """A request's `text` field."""

    format: TextFormat | None = None


class CacheOptions(Struct):
    """A request's `prompt_cache_options`. It is read only to refuse `prewarm`."""

    prewarm: bool | None = None


class ResponsesRequest(SamplerFields, kw_only=True):
    """The body of `POST /v1/responses` and of `POST /v1/responses/input_tokens`."""

    model: str | None = None
    input: str | list[JsonObject] | None = None
    instructions: str | None = None
    tools: list[JsonObject] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    stream: bool | None = None
    include: list[str] | None = None
    metadata: JsonObject | None = None
    store: bool | None = None  # the default is true
    previous_response_id: str | None = None

    max_output_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 means no limit
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None

    # The server does not support these fields. It refuses them, because ignoring them would change the answer.
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    context_management: Any = None
    moderation: Any = None
    prompt_cache_options: CacheOptions | None = None

    @property
    def wants_sealed_reasoning(self) -> bool:
        return "reasoning.encrypted_content" in (self.include or ())

    @property
    def wants_summary(self) -> bool:
        return (self._reasoning.summary or self._reasoning.generate_summary or "none") != "none"

    @property
    def input_items(self) -> list[JsonObject]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []

    def updated(self, earlier: Sequence[JsonObject]) -> "ResponsesRequest":
        """Return the request with the effort and the format that its history's `configuration_update` items set."""
        changes: dict[str, object] = {}
        for item, field in whole_history(self.input_items, earlier):
            if item.get("type") != "configuration_update":
                continue
            update = ConfigurationUpdate.of(item, field)
            if update.reasoning and update.reasoning.effort is not UNSET:
                changes["reasoning"] = structs.replace(self._reasoning, effort=update.reasoning.effort)
                changes["reasoning_effort"] = None  # this other field for the effort would outrank it
            text = read_field(update.text or {}, TextOptions, f"{field}.text")
            if text.format:
                changes["text"] = text
        return structs.replace(self, **changes)

    def translate(self, earlier: Sequence[JsonObject]) -> tuple[GenerationRequest, DeclaredTools]:
        """Return the request for the core, and its tools. `earlier` is the history of `previous_response_id`."""
        refuse_fields(self, _REFUSED)
        if self.prompt_cache_options and self.prompt_cache_options.prewarm:
            reason = "to fill the cache, set max_output_tokens to 1 instead"
            raise unsupported_field("prompt_cache_options.prewarm", reason)
        declared_tools = DeclaredTools()
        declared_tools.declare(self.tools or (), "tools")
        alternatives = self.top_logprobs or None
        if alternatives is None and "message.output_text.logprobs" in (self.include or ()):
            alternatives = 0  # logprobs without alternatives
        request = GenerationRequest(
            prompt=self._conversation(declared_tools, earlier),
            model=self.model or "",
            max_tokens=self._max_tokens,
            sampling=self.sampler_settings(),
            constraint=self.constraint(self._format.constraint()),
            logprobs=alternatives,
        )
        return request, declared_tools

    def echo(self, declared_tools: DeclaredTools) -> JsonObject:
        """Return the request's settings that the response object repeats."""
        choice: object = self.tool_choice or "auto"
        if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
            choice = {"type": choice.type, "mode": choice.mode or "auto", "tools": choice.tools}
        return {
            "instructions": self.instructions,
            "tools": declared_tools.served,
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self._reasoning.effort, "summary": self._reasoning.summary},
            "text": {"format": self._format if self._format.type == "json_schema" else {"type": self._format.type}},
            "max_output_tokens": self._max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "metadata": self.metadata or {},
            "previous_response_id": self.previous_response_id or None,
            "store": False,  # `Responder` replaces this, as only it knows whether the store is on
            "truncation": "disabled",
        }

    @property
    def _reasoning(self) -> ThinkingOptions:
        return self.reasoning if isinstance(self.reasoning, ThinkingOptions) else ThinkingOptions()

    @property
    def _max_tokens(self) -> int | None:
        if self.max_output_tokens == 0:
            raise ApiError("max_output_tokens must be at least 1, or -1 for no limit", param="max_output_tokens")
        return None if self.max_output_tokens == -1 else self.max_output_tokens

    @property
    def _format(self) -> TextFormat:
        return (self.text.format if self.text else None) or TextFormat("text")

    def _conversation(self, declared_tools: DeclaredTools, earlier: Sequence[JsonObject]) -> Conversation:
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += read_items(self.input_items, declared_tools, earlier)
        if not messages:
            raise ApiError("input must hold at least one message", param="input")
        parallel = self.parallel_tool_calls is not False
        conversation = Conversation(messages=messages, tools=declared_tools.offered, parallel_calls=parallel)
        return self.with_thinking(self._with_tool_choice(conversation, declared_tools))

    def _with_tool_choice(self, conversation: Conversation, declared_tools: DeclaredTools) -> Conversation:
        """Apply `tool_choice`. Refuse one that names a hosted tool, which only OpenAI can run."""
        choice = self.tool_choice
        if not isinstance(choice, ToolChoice):
            return structs.replace(conversation, tool_choice=choice or "auto")
        if choice.type in ("function", "custom"):
            return with_forced_call(conversation, *declared_tools.chosen([choice]))
        if choice.type != "allowed_tools":
            raise unsupported_field("tool_choice", f"this server has no hosted tools, such as {choice.type!r:.40}")
        names = declared_tools.chosen(required(choice.tools, "tool_choice.tools"))
        return structs.replace(conversation, tool_choice=choice.mode or "auto", allowed_tools=names)

"""What a wire protocol asks for, in terms that belong to none of them."""

from typing import Any, Literal

from msgspec import Struct

from tabby_core.api.sampling import Sampling

JsonObject = dict[str, Any]


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: JsonObject | None = None  # a JSON Schema
    strict: bool = False  # refuse a schema that cannot be enforced in full
    enforced_parameters: JsonObject | None = None  # a stricter schema that calls are held to, and the prompt omits


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON text; that of a call which broke off is left unclosed


class Message(Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # the call that a tool message answers


class Conversation(Struct, frozen=True, kw_only=True):
    """A chat, which the model's template turns into a prompt. Its output is parsed."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    # A named function is "required", one allowed tool, and no parallel calls.
    allowed_tools: tuple[str, ...] | None = None
    parallel_calls: bool = True

    thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    reasoning_budget_message: str | None = None

    template: str | None = None  # the name of a known template
    template_vars: JsonObject = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    response_prefix: str = ""
    hide_reasoning: bool = False  # the model may reason, but no `Reasoning` event comes out


class Span(Struct, frozen=True):
    """A part of a raw prompt. Only in a trusted one does a marker become its token."""

    text: str
    trusted: bool = False


class RawPrompt(Struct, frozen=True):
    """A prompt that meets no template. Its output is all `Content`."""

    spans: tuple[Span, ...] = ()
    token_ids: tuple[int, ...] | None = None  # in place of spans
    add_bos: bool | None = None  # None: as the tokenizer does by itself
    show_special_tokens: bool = False
    suffix: str = ""  # the text after the place to fill in; a request filter must lay it out for the model


class Constraint(Struct, frozen=True):
    """The shape of the answer. It binds neither reasoning nor calls."""

    kind: Literal["json_schema", "regex", "grammar"]
    value: JsonObject | str  # a schema, a pattern, or a grammar in Lark or GBNF
    strict: bool = False
    description: str = ""  # what the answer is for, which the prompt shows beside a schema
    field: str = ""  # the request's field that held it, which an error names


class GenerationRequest(Struct, frozen=True, kw_only=True):
    prompt: Conversation | RawPrompt
    model: str = ""
    max_tokens: int | None = None  # None, or too many, means the rest of the context
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    sampling: Sampling = Sampling()
    constraint: Constraint | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token
    trace: bool = False  # also send `Trace` events

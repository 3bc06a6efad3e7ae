"""`GenerationRequest` and its parts. Each protocol translates its own request body into these types."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

from tabby_core.api.media import Attachment
from tabby_core.api.sampling import Sampling

JsonObject = dict[str, Any]


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: JsonObject | None = None  # the JSON Schema of the arguments
    strict: bool = False  # if true, the request is refused unless the whole schema can be enforced
    enforced_parameters: JsonObject | None = None  # a stricter schema to enforce; the prompt shows only `parameters`


class ToolCall(Struct, frozen=True):
    """One call of a tool, in a reply or in the history."""

    id: str
    name: str
    arguments: str  # JSON text; it is left unclosed if the model broke the call's syntax


class Message(Struct, frozen=True):
    """One message of a conversation. Only an assistant's message has `reasoning` and `calls`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # in a tool message, the id of the call whose result it holds
    attachments: tuple[Attachment, ...] = ()  # the images of a user message or a tool result, in order


class Conversation(Struct, frozen=True, kw_only=True):
    """A chat, which the chat template turns into a prompt. The output is parsed into reasoning, content and calls."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    # The names of the tools that may be called; None allows all. To force a call of one tool, name only that tool here,
    # set `tool_choice` to "required", and turn `parallel_calls` off.
    allowed_tools: tuple[str, ...] | None = None
    parallel_calls: bool = True  # whether a reply may hold more than one call

    thinking: bool | None = None  # turns reasoning on or off; None leaves the default
    thinks_by_default: bool = False  # makes that default on, unless the operator's `template_vars_default` decides
    reasoning_effort: str | None = None  # a level such as "low" or "high"
    reasoning_budget: int | None = None  # the most tokens of reasoning; -1 means no limit
    reasoning_budget_message: str | None = None  # added to the reasoning when the budget cuts it short

    template: str | None = None  # the name of a chat template to use in place of the model's
    template_vars: JsonObject = {}  # more variables for the chat template
    documents: tuple[JsonObject, ...] = ()  # texts to answer from; the request is refused if the template prints none
    add_generation_prompt: bool = True  # whether the prompt ends with the header of the assistant's turn
    continue_final_message: bool = False  # if true, the model continues the last message and starts no new one
    response_prefix: str = ""  # text with which the reply must start, and which the model continues
    hide_reasoning: bool = False  # if true, the model may still reason, but no `Reasoning` event is sent


class Span(Struct, frozen=True):
    """One piece of a raw prompt.

    In a trusted span, the text of a control token such as `</s>` is encoded as that token. In any other span it is
    encoded as ordinary text, so put text from users in spans that are not trusted.
    """

    text: str
    trusted: bool = False


class RawPrompt(Struct, frozen=True):
    """A prompt of text or token ids that needs no chat template. Its output is not parsed, and is all `Content`."""

    spans: tuple[Span, ...] = ()
    token_ids: tuple[int, ...] | None = None  # if set, these are used in place of `spans`
    add_bos: bool | None = None  # whether to start with the BOS token; None follows the tokenizer's own habit
    show_special_tokens: bool = False  # whether special tokens appear in the output's text
    # The text after the gap that the model should fill in. The core cannot place it: a request filter must move it into
    # `spans`, in the model's fill-in-the-middle layout.
    suffix: str = ""
    # Set this if the text may end inside a word. Its last tokens are then healed, if `ModelInfo.heals_tokens`.
    ends_at_cursor: bool = False
    # The share of its usual room that the filter for `suffix` may fill. The core lowers it after a context overflow.
    share_of_room: float = 1


class Constraint(Struct, frozen=True):
    """A rule that the answer's text must follow. It does not apply to reasoning or to tool calls."""

    kind: Literal["json_schema", "regex", "grammar"]
    value: JsonObject | str  # a JSON Schema, a regular expression, or a grammar in Lark or GBNF
    strict: bool = False  # if true, the request is refused unless the whole schema can be enforced
    description: str = ""  # what the answer is for; the prompt shows this beside a schema
    field: str = ""  # the request's field that held the constraint, for error messages


class Trimmer(Protocol):
    """Cuts one answer by a rule of its own. It gets the text that the stop strings leave, on the event loop."""

    has_ended: bool  # once this is true, the model stops, and neither method is called again

    def feed(self, text: str) -> str:
        """Take more of the answer, and return what may go out now."""

    def finish(self, *, cut_off: bool) -> str:
        """Return what was held back and may still go out. With `cut_off`, the token limit has ended the answer."""


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """Everything needed to generate one reply. A route's handler builds it and passes it to `Services.generate`."""

    prompt: Conversation | RawPrompt
    model: str = ""  # the model's name; "" means the first model
    max_tokens: int | None = None  # None, or more than fits, means all that is left of the context
    stop: tuple[str, ...] = ()  # texts that end the answer
    stop_token_ids: tuple[int, ...] = ()
    trimmer: Callable[[], Trimmer] | None = None  # makes one for each choice
    sampling: Sampling = Sampling()
    constraint: Constraint | None = None
    logprobs: int | None = None  # how many alternatives to report with each token; None reports no logprobs
    trace: bool = False  # if true, `Trace` events are sent too
    raw_output: bool = False  # if true, `RawOutput` events are sent too

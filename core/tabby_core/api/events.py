"""The events that a generation yields while the model writes, and `Reply`, which collects them.

The text of an event is never empty. A tool call is a `CallStart`, any number of `Arguments` and a `CallEnd`, with no
reasoning, content or other call between them. `Finish` comes last.
"""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, to_builtins

from tabby_core.api.requests import JsonObject, ToolCall


class Reasoning(Struct, gc=False):
    """The next piece of the model's reasoning."""

    text: str


class Content(Struct, gc=False):
    """The next piece of the answer's text."""

    text: str


class CallStart(Struct, gc=False):
    """The start of a tool call, with the call's id and the tool's whole name."""

    id: str
    name: str


class Arguments(Struct, gc=False):
    """The next piece of the current call's arguments, as JSON text."""

    text: str


class CallEnd(Struct, gc=False):
    """The end of the current call.

    The status is `broken` if the model departed from the format's syntax, and `abandoned` if the output was cut off. In
    both cases the JSON of the arguments is left unclosed, so that no client can take it for a whole call.
    """

    status: Literal["complete", "broken", "abandoned"] = "complete"


class TokenLogprob(Struct):
    """One generated token, as bytes, with its log probability. In an event, that is never below -9999."""

    token: bytes
    logprob: float
    alternatives: tuple[tuple[bytes, float], ...] = ()  # the likeliest tokens at this position

    def as_json(self) -> JsonObject:
        """Return it in the shape that OpenAI's chat API gives each token, which other protocols have adopted."""
        chosen, *alternatives = (
            {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}
            for token, logprob in ((self.token, self.logprob), *self.alternatives)
        )
        return chosen | {"top_logprobs": alternatives}


class Logprobs(Struct):
    """The log probabilities of the tokens from which the next events were parsed, including tokens of markup."""

    tokens: list[TokenLogprob]


class Trace(Struct, gc=False):
    """A piece of raw output with its kind, sent only with `GenerationRequest.trace`. Joined, they give the output."""

    kind: Literal["reasoning", "content", "call", "markup"]
    text: str


class RawOutput(Struct, gc=False):
    """A piece of a reply as it arrives, before it is parsed. It is sent only if `GenerationRequest.raw_output` is set.

    | `kind` | Who wrote it | `Trace` events cover it later |
    |---|---|---|
    | `model` | The engine | yes |
    | `unparsed` | The engine, but the parser does not get it, as with a hidden token | no |
    | `supplied` | The server or the client, in the model's place, such as the opening of a forced call | yes |
    """

    kind: Literal["model", "unparsed", "supplied"]
    text: str


class Usage(Struct, frozen=True):
    """The token counts of one generation."""

    prompt_tokens: int = 0  # includes `cached_tokens`
    completion_tokens: int = 0  # includes `reasoning_tokens`
    cached_tokens: int = 0  # prompt tokens that the engine found in its cache
    reasoning_tokens: int = 0
    drafted_tokens: int = 0  # tokens that speculative decoding guessed and the model then verified
    accepted_tokens: int = 0  # those of them that were right


class Prompt(Struct, frozen=True):
    """The exact prompt that the model receives."""

    text: str
    token_ids: list[int] | None  # None if the model has no tokenizer


class NewTry(Struct, frozen=True):
    """The start of another try, after a strict or forced call was invalid. It is sent only beside `Trace` events."""

    problems: tuple[str, ...]  # what the model is told; empty if it made no call at all
    masked: bool  # whether this try is held to the schema
    prompt: Prompt | None = None  # this try's own; the server always gives it


class RejectedCall(Struct, frozen=True):
    """A strict or forced call that was invalid, and that the client therefore does not get."""

    name: str
    arguments: str  # as in `ToolCall`
    problems: tuple[str, ...]


class MaskedValue(Struct, frozen=True):
    """A value that the schema's mask chose, after the model had got it wrong."""

    call_id: str
    argument: str  # its place, such as "items[0].state"; empty for all of the arguments
    value: Any


class Retries(Struct, frozen=True):
    """What it took to make a reply's strict or forced calls valid. Each protocol sends it as `call_retries`."""

    tries: int
    rejected: tuple[RejectedCall, ...] = ()
    masked: tuple[MaskedValue, ...] = ()


class Finish(Struct, frozen=True):
    """The last event of a generation: why it ended, and how many tokens it used."""

    reason: Literal["stop", "length", "tool_calls"]
    usage: Usage = Usage()
    stop_string: str | None = None  # the request's stop string that ended the answer, if one did
    retries: Retries | None = None  # set if a strict or forced call was invalid at first; `usage` counts every try
    is_context_full: bool = False  # the reason is "length" because the context has no more room

    def extra_fields(self) -> JsonObject:
        """Return the fields that every protocol adds to its reply. Most replies have none."""
        return {"call_retries": to_builtins(self.retries)} if self.retries else {}


Event = Reasoning | Content | CallStart | Arguments | CallEnd | Logprobs | Trace | RawOutput | NewTry | Finish


class Reply(Struct, frozen=True):
    """The whole result of a generation. `Generation.collect` and `Reply.of` build it from the events."""

    reasoning: str
    content: str
    calls: tuple[ToolCall, ...]
    finish: Finish
    logprobs: tuple[TokenLogprob, ...] = ()

    def message(self) -> JsonObject:
        """Return the reply as an assistant message of OpenAI's chat API."""
        has_only_calls = self.calls and not self.content
        message: JsonObject = {"role": "assistant", "content": None if has_only_calls else self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Reply":
        """Build a reply from events. An abandoned call is dropped; a broken call is kept, with its JSON unclosed."""
        reasoning: list[str] = []
        content: list[str] = []
        arguments: list[str] = []
        calls: list[ToolCall] = []
        logprobs: list[TokenLogprob] = []
        call_start = CallStart(id="", name="")
        finish = Finish("stop")
        for event in events:
            match event:
                case Content():
                    content.append(event.text)
                case Reasoning():
                    reasoning.append(event.text)
                case Arguments():
                    arguments.append(event.text)
                case CallStart():
                    call_start = event
                    arguments = []
                case CallEnd(status="complete" | "broken"):
                    calls.append(ToolCall(call_start.id, call_start.name, "".join(arguments)))
                case Logprobs():
                    logprobs += event.tokens
                case Finish():
                    finish = event
        return cls("".join(reasoning), "".join(content), tuple(calls), finish, tuple(logprobs))

"""Converts a generation's events to an Anthropic message, either whole or as a stream of server-sent events."""

import secrets
from collections.abc import AsyncGenerator

import msgspec

from tabby_core.api import (
    Arguments,
    CallEnd,
    CallStart,
    Content,
    Event,
    Finish,
    Generation,
    JsonObject,
    Reasoning,
    Usage,
    seal_reasoning,
    sse,
)
from tabby_plugins.anthropic.request import MessagesRequest

_DELTAS = {  # for each type of block, the type of its deltas and the key of their text
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_encode = msgspec.json.Encoder().encode


class MessageWriter:
    """Writes one reply. One pass over the events builds the stream and the whole message, so the two always agree."""

    def __init__(self, generation: Generation, request: MessagesRequest) -> None:
        self._generation = generation
        self._request = request
        self._frames: list[bytes] = []  # the encoded server-sent events that have not been sent
        self._has_broken_call = False  # whether the model left its format's syntax inside a call

        self._index = -1  # of the latest content block
        self._kind = ""  # the type of the open content block, or "" if none is open
        self._block: JsonObject = {}
        self._pieces: list[str] = []  # its text so far
        self._template = b""  # the encoded delta event of that block, with %b for the text; empty if it is hidden

        self._message: JsonObject = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": generation.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            # The prompt's length, or 0 without a tokenizer. The true counts replace this at the end.
            "usage": _usage(Usage(len(generation.prompt.token_ids or ()))),
        }

    async def collect(self) -> JsonObject:
        async for events in self._generation:
            self._write(events)
        return self._message

    async def stream(self) -> AsyncGenerator[bytes, None]:
        yield _frame("message_start", message=self._message)
        async for events in self._generation:
            if written := self._write(events):
                yield written

    def _write(self, events: list[Event]) -> bytes:
        """Add the events to the message, and return their encoded server-sent events."""
        if self._request.max_tokens == 0:  # this only fills the cache, so the one token that is generated is dropped
            events = [Finish("length", event.usage) for event in events if type(event) is Finish]
        for event in events:
            if type(event) is Content:
                if self._kind != "text":
                    self._open("text", text="")
            elif type(event) is Reasoning:
                if self._kind != "thinking":
                    self._open("thinking", thinking="", signature="")
            elif type(event) is not Arguments:
                self._write_border(event)
                continue
            self._pieces.append(event.text)  # text, reasoning or a call's arguments, for the open block
            if self._template:
                self._frames.append(self._template % _encode(event.text))
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def _write_border(self, event: Event) -> None:
        """Handle an event that opens or closes a block, or that ends the message."""
        match event:
            case CallStart():
                self._open("tool_use", id=event.id, name=event.name, input={})
            case CallEnd(status="complete"):
                self._finish_block(input=msgspec.Raw("".join(self._pieces)))
            # `input` must be an object. The text has its own key, so that no client takes it for the tool's arguments.
            case CallEnd(status="broken"):
                self._has_broken_call = True
                self._finish_block(input={"unparsed_arguments": "".join(self._pieces)})
            case CallEnd():  # the output was cut off inside the call, so the message does not get this block
                self._frames.append(_frame("content_block_stop", index=self._index, incomplete=True))
                self._kind = ""
            case Finish():
                self._close_prose()
                reason = self._stop_reason(event)
                stop = event.stop_string if reason == "stop_sequence" else None
                delta = {"stop_reason": reason, "stop_sequence": stop}
                usage = _usage(event.usage)
                extra = event.extra_fields()
                self._message.update(delta, usage=usage, **extra)
                self._frames += (_frame("message_delta", delta=delta, usage=usage, **extra), _frame("message_stop"))

    def _open(self, kind: str, **fields: object) -> None:
        self._close_prose()
        self._index += 1
        self._kind = kind
        self._block = {"type": kind, **fields}
        self._pieces = []
        self._frames.append(_frame("content_block_start", index=self._index, content_block=self._block))
        if kind == "thinking" and self._request.hides_thinking:
            self._template = b""
        else:
            delta_type, text_key = _DELTAS[kind]
            self._template = self._delta({"type": delta_type, text_key: msgspec.Raw(b"%b")})

    def _close_prose(self) -> None:
        """Finish the open block if it is text or thinking. A call's block is finished by its `CallEnd`."""
        if self._kind == "text":
            self._finish_block(text="".join(self._pieces))
        elif self._kind == "thinking":
            text = "".join(self._pieces)
            # Hidden reasoning travels in the signature, which the client sends back with its next request.
            shown, hidden = ("", text) if self._request.hides_thinking else (text, "")
            signature = seal_reasoning(hidden)
            self._frames.append(self._delta({"type": "signature_delta", "signature": signature}))
            self._finish_block(thinking=shown, signature=signature)

    def _finish_block(self, **fields: object) -> None:
        self._message["content"].append(self._block | fields)
        self._frames.append(_frame("content_block_stop", index=self._index))
        self._kind = ""

    def _delta(self, delta: JsonObject) -> bytes:
        return _frame("content_block_delta", index=self._index, delta=delta)

    def _stop_reason(self, finish: Finish) -> str:
        if finish.reason == "length":
            return "model_context_window_exceeded" if finish.is_context_full else "max_tokens"
        # The SDK completes unclosed JSON by itself, so with the reason "tool_use" a client would run half a call.
        if self._has_broken_call:
            return "schema_enforcement_failed"
        if finish.reason == "tool_calls":
            return "tool_use"
        return "end_turn" if finish.stop_string is None else "stop_sequence"


def _frame(kind: str, **fields: object) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }

"""Reads messages that are in the shape of OpenAI's chat API."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tabby_core.api import (
    ApiError,
    JsonObject,
    Message,
    ToolCall,
    missing_field,
    refuse_first_media,
    text_of_block,
    text_or_image,
    with_attachments,
)
from tabby_plugins.common.custom_tools.declaration import as_arguments
from tabby_plugins.common.fields import required, with_fields

ChatRole = Literal["system", "developer", "user", "assistant", "tool", "function"]

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class CalledFunction(Struct):
    """The name and arguments of a function call in the history."""

    name: str
    arguments: str | JsonObject | list[Any] | None = None


class CustomCall(Struct):
    """A call in the history to a custom tool, whose input is free text."""

    name: str
    input: str = ""


class PastCall(Struct):
    """One entry of an assistant message's `tool_calls`."""

    function: CalledFunction | None = None
    custom: CustomCall | None = None
    id: str | None = None


class ChatMessage(Struct):
    """One entry of `messages`."""

    role: ChatRole
    content: str | list[JsonObject] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    audio: JsonObject | None = None
    function_call: CalledFunction | None = None  # OpenAI's older field for a single call


def read_messages(given: Sequence[ChatMessage], field: str) -> list[Message]:
    """Convert the list at `field`. Media other than images become a note, or are refused in a first message."""
    messages = [with_attachments(_message(message, path)) for message, path in with_fields(given, field)]
    if messages:
        refuse_first_media(messages, _parts(given[-1], f"{field}[{len(given) - 1}]"))
    return messages


def _message(message: ChatMessage, field: str) -> Message:
    content = message.content
    reasoning = message.reasoning_content or message.reasoning or ""
    if isinstance(content, list):
        reasoning = reasoning or "\n".join(_thought(part) for part in content if part.get("type") == "thinking")
        content = "\n".join(filter(None, (_text(part, path) for part, path in _parts(message, field))))
    if message.audio and not content:
        content = text_of_block({"type": "audio"})  # a note that says that there was audio
    past_calls = message.tool_calls or ([PastCall(message.function_call)] if message.function_call else [])
    calls = tuple(_call(call, path) for call, path in with_fields(past_calls, f"{field}.tool_calls"))
    role = "tool" if message.role == "function" else message.role
    text = content or message.refusal or ""
    # Few templates print a speaker's name, so it goes into the text. The model would copy one from its own turns.
    if role not in ("assistant", "tool") and message.name and message.name != role:
        text = f"{message.name}: {text}"
    return Message(role, text, reasoning, calls if role == "assistant" else (), message.tool_call_id or "")


def _parts(message: ChatMessage, field: str) -> Iterator[tuple[JsonObject, str]]:
    return with_fields(message.content if isinstance(message.content, list) else (), f"{field}.content")


def _thought(part: JsonObject) -> str:
    """Return the text of a thinking part. Mistral's clients send it as a list of text parts."""
    thought = part.get("thinking")
    if isinstance(thought, list):
        return "".join(str(piece.get("text", "")) for piece in thought if isinstance(piece, dict))
    return thought if isinstance(thought, str) else ""


def _text(part: JsonObject, field: str) -> str:
    """Return what a content part adds to the message's text. Reasoning adds nothing, as `_thought` reads it."""
    kind = part.get("type")
    if not isinstance(kind, str):
        raise missing_field(f"{field}.type")
    if kind in ("thinking", "redacted_thinking"):
        return ""
    if kind not in _TEXT_KEYS:
        return text_or_image(part, field)
    key = _TEXT_KEYS[kind]
    text = part.get(key)
    if not isinstance(text, str):
        raise ApiError(f"{field}.{key}: this field is required, as a string", param=f"{field}.{key}")
    return text


def _call(call: PastCall, field: str) -> ToolCall:
    if call.custom:
        return ToolCall(call.id or "", call.custom.name, as_arguments(call.custom.input))
    function = required(call.function, f"{field}.function")
    arguments = function.arguments
    text = msgspec.json.encode(arguments).decode() if isinstance(arguments, dict | list) else arguments
    return ToolCall(call.id or "", function.name, text or "")

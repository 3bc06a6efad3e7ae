"""Converts Ollama's messages to the core's `Message` type, and gives ids to the tool calls that lack one."""

from collections.abc import Iterator
from typing import Final

import msgspec
from msgspec import Struct

from tabby_core.api import ApiError, Attachment, Message, ToolCall
from tabby_plugins.common.chat_messages import CalledFunction

_ROLES: Final = ("system", "developer", "user", "assistant", "tool")


class PastCall(Struct):
    """One entry of a message's `tool_calls`. Clients that also speak OpenAI's API send the arguments as text."""

    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    """One entry of `messages`. A tool's result may name its call, or its tool, or neither."""

    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[PastCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


def read_messages(given: list[ChatMessage]) -> Iterator[Message]:
    """Yield the messages, with each tool result tied to the id of its call where the tool's name shows which."""
    unanswered: dict[str, list[str]] = {}  # the ids of the latest reply's calls, by the name of their tool
    for index, message in enumerate(given):
        field = f"messages[{index}]"
        role = next((known for known in _ROLES if known == message.role.lower()), None)
        if role is None:
            reason = f"{message.role!r:.40} is not one of {', '.join(_ROLES)}"
            raise ApiError(f"{field}.role: {reason}", param=f"{field}.role", code="invalid_value")
        images = attachments(message.images, f"{field}.images")
        if role == "assistant":
            calls = [_call(call, f"call_{index}_{place}") for place, call in enumerate(message.tool_calls or ())]
            unanswered = {}
            for call in calls:
                unanswered.setdefault(call.name, []).append(call.id)
            yield Message(role, message.content or "", message.thinking or "", tuple(calls), attachments=images)
        else:
            call_id = _answered_call(message, unanswered) if role == "tool" else ""
            yield Message(role, message.content or "", call_id=call_id, attachments=images)


def attachments(images: list[str] | None, field: str) -> tuple[Attachment, ...]:
    """Return base64 images as attachments. They go before the message's text, as they do in Ollama."""
    urls = [image if image.startswith("data:") else f"data:;base64,{image}" for image in images or ()]
    return tuple(Attachment(url=url, field=f"{field}[{index}]") for index, url in enumerate(urls))


def _call(call: PastCall, spare_id: str) -> ToolCall:
    """Convert a past call. `spare_id` comes from its place in the history, so each later turn has the same prompt."""
    arguments = call.function.arguments or {}
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return ToolCall(call.id or spare_id, call.function.name, text)


def _answered_call(result: ChatMessage, unanswered: dict[str, list[str]]) -> str:
    """Return the id of the call that a result answers. The core pairs a result of no known id by its position."""
    waiting = unanswered.get(result.tool_name or "")
    if not waiting:
        return result.tool_call_id or ""
    if result.tool_call_id in waiting:
        return waiting.pop(waiting.index(result.tool_call_id))
    return waiting.pop(0)

"""Converts a request's `input` items to messages. The reasoning, text and calls of one reply become one message."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Literal

import msgspec
from msgspec import Struct

from tabby_core.api import (
    ApiError,
    JsonObject,
    Message,
    ToolCall,
    read_field,
    refuse_first_media,
    text_of_block,
    text_or_image,
    unseal_reasoning,
    unsupported_field,
    with_attachments,
)
from tabby_plugins.common.custom_tools.declaration import as_arguments
from tabby_plugins.common.fields import NO_COMPACTION, with_fields
from tabby_plugins.common.translation import joined_reply
from tabby_plugins.responses.tools import DeclaredTools, flat_name
from tabby_plugins.responses.updates import ConfigurationUpdate

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[JsonObject] | None


class _Reasoning(Struct):
    content: list[JsonObject] | None = None
    encrypted_content: str | None = None
    summary: list[JsonObject] | None = None


class _Call(Struct, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None

    def message(self, arguments: str) -> Message:
        return Message("assistant", calls=(ToolCall(self.call_id, flat_name(self.name, self.namespace), arguments),))


class _FunctionCall(_Call):
    arguments: str


class _CustomCall(_Call):
    input: str


class _Output(Struct):
    output: str | list[JsonObject] | JsonObject | None
    call_id: str | None = None


class _MoreTools(Struct):
    tools: list[JsonObject]


def kind_of(item: JsonObject) -> object:
    """Return an item's `type`, which a client may leave out of a message and of a reference."""
    return item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")


def whole_history(items: list[JsonObject], earlier: Sequence[JsonObject]) -> Iterator[tuple[JsonObject, str]]:
    """Yield the earlier items and then the request's own, each with the name that an error gives it."""
    return chain(with_fields(earlier, "previous_response_id.items"), with_fields(items, "input"))


def read_items(items: list[JsonObject], declared_tools: DeclaredTools, earlier: Sequence[JsonObject]) -> list[Message]:
    """Return the messages for the whole history. Items that declare or withdraw tools change `declared_tools`."""
    pieces = filter(None, (_read_item(item, field, declared_tools) for item, field in whole_history(items, earlier)))
    messages: list[Message] = []
    for role, run in groupby(pieces, lambda piece: piece.role):
        neighbours = list(run)
        messages += joined_reply(neighbours) if role == "assistant" else neighbours
    messages = list(map(with_attachments, messages))
    parts = items[-1].get("content") if items else None
    if isinstance(parts, list):
        placed = with_fields(parts, f"input[{len(items) - 1}].content")
        refuse_first_media(messages, ((part, field) for part, field in placed if isinstance(part, dict)))
    return messages


def _read_item(item: JsonObject, field: str, declared_tools: DeclaredTools) -> Message | None:
    """Return an item's message, or its part of a reply. Return None if it only changes settings or is ignored."""
    match kind := kind_of(item):
        case "message":
            message = read_field(item, _Message, field)
            return Message(message.role, _text(message.content, f"{field}.content", may_hold_images=True))
        case "reasoning":
            thought = read_field(item, _Reasoning, field)
            # The full text is best. This server's `encrypted_content` holds it too, and a summary is the last resort.
            text = _text(thought.content, f"{field}.content") or unseal_reasoning(thought.encrypted_content or "")
            return Message("assistant", reasoning=text or _text(thought.summary, f"{field}.summary"))
        case "function_call":
            call = read_field(item, _FunctionCall, field)
            return call.message(call.arguments)
        case "custom_tool_call":
            custom = read_field(item, _CustomCall, field)
            return custom.message(as_arguments(custom.input))
        case "function_call_output" | "custom_tool_call_output":
            result = read_field(item, _Output, field)
            output = _text(result.output, f"{field}.output", may_hold_images=True)
            return Message("tool", output, call_id=result.call_id or "")
        case "additional_tools" | "tool_search_output":
            declared_tools.declare(read_field(item, _MoreTools, field).tools, f"{field}.tools")
        case "configuration_update":
            ConfigurationUpdate.of(item, field).change_tools(declared_tools, f"{field}.tools")
        # It is refused only in this request's `input`. In a stored history it falls to the last case, and is kept.
        case "compaction_trigger" if field.startswith("input"):
            raise unsupported_field(field, NO_COMPACTION)
        case "web_search_call" | "file_search_call" | "tool_search_call":
            pass  # these record another server's use of a hosted tool, which this server ignores
        case _:  # an unknown item is kept as text, and a call that another server ran counts as the assistant's
            is_from_assistant = item.get("role") == "assistant" or str(kind).endswith("_call")
            return Message("assistant" if is_from_assistant else "user", text_of_block(item))
    return None


def _text(content: str | list[JsonObject] | JsonObject | None, field: str, *, may_hold_images: bool = False) -> str:
    if isinstance(content, dict):
        return msgspec.json.encode(content).decode()
    if not isinstance(content, list):
        return content or ""
    texts = (_part_text(part, path, may_hold_images) for part, path in with_fields(content, field))
    return "\n".join(filter(None, texts))


def _part_text(part: JsonObject, field: str, may_hold_images: bool) -> str:
    if part.get("type") not in _TEXT_PARTS:
        return text_or_image(part, field) if may_hold_images else text_of_block(part)
    text = part.get("refusal" if part["type"] == "refusal" else "text")
    if not isinstance(text, str):
        raise ApiError(f"{field}: the part has no text", param=field, code="invalid_value")
    return text

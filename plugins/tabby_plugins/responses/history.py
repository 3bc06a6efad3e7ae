"""Converts a request's `input` items to messages.

A client sends one past reply back as several items (reasoning, text and calls), which are joined into one message. A
`field` is a value's path in the request, such as `input[2].content`, for error messages.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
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
from tabby_plugins.responses.tools import DeclaredTools, flat_name
from tabby_plugins.responses.updates import ConfigurationUpdate

NO_COMPACTION = "this server does not compact a history, so shorten it in the client"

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


def with_fields(items: list[JsonObject], earlier: Sequence[JsonObject]) -> Iterator[tuple[JsonObject, str]]:
    """Yield the items of the whole history in order, each with the name that an error gives it."""
    yield from ((item, f"previous_response_id.items[{index}]") for index, item in enumerate(earlier))
    yield from ((item, f"input[{index}]") for index, item in enumerate(items))


def read_items(
    items: list[JsonObject], declared_tools: DeclaredTools, earlier: Sequence[JsonObject] = ()
) -> list[Message]:
    """Return the messages for a request's items, after those for the `earlier` items of the response that it continues.

    The items that declare or withdraw tools change `declared_tools`.
    """
    pieces = filter(None, (_read_item(item, field, declared_tools) for item, field in with_fields(items, earlier)))
    messages: list[Message] = []
    for role, run in groupby(pieces, lambda piece: piece.role):
        neighbours = list(run)
        messages += _reply(neighbours) if role == "assistant" else neighbours
    # Images were stand-ins in the text until now. Other media are refused, but only in a first message.
    messages = list(map(with_attachments, messages))
    parts = items[-1].get("content") if items else None
    if isinstance(parts, list):
        field = f"input[{len(items) - 1}].content"
        parts_with_paths = ((part, f"{field}[{index}]") for index, part in enumerate(parts) if isinstance(part, dict))
        refuse_first_media(messages, parts_with_paths)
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
        case "item_reference":
            raise unsupported_field(field, "a reference must be replaced by its item before the history is read")
        case _:
            # An unknown item is kept as text. A call that another server ran counts as the assistant's, and anything
            # else as the user's.
            is_from_assistant = item.get("role") == "assistant" or str(kind).endswith("_call")
            return Message("assistant" if is_from_assistant else "user", text_of_block(item))
    return None


def _reply(pieces: list[Message]) -> list[Message]:
    content = _paragraphs(piece.content for piece in pieces)
    reasoning = _paragraphs(piece.reasoning for piece in pieces)
    calls = tuple(call for piece in pieces for call in piece.calls)
    return [Message("assistant", content, reasoning, calls)] if content or reasoning or calls else []


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _text(content: str | list[JsonObject] | JsonObject | None, field: str, *, may_hold_images: bool = False) -> str:
    if isinstance(content, dict):
        return msgspec.json.encode(content).decode()
    if not isinstance(content, list):
        return content or ""
    texts = (_part_text(part, f"{field}[{index}]", may_hold_images) for index, part in enumerate(content))
    return "\n".join(filter(None, texts))


def _part_text(part: JsonObject, field: str, may_hold_images: bool) -> str:
    if part.get("type") not in _TEXT_PARTS:
        return text_or_image(part, field) if may_hold_images else text_of_block(part)
    text = part.get("refusal" if part["type"] == "refusal" else "text")
    if not isinstance(text, str):
        raise ApiError(f"{field}: the part has no text", param=field, code="invalid_value")
    return text

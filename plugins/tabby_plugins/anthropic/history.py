"""Converts Anthropic's messages, which are lists of content blocks, to the core's `Message` type."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tabby_core.api import (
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
from tabby_plugins.common.fields import paragraphs, required, with_fields
from tabby_plugins.common.translation import joined_reply

TOOL_CHANGES = ("tool_addition", "tool_removal")  # these blocks change the list of tools, and have no text
_KNOWN_TYPES = ("text", "thinking", "tool_use", "tool_result", "tool_reference", "search_result", "document")

BlockContent = str | list[JsonObject] | None


class DocumentSource(Struct):
    """The `source` of a document block."""

    type: str
    data: str | None = None
    content: BlockContent = None


class ContentBlock(Struct):
    """A content block of a known type. It has the fields of all those types, and `type` says which ones apply."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | list[Any] | None = None
    tool_use_id: str | None = None
    content: BlockContent = None
    is_error: bool | None = None
    tool_name: str | None = None
    source: str | DocumentSource | None = None
    title: str | None = None
    context: str | None = None


class TurnConfig(Struct):
    """The `output_config` of a system message."""

    effort: str | None = None


class InputMessage(Struct):
    """One entry of a request's `messages`. Only a system message has the last two fields, and may lack `content`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[JsonObject] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


BlockWithPath = tuple[ContentBlock, str]


def read_messages(system: BlockContent, turns: list[InputMessage]) -> list[Message]:
    """Return the system prompt and the turns as messages. Consecutive turns of one role are merged."""
    instructions = paragraphs(_texts(system, "system"))
    messages = [Message("system", instructions)] if instructions else []
    for role, run in groupby(_visible_indexes(turns), lambda index: turns[index].role):
        blocks = [block for index in run for block in _blocks_in(turns[index].content, f"messages[{index}].content")]
        if role == "assistant":
            messages += joined_reply([_piece_of_reply(block, field) for block, field in blocks])
        else:
            messages += _user_or_system(role, blocks)
    messages = list(map(with_attachments, messages))
    # Media and citations are refused only in a first message, because a later refusal would cost the whole history.
    if turns and isinstance(turns[-1].content, list):
        last_blocks = list(with_fields(turns[-1].content, f"messages[{len(turns) - 1}].content"))
        refuse_first_media(messages, last_blocks)
        if len(turns) == 1:
            _refuse_citations(last_blocks)
    return messages


def effort_of_turn(turns: list[InputMessage]) -> str | None:
    """Return the effort of the last system message that sets one, or None."""
    efforts = (turn.output_config.effort for turn in reversed(turns) if turn.role == "system" and turn.output_config)
    return next(filter(None, efforts), None)


def _refuse_citations(blocks: list[tuple[JsonObject, str]]) -> None:
    for block, field in blocks:
        citations = block.get("citations")
        if isinstance(citations, dict) and citations.get("enabled"):
            raise unsupported_field(f"{field}.citations", "this server cannot cite sources, so turn citations off")


def _visible_indexes(turns: list[InputMessage]) -> Iterator[int]:
    """Yield each turn's index, except for a system turn that only sets the effort, changes tools or was cleared."""
    last_of_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        content = turn.content
        may_lack_content = turn.role == "system" and turn.output_config is not None
        if not may_lack_content:
            required(content, f"messages[{index}].content")
        has_text = isinstance(content, str) or any(block.get("type") not in TOOL_CHANGES for block in content or ())
        is_cleared = turn.clear_at == "next_user_message" and index < last_of_user
        if turn.role != "system" or (has_text and not is_cleared):
            yield index


def _piece_of_reply(block: ContentBlock, field: str) -> Message:
    if block.type == "thinking":  # reasoning that was hidden from the client comes back encoded in the signature
        return Message("assistant", reasoning=block.thinking or unseal_reasoning(block.signature or ""))
    if block.type == "tool_use":
        arguments = msgspec.json.encode(block.input or {}).decode()
        call = ToolCall(required(block.id, f"{field}.id"), required(block.name, f"{field}.name"), arguments)
        return Message("assistant", calls=(call,))
    return Message("assistant", _text(block, field))


def _user_or_system(role: Literal["user", "system"], blocks: list[BlockWithPath]) -> list[Message]:
    """Tool results come before the turn's text, because chat templates expect them right after their calls."""
    results = [_result(block, field) for block, field in blocks if block.type == "tool_result"]
    text = paragraphs(_text(block, field) for block, field in blocks if block.type != "tool_result")
    return results if results and not text else [*results, Message(role, text)]


def _result(block: ContentBlock, field: str) -> Message:
    text = paragraphs(_texts(block.content, f"{field}.content"))
    if block.is_error:  # chat templates have no error flag, so the text must say it
        text = f"Error: {text or 'the tool failed'}"
    return Message("tool", text, call_id=required(block.tool_use_id, f"{field}.tool_use_id"))


def _text(block: ContentBlock, field: str) -> str:
    """Return the text that the model gets for a block. Media that it cannot read becomes a note that says so."""
    match block.type, block.source:
        case "text", _:
            return required(block.text, f"{field}.text")
        case "tool_reference", _:
            return required(block.tool_name, f"{field}.tool_name")
        case "search_result", str(source):
            return paragraphs((block.title, source, *_texts(block.content, f"{field}.content")))
        case "document", DocumentSource(type="text" | "content") as source:
            body = _texts(source.data or source.content, f"{field}.source.content")
            return paragraphs((block.title, block.context, *body))
    return text_of_block(msgspec.to_builtins(block))


def _blocks_in(content: BlockContent, field: str) -> list[BlockWithPath]:
    if isinstance(content, str):
        return [(ContentBlock("text", content), field)]
    return [(_read(block, path), path) for block, path in with_fields(content, field)]


def _read(block: JsonObject, field: str) -> ContentBlock:
    kind = required(block.get("type"), f"{field}.type")
    if kind in ("redacted_thinking", *TOOL_CHANGES):
        return ContentBlock("text", text="")
    if kind not in _KNOWN_TYPES:
        return ContentBlock("text", text_or_image(block, field))
    return read_field(block, ContentBlock, field)


def _texts(content: BlockContent, field: str) -> Iterator[str]:
    return (_text(block, path) for block, path in _blocks_in(content, field))

"""Writes calls as the model would: for templates that ignore past calls, and to show a model the syntax."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from tabby_core.api import (
    JSON,
    Envelope,
    Id,
    JsonObject,
    Keywords,
    Maybe,
    Name,
    Object,
    Parameters,
    Spelling,
    Tool,
    ToolFormat,
)
from tabby_core.api.vocabulary import Part
from tabby_core.syntax.spelled import to_json
from tabby_core.syntax.values import BARE_KEY

_GAP = "GAP0GAP"  # stands for a name that the model will choose


class WrittenCall(Struct, frozen=True):
    name: str
    arguments: JsonObject
    id: str = ""


def write_calls(format_: ToolFormat, calls: Sequence[WrittenCall]) -> str:
    wrapper, messages = format_.wrapper, format_.messages

    def wrap(text: str) -> str:
        return write_parts(wrapper.open) + text + write_parts(wrapper.close) if wrapper else text

    parts = (*format_.call.head, format_.call.body, *format_.call.tail)
    texts = [write_parts(parts, call, index) for index, call in enumerate(calls)]
    if messages:
        headers = [write_parts(messages.calls[0], call) + messages.body for call in calls]
        return (messages.end + messages.start).join(
            header + wrap(text) for header, text in zip(headers, texts, strict=True)
        )
    if wrapper and wrapper.shared:
        return wrap(format_.separator.join(texts))
    return format_.separator.join(map(wrap, texts))


def write_opening(format_: ToolFormat, tool: Tool | None, index: int) -> tuple[str, bool]:
    """The start of a call, and whether the arguments follow it as JSON. With no tool, it ends before the name."""
    call, messages, body = format_.call, format_.messages, format_.call.body
    name = tool.name if tool else _GAP
    written = WrittenCall(name, {})
    text = write_parts(messages.calls[0], written) + messages.body if messages else ""
    text += write_parts(format_.wrapper.open if format_.wrapper else ()) + write_parts(call.head, written, index)
    if isinstance(body, Envelope):
        text += _write_part(body, written, index).rpartition(" {}")[0]
    if tool is None:
        return text.partition(_GAP)[0], False
    return text, isinstance(body, Envelope) or body == Object(JSON)


def write_up_to_arguments(format_: ToolFormat, earlier: Sequence[WrittenCall], name: str) -> str:
    """Write a block of calls that stops where the arguments of its last call, to the tool `name`, would begin."""
    last = WrittenCall(name, {})
    opening, _ = write_opening(format_, Tool(name), 0)
    ending = write_calls(format_, [last]).removeprefix(opening)
    return write_calls(format_, [*earlier, last]).removesuffix(ending)


def write_reply(format_: ToolFormat, content: str, calls: Sequence[WrittenCall]) -> str:
    return write_preamble(format_, content) + write_calls(format_, calls)


def write_preamble(format_: ToolFormat, content: str) -> str:
    """Content, as it stands before a call."""
    if content and (messages := format_.messages):
        return messages.preamble + messages.body + content + messages.end + messages.start
    return content + format_.lead if content and not content[-1].isspace() else content


def write_parts(parts: Iterable[Part], call: WrittenCall | None = None, index: int = 0) -> str:
    return "".join(_write_part(part, call or WrittenCall("", {}), index) for part in parts)


def write_value(value: Any, spelling: Spelling) -> str:
    if spelling == JSON:
        return to_json(value)
    if isinstance(value, dict):
        return "{" + _write_members(value, spelling, ":" if spelling.compact else ": ", spelling.bare_keys) + "}"
    if isinstance(value, list):
        return "[" + _comma(spelling).join(write_value(item, spelling) for item in value) + "]"
    if isinstance(value, str) and spelling.raw_quote and spelling.raw_quote not in value:
        return spelling.raw_quote + value + spelling.raw_quote
    if spelling.python and (value is None or isinstance(value, bool)):
        return str(value)
    return to_json(value)


def write_key(key: str, spelling: Spelling, bare: bool) -> str:
    return key if bare and BARE_KEY.fullmatch(key) and key == key.strip() else write_value(key, spelling)


def _write_part(part: Part, call: WrittenCall, index: int) -> str:
    match part:
        case str():
            return part
        case Maybe():
            return write_parts(part.parts, call, index) if part.written else ""
        case Name():
            stem = part.prefix + call.name + part.counter
            return stem if not part.counter else call.id if call.id.startswith(stem) else f"{stem}{index}"
        case Id():
            return call.id or f"{index:09d}"
        case Object():
            return write_value(call.arguments, part.values)
        case Keywords():
            return "(" + _write_members(call.arguments, part.values, "=", bare=True) + ")"
        case Envelope():
            id_ = f", {to_json(part.id)}: {to_json(call.id)}" if part.id and call.id else ""
            return f'{{"{part.name}": {to_json(call.name)}, "{part.arguments}": {to_json(call.arguments)}{id_}}}'
        case Parameters():
            return "".join(_write_parameter(part, key, value) for key, value in call.arguments.items())


def _write_parameter(tags: Parameters, key: str, value: Any) -> str:
    is_text = isinstance(value, str)
    opener = tags.value[0] if is_text else tags.json_opener or tags.value[0]
    framed = tags.frame + (value if is_text else to_json(value)) + tags.frame
    return tags.key[0] + key + tags.key[1] + tags.gap + opener + framed + tags.value[1] + tags.gap


def _write_members(members: JsonObject, spelling: Spelling, assign: str, bare: bool) -> str:
    pairs = (write_key(key, spelling, bare) + assign + write_value(value, spelling) for key, value in members.items())
    return _comma(spelling).join(pairs)


def _comma(spelling: Spelling) -> str:
    return "," if spelling.compact else ", "

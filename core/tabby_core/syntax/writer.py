"""Writes tool calls as text in a given format, as its model would."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from tabby_core.api import (
    JSON,
    Elements,
    Envelope,
    Id,
    Index,
    JsonObject,
    Keywords,
    Maybe,
    Messages,
    Name,
    Object,
    Parameters,
    Spelling,
    Tool,
    ToolFormat,
)
from tabby_core.api.vocabulary import Part
from tabby_core.syntax.literals import CDATA, json_openers, lead_marker, wrapper_of
from tabby_core.syntax.parser.values import BARE_KEY
from tabby_core.syntax.schema.types import type_of
from tabby_core.syntax.verbatim_json import to_json

_NAME_PLACEHOLDER = "GAP0GAP"  # stands for a name that the model will choose


class WrittenCall(Struct, frozen=True):
    """A call to write, with its arguments already decoded."""

    name: str
    arguments: JsonObject
    id: str = ""


def write_calls(format_: ToolFormat, calls: Sequence[WrittenCall]) -> str:
    wrapper, messages = wrapper_of(format_), format_.messages

    def wrap(text: str) -> str:
        return write_parts(wrapper.open) + text + write_parts(wrapper.close)

    parts = (*format_.call.head, format_.call.body, *format_.call.tail)
    texts = [write_parts(parts, call, index) for index, call in enumerate(calls)]
    if messages:
        whole_messages = (_write_header(messages, call) + wrap(text) for call, text in zip(calls, texts, strict=True))
        # The first message's start marker is in the prompt already, and a stop token ends the last message.
        return (messages.end + messages.start).join(whole_messages)
    if wrapper.shared:
        return wrap(format_.separator.join(texts))
    return format_.separator.join(map(wrap, texts))


def write_opening(format_: ToolFormat, tool: Tool | None, past_calls: int) -> str:
    """Return a reply's first call up to its arguments, or with no `tool` up to its name. `past_calls` sets its id."""
    body = format_.call.body
    empty_call = WrittenCall(tool.name if tool else _NAME_PLACEHOLDER, arguments={})
    text = _write_header(format_.messages, empty_call) if format_.messages else ""
    # An `Index` part counts anew in each reply, so it gets its first value whatever `past_calls` is.
    head = [str(part.start) if isinstance(part, Index) else part for part in format_.call.head]
    text += write_parts([*wrapper_of(format_).open, *head], empty_call, index=past_calls)
    if isinstance(body, Envelope):  # the name is inside the body: {"name": "f", "arguments": {}}
        before_arguments, _, _ = _write_part(body, empty_call, index=past_calls).rpartition("{}")
        # The space after the colon is left to the model, because it is usually in one token with the brace.
        text += before_arguments.rstrip()
    if tool is None:
        before_name, _, _ = text.partition(_NAME_PLACEHOLDER)
        return before_name
    return text


def write_reply(format_: ToolFormat, content: str, calls: Sequence[WrittenCall]) -> str:
    return write_preamble(format_, content) + write_calls(format_, calls)


def write_preamble(format_: ToolFormat, content: str) -> str:
    """Return content as the model writes it before a call, with the markup and whitespace that the format adds."""
    if not content:
        return content
    if messages := format_.messages:
        return messages.preamble + messages.body + content + messages.end + messages.start
    if format_.answer:
        content = content.join(format_.answer)
    # `lead` stands between content and calls. If it is only whitespace, content that ends with some needs none.
    needs_lead = bool(lead_marker(format_)) or not content[-1].isspace()
    return content + format_.lead if needs_lead else content


def write_parts(parts: Iterable[Part], call: WrittenCall | None = None, index: int = 0) -> str:
    return "".join(_write_part(part, call or WrittenCall(name="", arguments={}), index) for part in parts)


def write_value(value: Any, spelling: Spelling) -> str:
    """Write a value in a format's spelling. Its `raw_quote` encloses strings, with nothing escaped inside."""
    if spelling == JSON:
        return to_json(value)
    if isinstance(value, dict):
        return "{" + _write_members(value, spelling, bare=spelling.bare_keys) + "}"
    if isinstance(value, list):
        _, comma = colon_and_comma(spelling)
        return "[" + comma.join(write_value(item, spelling) for item in value) + "]"
    if isinstance(value, str) and spelling.raw_quote and spelling.raw_quote not in value:
        return spelling.raw_quote + value + spelling.raw_quote
    if spelling.python and (value is None or isinstance(value, bool)):
        return str(value)
    return to_json(value)


def write_key(key: str, spelling: Spelling, bare: bool) -> str:
    return key if bare and BARE_KEY.fullmatch(key) and key == key.strip() else write_value(key, spelling)


def colon_and_comma(spelling: Spelling) -> tuple[str, str]:
    return (":", ",") if spelling.compact else (": ", ", ")


def _write_header(messages: Messages, call: WrittenCall) -> str:
    return write_parts(messages.calls[0], call) + messages.body


def _write_part(part: Part, call: WrittenCall, index: int) -> str:
    match part:
        case str():
            return part
        case Maybe():
            return write_parts(part.parts, call, index) if part.written else ""
        case Name():
            stem = part.prefix + call.name + part.counter
            if not part.counter:
                return stem
            # A name with a counter, such as functions.get_tide:0, is the call's id too.
            return call.id if call.id.startswith(stem) else f"{stem}{index}"
        case Id():
            return call.id or f"{index:09d}"  # nine characters, as Mistral's ids must have
        case Index():
            return str(part.start + index)
        case Object():
            return write_value(_arguments(call, part.values), part.values)
        case Keywords():
            return "(" + _write_members(_arguments(call, part.values), part.values, bare=True, assign="=") + ")"
        case Envelope():
            members = {part.name: call.name, part.arguments: call.arguments}
            if part.id and part.id_first:
                members = {part.id: call.id or str(index)} | members
            elif part.id and call.id:
                members[part.id] = call.id
            # Each member is written by itself, so that verbatim arguments keep their original text.
            return "{" + _write_members(members, part.values, bare=False) + "}"
        case Elements():
            return "".join(_write_element(part, key, value) + part.gap for key, value in call.arguments.items())
        case Parameters():
            return "".join(_write_parameter(part, key, value) for key, value in call.arguments.items())


def _arguments(call: WrittenCall, spelling: Spelling) -> JsonObject:
    """Return the arguments to write. With `quotes_all`, values become strings, so that they get quotes."""
    if not spelling.quotes_all:
        return call.arguments
    return {
        key: value if isinstance(value, str) or spelling.raw_quote in repr(value) else to_json(value)
        for key, value in call.arguments.items()
    }


def _write_element(tags: Elements, key: str, value: Any) -> str:
    if tags.item and isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else [(tags.item, item) for item in value]
        text = "".join(_write_element(tags, *child) for child in children)
    else:
        text = value if isinstance(value, str) else to_json(value)
    return f"{key.join(tags.open)}{text}{key.join(tags.close)}"


def _write_parameter(tags: Parameters, key: str, value: Any) -> str:
    value_opener, value_closer = tags.value
    if not isinstance(value, str):
        # Some formats name the value's type in its opener, where an integer counts as a number.
        type_ = type_of(value).replace("integer", "number")
        value_opener = json_openers(tags).get(type_, value_opener)
        text = to_json(value)
    elif tags.cdata and any(letter in value for letter in "<&\n"):
        text = value.join(CDATA)
    else:
        text = value
    return key.join(tags.key) + tags.gap + value_opener + tags.frame + text + tags.frame + value_closer + tags.gap


def _write_members(members: JsonObject, spelling: Spelling, *, bare: bool, assign: str = "") -> str:
    """Write an object without its brackets. If `assign` is given, it takes the colon's place."""
    colon, comma = colon_and_comma(spelling)
    return comma.join(
        write_key(key, spelling, bare) + (assign or colon) + write_value(value, spelling)
        for key, value in members.items()
    )

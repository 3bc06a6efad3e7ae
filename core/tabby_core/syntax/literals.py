"""The literals of a format, as the parser, the grammar and detection need them."""

import re
from collections.abc import Iterable, Iterator, Sequence

from tabby_core.api import Elements, Keywords, Maybe, Name, Object, Parameters, ToolFormat
from tabby_core.api.vocabulary import Part

TOOL_NAME = re.compile(r"\w[\w.:/@+#$-]{0,255}")

CALL_NUMBER = re.compile(r"[0-9]{1,9}")
CDATA = ("<![CDATA[", "]]>")

_JSON_TYPES = ("number", "integer", "boolean", "null", "array", "object")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def markers_in(parts: Iterable[Part]) -> list[str]:
    """The literals that are always there, without their layout."""
    return [part.strip() for part in parts if isinstance(part, str) and part.strip()]


def first_marker(parts: Iterable[Part]) -> str:
    return next(iter(markers_in(parts)), "")


def block_opener(format_: ToolFormat) -> str:
    """The marker with which a block of calls begins. A format with `at_start` may have none."""
    if format_.messages:
        return format_.messages.start
    return first_marker(format_.wrapper.open if format_.wrapper else format_.call.head)


def lead_marker(format_: ToolFormat) -> str:
    """The marker after which calls may also stand, in a format whose calls have none of their own."""
    return format_.lead.strip() if format_.at_start else ""


def dropped_markers(format_: ToolFormat) -> list[str]:
    """The tags around the answer, and other markup that is no part of any call."""
    return markers_in((*(format_.answer or ()), *format_.markup))


def json_openers(tags: Parameters) -> dict[str, str]:
    """What opens a value of each type other than string, in a format that says which values are strings."""
    return {type_: tags.json_opener.replace("{type}", type_) for type_ in _JSON_TYPES} if tags.json_opener else {}


def arguments_opener(format_: ToolFormat) -> str:
    """The literal with which a call's first argument, or the brackets around all, begin."""
    match format_.call.body:
        case Parameters(key=(opener, _)) | Elements(open=(opener, _)):
            return opener.strip()
        case Keywords():
            return "("
    return "{"


def closers(format_: ToolFormat) -> tuple[str, str]:
    """What first closes a call, and what first closes its wrapper."""
    return first_marker(format_.call.tail), first_marker(format_.wrapper.close if format_.wrapper else ())


def around_name(format_: ToolFormat) -> tuple[list[str], list[str]]:
    """The literals of a call's head before its name, and those that can follow it."""
    before, rest = _split_at_name(format_.call.head)
    return markers_in(before), markers_in(_flatten(rest, optional=True))


def after_name(format_: ToolFormat) -> set[str]:
    """The letters that can make a call of a marker and a name."""
    call = format_.call
    _, rest = _split_at_name(call.head)
    following = around_name(format_)[1][:1] + markers_in([*rest, arguments_opener(format_)])[:1]
    return {marker[0] for marker in (*following, *markers_in(call.tail)[:1])}


def all_markers(format_: ToolFormat, *, optional: bool = True) -> list[str]:
    """Every literal that a call can hold, without its layout."""
    call, wrapper, messages = format_.call, format_.wrapper, format_.messages
    parts: list[Part] = [*call.head, call.body, *call.tail]
    if wrapper:
        parts += [*wrapper.open, *wrapper.close]
    parts += [lead_marker(format_), *(dropped_markers(format_) if optional else ())]
    if len(format_.separator.strip()) > 1:
        parts.append(format_.separator)
    if messages:
        parts += [messages.start, messages.body, messages.end, messages.reasoning, messages.content, *messages.calls[0]]
    return list(dict.fromkeys(markers_in(_flatten(parts, optional))))


def tags(format_: ToolFormat, *, optional: bool = True) -> list[str]:
    """The parts of those literals that could be tokens of their own."""
    return list(
        dict.fromkeys(tag for marker in all_markers(format_, optional=optional) for tag in _TAG.findall(marker))
    )


def _split_at_name(head: Sequence[Part]) -> tuple[Sequence[Part], Sequence[Part]]:
    index = next((index for index, part in enumerate(head) if isinstance(part, Name)), len(head))
    return head[:index], head[index:]


def _flatten(parts: Iterable[Part], optional: bool) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, Maybe):
            yield from _flatten(part.parts if optional else (), optional)
        elif isinstance(part, Parameters):
            yield from (*part.key, *part.value, *list(json_openers(part).values())[:1])
            yield from CDATA if part.cdata and optional else ()
        elif isinstance(part, Elements):
            yield from (part.open[0], part.close[0])
        elif isinstance(part, Object | Keywords):
            yield part.values.raw_quote
        else:
            yield part

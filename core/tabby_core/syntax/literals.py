"""Looks up a format's markers and the shape of its tools' names, for the parser, the grammar and format detection."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tabby_core.api import Call, Elements, Fault, Keywords, Maybe, Name, Object, Parameters, Tool, ToolFormat, Wrapper
from tabby_core.api.vocabulary import Part

_NAME_MARKS = ".:/@+#$-"
TOOL_NAME = re.compile(rf"\w[\w{_NAME_MARKS}]{{0,255}}")

CALL_NUMBER = re.compile(r"[0-9]{1,9}")
CDATA = ("<![CDATA[", "]]>")
FENCES = ("```json", "```")  # the Markdown fences that some models put around a call

_JSON_TYPES = ("number", "integer", "boolean", "null", "array", "object")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def markers_in(parts: Iterable[Part]) -> list[str]:
    """Return the required markers among these parts, without the whitespace around them."""
    return [part.strip() for part in parts if isinstance(part, str) and part.strip()]


def first_marker(parts: Iterable[Part]) -> str:
    return next(iter(markers_in(parts)), "")


def wrapper_of(format_: ToolFormat) -> Wrapper:
    """Return the format's wrapper, or else an empty one around each call."""
    return format_.wrapper or Wrapper(open=(), close=(), shared=False)


def block_opener(format_: ToolFormat) -> str:
    """Return the marker that begins a block of calls. For a format with `at_start`, it may be empty."""
    if format_.messages:
        return format_.messages.start
    return first_marker(format_.wrapper.open if format_.wrapper else format_.call.head)


def lead_marker(format_: ToolFormat) -> str:
    """Return the marker that lets calls follow text in an `at_start` format, or the empty string."""
    return format_.lead.strip() if format_.at_start else ""


def dropped_markers(format_: ToolFormat) -> list[str]:
    """Return the markers that the parser removes from content: the tags around the answer, and `markup`."""
    return markers_in((*(format_.answer or ()), *format_.markup))


def answer_opener(format_: ToolFormat | None) -> str:
    """Return the markup with which an answer begins: its message's header, its opening tag, or nothing."""
    if format_ and format_.messages:
        return format_.messages.content + format_.messages.body
    return format_.answer[0] if format_ and format_.answer else ""


def json_openers(tags: Parameters) -> dict[str, str]:
    """Map each JSON type except string to the marker that opens such a value. Empty if the format marks no types."""
    return {type_: tags.json_opener.replace("{type}", type_) for type_ in _JSON_TYPES} if tags.json_opener else {}


def arguments_opener(format_: ToolFormat) -> str:
    """Return the marker that begins a call's arguments: the first key's opener, or an opening bracket."""
    match format_.call.body:
        case Parameters(key=(opener, _)) | Elements(open=(opener, _)):
            return opener.strip()
        case Keywords():
            return "("
    return "{"


def closers(format_: ToolFormat) -> tuple[str, str]:
    """Return the first marker that closes a call, and the first that closes its wrapper. Either may be empty."""
    return first_marker(format_.call.tail), first_marker(wrapper_of(format_).close)


def name_comes_first(call: Call) -> bool:
    return bool(call.head) and isinstance(call.head[0], Name)


def around_name(format_: ToolFormat) -> tuple[list[str], list[str]]:
    """Return the markers of a call's head that come before the tool's name, and those that may come after it."""
    before, after = _split_at_name(format_.call.head)
    return markers_in(before), markers_in(_flatten(after, optional=True))


def name_pattern(format_: ToolFormat) -> re.Pattern[str]:
    """Return what a tool's name looks like in a call. It ends at a mark such as ":" if that begins the next literal."""
    _, after = _split_at_name(format_.call.head)
    next_part = after[0] if after else ""
    mark = next_part[:1] if isinstance(next_part, str) else ""
    if not mark or mark not in _NAME_MARKS:
        return TOOL_NAME
    return re.compile(rf"\w[\w{re.escape(_NAME_MARKS.replace(mark, ''))}]{{0,255}}")


def after_name(format_: ToolFormat) -> set[str]:
    """Return the characters that can follow a tool's name in a call."""
    call = format_.call
    _, parts_after = _split_at_name(call.head)
    next_marker = first_marker(_flatten(parts_after, optional=True))
    next_required_marker = first_marker([*parts_after, arguments_opener(format_)])
    call_closer = first_marker(call.tail)  # it comes next in a call without arguments
    return {marker[0] for marker in (next_marker, next_required_marker, call_closer) if marker}


def all_markers(format_: ToolFormat, *, optional: bool = True) -> list[str]:
    """Return every marker of the format, without whitespace. Without `optional`, return only the required ones."""
    call, wrapper, messages = format_.call, wrapper_of(format_), format_.messages
    parts: list[Part] = [*call.head, call.body, *call.tail, *wrapper.open, *wrapper.close, lead_marker(format_)]
    if optional:
        parts += dropped_markers(format_)
    if len(format_.separator.strip()) > 1:  # a lone comma is no marker
        parts.append(format_.separator)
    if messages:
        parts += [messages.start, messages.body, messages.end, messages.reasoning, messages.content, *messages.calls[0]]
    return list(dict.fromkeys(markers_in(_flatten(parts, optional))))


def tags(format_: ToolFormat, *, optional: bool = True) -> list[str]:
    """Return the tags, such as `<tool_call>` or `[ARGS]`, within the format's markers. Each may be a single token."""
    found = (tag for marker in all_markers(format_, optional=optional) for tag in _TAG.findall(marker))
    return list(dict.fromkeys(found))


def without_frame(format_: ToolFormat) -> ToolFormat:
    """Return the format with nothing between a value and its tags."""
    call = format_.call
    if not (isinstance(call.body, Parameters) and call.body.frame):
        return format_
    return replace(format_, call=Call(*call.head, replace(call.body, frame=""), *call.tail))


def name_faults(tools: Iterable[Tool]) -> Iterator[Fault]:
    """Yield a fault for each tool whose name no parser could read, or that an earlier tool has too."""
    names = set()
    for index, tool in enumerate(tools):
        if not TOOL_NAME.fullmatch(tool.name):
            message = f"The name {tool.name!r:.80} is not one word, such as get_weather or fs.read-file."
            yield Fault("tool", message, path=(index, "name"))
        elif tool.name in names:
            yield Fault("tool", f"An earlier tool is also named {tool.name}.", path=(index, "name"))
        names.add(tool.name)


def _split_at_name(head: Sequence[Part]) -> tuple[Sequence[Part], Sequence[Part]]:
    for index, part in enumerate(head):
        if isinstance(part, Name):
            return head[:index], head[index + 1 :]
    return head, ()


def _flatten(parts: Iterable[Part], optional: bool) -> Iterator[Part]:
    """Replace each part that holds markers, such as a call's body, by those markers."""
    for part in parts:
        if isinstance(part, Maybe):
            yield from _flatten(part.parts if optional else (), optional)
        elif isinstance(part, Parameters):
            yield from (*part.key, *part.value)
            if part.json_opener:
                yield json_openers(part)["number"]  # the openers differ only in a type's name, so one stands for all
            if part.cdata and optional:
                yield from CDATA
        elif isinstance(part, Elements):
            yield from (start for start, _ in (part.open, part.close))  # only the text before the key is fixed
        elif isinstance(part, Object | Keywords):
            yield part.values.raw_quote
        else:
            yield part

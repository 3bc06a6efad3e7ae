"""The texts that a reply may copy from, in each form that the copy may take. A zero byte ends what can be copied."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tabby_core.api import Tool, ToolFormat
from tabby_core.syntax.writer import WrittenCall, write_calls

MAX_PROMPT_CHARACTERS = 200_000  # only the end of a longer prompt is searched, since a search may follow each token
MAX_TOOLS = 128

Kind = Literal["prompt", "reply", "syntax"]

# As `cat -n` and the file tools of agents print them.
_NUMBER = r"^ {0,8}\d{1,7}(?:\t|→|: ?|\| ?| \| ?)".encode()
_LINE_NUMBER = re.compile(_NUMBER, re.MULTILINE)
# A listing is a run of numbered lines, with perhaps blank ones between them.
_LISTING = re.compile(rb"%b.*(?:\n(?:[ \t]*\n)*+%b.*)*+\n?" % (_NUMBER, _NUMBER), re.MULTILINE)
_ESCAPES = {b"\\": b"\\\\", b'"': b'\\"', b"\n": b"\\n", b"\t": b"\\t", b"\r": b"\\r"}
_UNESCAPES = {escape: plain for plain, escape in _ESCAPES.items()}
_ESCAPE = re.compile(b"|".join(map(re.escape, _UNESCAPES)))
_GAP_TEXT, _GAP_NUMBER = "GAP0GAP", 907090709  # these stand for values, which a skeleton leaves open
_GAP = re.compile(f"{_GAP_TEXT}|{_GAP_NUMBER}")


class Source(NamedTuple):
    """One text to search."""

    kind: Kind
    text: bytes | bytearray
    is_escaped: bool = False  # it is in the form that a copy has inside a JSON string
    call_ends: frozenset[int] = frozenset()  # in the syntax, the offsets at which one call ends and the next may begin


def escaped(text: bytes) -> bytes:
    """Return the text as it stands in a JSON string."""
    for plain, escape in _ESCAPES.items():
        text = text.replace(plain, escape)
    return text


def prompt_sources(prompt: str) -> list[Source]:
    """Return the forms in which a reply may copy the prompt: as it is, without line numbers, unescaped, and escaped."""
    raw = prompt[-MAX_PROMPT_CHARACTERS:].encode()
    plain_forms = [raw]
    if raw.count(b"\\n") > 2:  # an earlier call or a tool's result holds a file in JSON
        plain_forms.append(_ESCAPE.sub(lambda match: _UNESCAPES[match[0]], raw))
    plain_forms = [_LISTING.sub(_as_file, form) for form in plain_forms]
    # A form that escaping leaves unchanged is kept once, as not escaped.
    forms = {escaped(form): True for form in plain_forms} | dict.fromkeys((*plain_forms, raw), False)
    return [Source("prompt", form, is_escaped) for form, is_escaped in forms.items()]


def _as_file(listing: re.Match[bytes]) -> bytes:
    """Return a listing without its numbers. A copy of the file ends with it, and does not go on into the prompt."""
    return _LINE_NUMBER.sub(b"", listing[0]) + b"\0"


def call_skeletons(format_: ToolFormat, tools: Sequence[Tool]) -> Source:
    """Return calls to each tool, with all its keys and with only the required ones. Each value is a zero byte."""
    calls = []
    for tool in tools[:MAX_TOOLS]:
        schema = tool.parameters or {}
        properties, required = schema.get("properties"), schema.get("required")
        arguments = {key: _gap(part) for key, part in properties.items()} if isinstance(properties, dict) else {}
        calls.append(WrittenCall(tool.name, arguments))
        if isinstance(required, list):
            calls.append(WrittenCall(tool.name, {key: gap for key, gap in arguments.items() if key in required}))
    next_call = _start_of_next_call(format_).encode()
    text, call_ends = bytearray(), set()
    for call in calls:
        text += _GAP.sub("\0", write_calls(format_, [call])).encode()
        call_ends.add(len(text))
        text += next_call + b"\0"
    return Source("syntax", bytes(text), call_ends=frozenset(call_ends))


def _start_of_next_call(format_: ToolFormat) -> str:
    """Return the text from the end of one call to the next call's name, or nothing if calls share a closing marker."""
    call = WrittenCall(_GAP_TEXT, {})
    once, twice = write_calls(format_, [call]), write_calls(format_, [call, call])
    return twice[len(once) :].partition(call.name)[0] if twice.startswith(once) else ""


def _gap(schema: object) -> str | int:
    return _GAP_TEXT if not isinstance(schema, dict) or schema.get("type", "string") == "string" else _GAP_NUMBER

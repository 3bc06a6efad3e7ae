"""Finds places in JSON text: that of a syntax error, with its likely cause, and that of the value at a path."""

import json
import math
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

_SEPARATORS = re.compile(r"[ \t\r\n,:]*")
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|-?Infinity|-?\d[\d.eE+-]*')
_SURROGATE = re.compile("[\ud800-\udfff]")
_read_value = json.JSONDecoder().raw_decode  # returns the value at an offset, and the offset after it

# Python's decoder says what it expected. For these common slips, what it found says more.
_SLIPS = (
    (r"['‘’“”]", "JSON needs straight double quotes."),
    (r"//|/\*|#", "JSON has no comments."),
    (r"True|False|None", "JSON spells these true, false and null."),
    (r"\Z", "The text ends before all brackets are closed."),
)


class Problem(Struct):
    """A mistake in the text. Its offset counts code points."""

    message: str
    offset: int
    is_fatal: bool = True  # if false, a request can still be sent


def syntax_error(error: json.JSONDecodeError) -> Problem:
    text, offset = error.doc, error.pos
    before = text[:offset].rstrip()
    found = text[offset : offset + 1]
    if found in ("]", "}") and before.endswith(","):
        return Problem("JSON allows no comma before a closing bracket.", len(before) - 1)
    for pattern, cause in _SLIPS:
        if re.match(pattern, text[offset:]):
            return Problem(cause, offset)
    if error.msg == "Extra data":
        return Problem("More text follows the end. Several tools need one pair of square brackets around them.", offset)
    if found in ("]", "}") and "','" in error.msg:
        return Problem(f"This {found} does not match the bracket that is open.", offset)
    if found == "\n" and "control character" in error.msg:
        return Problem("A string is still open at the end of the line.", offset)
    # Some of Python's messages end in "at", and expect a position to follow.
    return Problem(re.sub("( starting)? at$", "", error.msg) + ".", offset)


def beyond_json(text: str) -> Problem:
    """Find the first value that Python accepts and a request cannot hold: NaN, an infinity or a lone surrogate."""
    for token in _STRING_OR_NUMBER.finditer(text):
        literal = token[0]
        value = json.loads(literal, parse_int=float)  # so that a huge integer counts as infinite
        if isinstance(value, float) and not math.isfinite(value):
            if literal in ("NaN", "Infinity", "-Infinity"):
                return Problem(f"JSON has no {literal}. Leave the key out, or give a number.", token.start())
            return Problem("This number is too large.", token.start())
        if isinstance(value, str) and _SURROGATE.search(value):
            return Problem("This string has only half of a surrogate pair.", token.start())
    return Problem("The JSON is not valid.", 0)


def offset_of(text: str, path: Sequence[str | int]) -> int:
    """Return where the value at this path begins in valid JSON. For a missing value, return where its parent does."""
    offset = _after_separators(text, 0)
    for step in path:
        members = dict(_members(text, offset))
        if step not in members:
            break
        offset = members[step]
    return offset


def _members(text: str, start: int) -> Iterator[tuple[str | int, int]]:
    """Yield each key or index of the object or array that begins at `start`, with the offset of its value."""
    if text[start] not in "[{":
        return
    is_object = text[start] == "{"
    offset = _after_separators(text, start + 1)
    index = 0
    while text[offset] not in "]}":
        key: str | int = index
        if is_object:
            key, end = _read_value(text, offset)
            offset = _after_separators(text, end)
        yield key, offset
        _, end = _read_value(text, offset)
        offset = _after_separators(text, end)
        index += 1


def _after_separators(text: str, offset: int) -> int:
    match = _SEPARATORS.match(text, offset)
    return match.end() if match else offset

"""Cuts a suggestion in the middle of a line, so that it repeats nothing of the rest of that line.

Brackets and quotes are read in the same way for all languages. That can misread a comment or a pattern, which at worst
shortens a suggestion.
"""

import re
from typing import NamedTuple

_NEARBY = 1000  # only this many characters on each side of the cursor count
_QUOTES = ('"', "'", "`")
# An apostrophe starts a string only if it is closed soon, because prose and Rust have single ones.
_STRING_OR_BRACKET = re.compile(
    r"""  "(?:\\.|[^"\\])*+"?  |  `[^`]*+`?  |  '(?:\\.|[^'\\]){0,200}+'  |  [][(){}]""", re.X
)
_WORD = re.compile(r"\w\w")


class Unpaired(NamedTuple):
    """The places of the brackets that have no partner in a text."""

    closing: list[int]
    opening: list[int]


def fit_between(typed: str, suggestion: str, rest: str) -> str:
    """Return the start of a suggestion of one line that fits between the two parts of the cursor's line."""
    typed, rest = typed[-_NEARBY:], rest[:_NEARBY]
    if rest.startswith(_QUOTES) and len(re.findall(rf"(?<!\\){rest[0]}", typed)) % 2:  # the string ends at the cursor
        return re.split(rf"(?<!\\){rest[0]}", suggestion, maxsplit=1)[0]
    if closed_later := len(unpaired(rest).closing):
        may_close = max(0, len(unpaired(typed).opening) - closed_later)
        suggestion = suggestion[: next(iter(unpaired(suggestion).closing[may_close:]), None)]
    return _before_repeat(suggestion, rest)


def _before_repeat(suggestion: str, rest: str) -> str:
    """Cut where the suggestion's end is the start of the rest, or else where it last has the whole rest."""
    code, line = rest.strip(), suggestion.rstrip()
    starts = range(max(0, len(line) - len(code)), len(line))
    places = [start for start in starts if code.startswith(line[start:]) and not _splits_word(code, len(line) - start)]
    for place in (*places, line.rfind(code)):
        # The suggestion keeps the closing brackets that it needs, for its own opening ones or for those before it.
        needs_more = unpaired(line[:place]).opening or unpaired(line[place:]).closing
        if place >= 0 and not _splits_word(line, place) and not needs_more:
            return line[:place].rstrip() if rest[0].isspace() else line[:place]
    return suggestion


def _splits_word(text: str, place: int) -> bool:
    return place > 0 and bool(_WORD.match(text, place - 1))


def unpaired(text: str) -> Unpaired:
    found = Unpaired([], [])
    for match in _STRING_OR_BRACKET.finditer(text):
        is_open_string = match[0][0] in _QUOTES and not match[0][1:].endswith(match[0][0])
        if match[0] in "([{" or is_open_string:
            found.opening.append(match.start())
        elif match[0] in ")]}" and found.opening:
            found.opening.pop()
        elif match[0] in ")]}":
            found.closing.append(match.start())
    return found

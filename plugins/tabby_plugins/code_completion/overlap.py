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
    """Return the start of a suggestion that fits in the line: between `f(` and `)`, `g(a)) + 1` becomes `g(a)`."""
    typed, rest = typed[-_NEARBY:], rest[:_NEARBY]
    if rest.startswith(_QUOTES):
        unescaped_quote = rf"(?<!\\){rest[0]}"
        if len(re.findall(unescaped_quote, typed)) % 2 == 1:  # the cursor is at the end of a string
            return re.split(unescaped_quote, suggestion, maxsplit=1)[0]
    if closed_later := len(unpaired(rest).closing):
        # The suggestion ends at its first closing bracket that `rest` already supplies.
        may_close = max(0, len(unpaired(typed).opening) - closed_later)
        if surplus := unpaired(suggestion).closing[may_close:]:
            suggestion = suggestion[: surplus[0]]
    return _before_repeat(suggestion, rest)


def _before_repeat(suggestion: str, rest: str) -> str:
    """Cut the suggestion where it begins to repeat `rest`: before ` + count`, `total + count` becomes `total`."""
    code = rest.strip()
    line = suggestion.rstrip()
    overlaps = range(min(len(line), len(code)), 0, -1)  # the sizes of its end that may start `rest`, longest first
    cuts = [len(line) - size for size in overlaps if code.startswith(line[-size:]) and not _splits_word(code, size)]
    cuts.append(line.rfind(code))  # its last copy of the whole `rest`, or -1
    for place in cuts:
        # A cut must not drop a closing bracket whose opening one is in the kept part or before the cursor.
        drops_bracket = unpaired(line[:place]).opening or unpaired(line[place:]).closing
        if place >= 0 and not _splits_word(line, place) and not drops_bracket:
            return line[:place].rstrip() if rest[0].isspace() else line[:place]  # no space is doubled
    return suggestion


def _splits_word(text: str, place: int) -> bool:
    return place > 0 and bool(_WORD.match(text, place - 1))


def unpaired(text: str) -> Unpaired:
    """Find the unpaired brackets outside strings. Any kinds make a pair, and an unclosed string counts as opening."""
    closing: list[int] = []
    opening: list[int] = []
    for match in _STRING_OR_BRACKET.finditer(text):
        token = match[0]
        is_open_string = token[0] in _QUOTES and not token[1:].endswith(token[0])
        if token in "([{" or is_open_string:
            opening.append(match.start())
        elif token in ")]}" and opening:
            opening.pop()
        elif token in ")]}":
            closing.append(match.start())
    return Unpaired(closing, opening)

"""Reads a regular expression into an `Expression`, with the parser of Python's own `re`."""

import re
from functools import cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from tabby_core.runtime.cache_scope import scoped_lru_cache
from tabby_core.syntax.grammar.export.expressions import (
    ANY_LETTER,
    ANY_TEXT,
    LAST_CODE_POINT,
    Expression,
    Ranges,
    Verbatim,
    choice,
    letters,
    literal,
    merge,
    other_than,
    repeat,
    sequence,
)

_NESTED_CLASS = re.compile(r"\[\^?\[|:\]\]|&&|--|~~|\|\|")  # llguidance gives these a meaning that `re` does not
_CATEGORIES = {"DIGIT": r"\d+", "WORD": r"\w+", "SPACE": r"[^\S\x1c-\x1f]+"}


@scoped_lru_cache(128)
def regex(pattern: str) -> Expression:
    """Return the texts that match the whole pattern, which is in llguidance's syntax."""
    try:
        if _NESTED_CLASS.search(pattern):
            raise NotImplementedError
        parsed = _parser.parse(pattern)
        return _sequence(parsed, parsed.state.flags)
    except (NotImplementedError, re.error, OverflowError):
        return Verbatim(f"/{pattern}/", ANY_TEXT)  # this allows any text, except on an engine that runs llguidance


def _sequence(items: Any, flags: int) -> Expression:
    if flags & re.IGNORECASE:
        raise NotImplementedError
    return sequence(*(_item(str(kind), value, flags) for kind, value in items))


def _item(kind: str, value: Any, flags: int) -> Expression:
    """Convert one node of `re`'s parse tree. Anchors, look-arounds and back-references are not supported."""
    match kind:
        case "LITERAL":
            return literal(chr(value))
        case "NOT_LITERAL":
            return letters(other_than([(value, value)]))
        case "ANY":
            return ANY_LETTER if flags & re.DOTALL else letters(other_than([(ord("\n"), ord("\n"))]))
        case "IN":  # a class such as [^a-z]; a negation is its first member
            ranges = [pair for member_kind, member in value for pair in _ranges(str(member_kind), member)]
            first_kind, _ = value[0]
            return letters(other_than(ranges) if str(first_kind) == "NEGATE" else ranges)
        case "BRANCH":
            _, options = value
            return choice(*(_sequence(option, flags) for option in options))
        case "SUBPATTERN":
            _group, added, removed, body = value
            return _sequence(body, (flags | added) & ~removed)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, body = value
            return repeat(_sequence(body, flags), least, None if most is _parser.MAXREPEAT else most)
    raise NotImplementedError


def _ranges(kind: str, value: Any) -> Ranges:
    r"""Return the code points of one member of a class: a letter, a range, or a category such as \d or \W."""
    match kind:
        case "LITERAL":
            return ((value, value),)
        case "RANGE":
            return (value,)
        case "CATEGORY":
            _, _, name = str(value).rpartition("_")  # the value is, for example, CATEGORY_NOT_DIGIT
            ranges = _category(name)
            return other_than(ranges) if "_NOT_" in str(value) else ranges
    return ()


@cache
def _category(name: str) -> Ranges:
    everything = "".join(map(chr, range(LAST_CODE_POINT + 1)))
    return merge((run.start(), run.end() - 1) for run in re.finditer(_CATEGORIES[name], everything))

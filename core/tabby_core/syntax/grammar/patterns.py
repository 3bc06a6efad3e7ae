"""A schema's pattern may match anywhere unless it is anchored; a lexer's matches the whole text."""

import re
from functools import lru_cache

import llguidance

from tabby_core.syntax.grammar.matcher import BYTES, Grammar
from tabby_core.syntax.grammar.rules import GrammarError

_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_ANYTHING = "(?s:.*)"


def search_pattern(pattern: str) -> str:
    """The terminal for the texts in which the pattern is found. An anchor binds only its own alternative."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    return f"/{'|'.join(map(_whole, alternatives))}/"


def pattern_without(tag: str) -> str:
    """Return a pattern for the texts that do not hold this tag.

    If the tag's first letter recurs in it, the pattern also rules out the part of the tag before that place.
    """
    first, rest = re.escape(tag[0]), tag[1:].partition(tag[0])[0]
    after_first = ""  # any run without the first letter that does not begin with the rest
    for letter in map(re.escape, reversed(rest)):
        goes_on = f"|{letter}{after_first}" if after_first else ""
        after_first = f"(?:[^{first}{letter}][^{first}]*{goes_on})?"
    return f"^[^{first}]*(?:{first}{after_first})*$" if rest else f"^[^{first}]*$"


def may_match(pattern: str, text: str) -> bool:
    """True also if the pattern cannot be compiled. Not by `re`, which a client's pattern could keep busy for ever."""
    try:
        return _grammar(pattern).accepts(text)
    except GrammarError:
        return True


def _whole(atoms: list[str]) -> str:
    starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
    core = llguidance.regex_to_lark("".join(atoms[starts : len(atoms) - ends]), "dw")
    return f"{'' if starts else _ANYTHING}({core}){'' if ends else _ANYTHING}"


@lru_cache(maxsize=64)
def _grammar(pattern: str) -> Grammar:
    return Grammar(BYTES, f"start: {search_pattern(pattern)}")

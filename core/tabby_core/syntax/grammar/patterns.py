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

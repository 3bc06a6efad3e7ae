"""Turns a schema's pattern, which may match anywhere in a string, into a lexer's, which must match all of it."""

import re
from typing import NamedTuple

import llguidance

from tabby_core.runtime.cache_scope import scoped_lru_cache
from tabby_core.syntax.grammar.matcher import BYTES, Grammar
from tabby_core.syntax.grammar.rules import MAX_FORCED_CHARACTERS, GrammarError

MAX_PATTERN_CHARACTERS = 60_000
MAX_PATTERN_ATOMS_IN_A_ROW = 2000  # llguidance recurses over them

# A bracket that is never closed takes the rest of the pattern. Otherwise many of them would take quadratic time.
_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*+\]?"
# An atom is an escape, a class, a count such as {3,5}, or any other single character.
_ATOM = re.compile(rf"\\[a-zA-Z]\{{[^}}]*+\}}?|\\.|{_CLASS}|\{{[\d\s]++(?:,[\d\s]*+)?\}}|.", re.DOTALL)
_ANYTHING = "(?s:.*)"


class _Group(NamedTuple):
    """How many characters a group in a pattern demands, as far as it has been read."""

    alternatives: list[int]  # for each alternative that has ended
    parts: list[int]  # for each part of the present alternative


def why_too_large(pattern: str) -> str:
    """Return why llguidance must not be given this pattern, or the empty string if it may."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        return f"it has more than {MAX_PATTERN_CHARACTERS} characters"
    open_groups = [_Group([], [])]
    for atom in _ATOM.findall(f"({pattern})"):
        group = open_groups[-1]
        if atom == "(":
            open_groups.append(_Group([], []))
        elif atom == "|":
            group.alternatives.append(sum(group.parts))
            group.parts.clear()
        elif atom == ")" and len(open_groups) > 1:
            open_groups.pop()
            open_groups[-1].parts.append(max([*group.alternatives, sum(group.parts)]))
        elif len(atom) > 1 and atom[0] == "{" and group.parts:
            group.parts[-1] *= max(_least_repeats(atom), 1)
        elif atom not in "?*+^$:":
            group.parts.append(1)
        parts = open_groups[-1].parts
        if len(parts) > MAX_PATTERN_ATOMS_IN_A_ROW:
            return f"it has more than {MAX_PATTERN_ATOMS_IN_A_ROW} parts in a row"
        if parts and parts[-1] > MAX_FORCED_CHARACTERS:
            return f"it requires more than {MAX_FORCED_CHARACTERS} characters"
    return ""


def search_pattern(pattern: str) -> str:
    """Return the terminal for the texts in which the pattern is found. An anchor binds only its own alternative."""
    return f"/{'|'.join(map(_whole, _alternatives(pattern)))}/"


def without_anchors(pattern: str) -> str:
    """Return a pattern that must match a whole text without the ^ and $ around its alternatives, which add nothing."""
    return "|".join(map(_unanchored, _alternatives(pattern)))


def pattern_without(tag: str) -> str:
    """Return a pattern for the texts that do not hold this tag.

    The pattern cuts a text before each place where the tag's first letter stands, and no piece may begin with the tag.
    For `<ab`, what follows each `<` is nothing, or begins with no `a`, or is an `a` that no `b` follows. If the first
    letter recurs in the tag, the pattern also rules out the part of the tag before that place.
    """
    first = re.escape(tag[0])
    other_letters, _, _ = tag[1:].partition(tag[0])
    up_to_next_cut = f"[^{first}]*"
    if not other_letters:
        return f"^{up_to_next_cut}$"
    # This is built from the last letter back. At each letter a piece may end, differ from the tag, or follow it.
    rest_of_piece = ""
    for letter in map(re.escape, reversed(other_letters)):
        differs = f"[^{first}{letter}]{up_to_next_cut}"
        or_follows = f"|{letter}{rest_of_piece}" if rest_of_piece else ""  # the last letter would complete the tag
        rest_of_piece = f"(?:{differs}{or_follows})?"
    return f"^{up_to_next_cut}(?:{first}{rest_of_piece})*$"


def may_match(pattern: str, text: str) -> bool:
    """Return whether the pattern is found in the text, or cannot be compiled. Unlike `re`, this takes linear time."""
    try:
        return _grammar(pattern).accepts(text)
    except GrammarError:
        return True


def _least_repeats(count: str) -> int:
    """Return the 3 of a count such as {3,5}."""
    least, _, _ = count.strip("{}").partition(",")
    digits = "".join(least.split())
    return int(digits[:12] or "0")  # twelve digits are far past the limit already


def _alternatives(pattern: str) -> list[list[str]]:
    """Return the atoms of each alternative that is in no group."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        if atom == "(":
            depth += 1
        elif atom == ")":
            depth -= 1
        if atom == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    return alternatives


def _unanchored(atoms: list[str]) -> str:
    start = 1 if atoms[:1] == ["^"] else 0
    end = -1 if atoms[-1:] == ["$"] else None
    return "".join(atoms[start:end])


def _whole(atoms: list[str]) -> str:
    core = llguidance.regex_to_lark(_unanchored(atoms), use_ascii="dw")
    before = "" if atoms[:1] == ["^"] else _ANYTHING
    after = "" if atoms[-1:] == ["$"] else _ANYTHING
    return f"{before}({core}){after}"


@scoped_lru_cache(64)
def _grammar(pattern: str) -> Grammar:
    if reason := why_too_large(pattern):
        raise GrammarError(reason)
    return Grammar(BYTES, f"start: {search_pattern(pattern)}")

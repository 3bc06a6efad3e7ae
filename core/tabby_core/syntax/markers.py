"""Searches text for any of many strings with one regular expression.

The pattern is a prefix tree, because a tokenizer may have thousands of added tokens, and a flat list of alternatives
would try each of them in turn.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

_NOTHING = "(?!)"


def any_of(strings: Iterable[str]) -> str:
    """Return a regular expression that matches any of these strings, and prefers the longest."""
    strings = sorted(set(strings))
    branches = [re.escape(first) + any_of(tails) for first, tails in _by_first_letter(strings).items()]
    # One string ends here, so the rest is optional. The ? is greedy, which prefers the longer ones.
    if "" in strings:
        return f"(?:{'|'.join(branches)})?" if branches else ""
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or _NOTHING})"


class Markers:
    """Compiled searches for a set of markers. Threads may share them."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        self.beginnings = frozenset(string[:length] for string in strings for length in range(1, len(string)))
        beginnings_by_letter = _by_first_letter(sorted(self.beginnings))
        branches = []
        for first, tails in _by_first_letter(sorted(strings)).items():
            cut_short = any_of(beginnings_by_letter.get(first, ())) + r"\Z"
            branches.append(f"{re.escape(first)}(?:{cut_short}|{any_of(tails)})")
        # This also finds the start of a marker at the very end of the text, where the next chunk may complete it.
        self.find = re.compile("|".join(branches) or _NOTHING).search
        self.find_whole = re.compile(any_of(strings)).search


@lru_cache(maxsize=512)
def markers(*strings: str) -> Markers:
    return Markers(tuple(filter(None, strings)))


def _by_first_letter(strings: list[str]) -> dict[str, list[str]]:
    """Group sorted strings, so that ["ab", "ac", "b"] gives {"a": ["b", "c"], "b": [""]}."""
    groups = groupby(filter(None, strings), lambda string: string[0])
    return {first: [string[1:] for string in group] for first, group in groups}

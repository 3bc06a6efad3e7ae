"""Compares runs of tokens."""

from collections.abc import Sequence


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Return how many items two sequences of one type share at their start. It compares slices, which is done in C."""
    at_least = 0
    at_most = min(len(first), len(second))
    while at_least < at_most:
        middle = (at_least + at_most + 1) // 2
        if first[at_least:middle] == second[at_least:middle]:
            at_least = middle
        else:
            at_most = middle - 1
    return at_least

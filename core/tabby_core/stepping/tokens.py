"""Compares runs of tokens."""

from array import array

import numpy as np


def common_prefix(first: "array[int]", second: "array[int]") -> int:
    """Return how many tokens the two have in common at their start."""
    length = min(len(first), len(second))
    differs = np.asarray(first)[:length] != np.asarray(second)[:length]
    return int(differs.argmax()) if differs.any() else length

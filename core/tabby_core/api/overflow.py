"""Tries again with less of a prompt that may be cut anywhere, such as the code around a cursor."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from tabby_core.api.errors import ContextOverflowError

T = TypeVar("T")

_MOST_HALVINGS = 6


async def halving_on_overflow(attempt: Callable[[float], Awaitable[T]]) -> T:
    """Call `attempt` with the share of its usual room that the prompt may take: 1, halved after each overflow.

    A prompt that was cut to fit can still overflow, because a remote model's context and token counts may be estimates.
    """
    for halvings in range(_MOST_HALVINGS):
        with suppress(ContextOverflowError):
            return await attempt(0.5**halvings)
    return await attempt(0.5**_MOST_HALVINGS)

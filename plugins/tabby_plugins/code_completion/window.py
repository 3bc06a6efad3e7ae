"""Trims a file to the part around the cursor that fits in a number of tokens, which is called the room.

Text is taken in blocks, outward from the cursor, so the work depends on the room and not on the file's size. Block
borders are measured from the start of the prefix and of the suffix, so typing does not move them. The prompt therefore
starts at the same place for many keystrokes, and the engine can reuse its cache.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

Count = Callable[[str], Awaitable[int]]  # returns the number of tokens in a text

_BLOCK = 256  # characters
_SUFFIX_SHARE = 4  # when both sides are long, the suffix gets a quarter of the room


class _Taken(NamedTuple):
    characters: int
    tokens: int


async def around_cursor(prefix: str, suffix: str, room: int, count: Count) -> tuple[str, str]:
    """Return the end of the prefix and the start of the suffix that fit in `room` tokens together."""
    # Every token has at least one byte, so a text this short fits without counting.
    if len(prefix) + len(suffix) <= room and len((prefix + suffix).encode()) <= room:
        return prefix, suffix
    # The suffix reserves up to its share, and the prefix may take all the rest.
    reserved = await _take(_blocks_forward(suffix), room // _SUFFIX_SHARE, count)
    before = await _take(_blocks_backward(prefix), room - reserved.tokens, count, backward=True)
    # If the prefix was trimmed, the suffix gets a fixed share. The room that is left over changes with every keystroke,
    # which would spoil the cache in layouts that put the suffix first.
    suffix_room = room - before.tokens if before.characters == len(prefix) else room // _SUFFIX_SHARE
    after = await _take(_blocks_forward(suffix), suffix_room, count)
    return prefix[len(prefix) - before.characters :], suffix[: after.characters]


async def _take(blocks: Iterable[str], room: int, count: Count, *, backward: bool = False) -> _Taken:
    """Return the size of the first blocks that fit in `room`. With `backward`, they lie before the cursor."""
    characters = used = 0
    for block in blocks:
        tokens = await count(block)
        if used + tokens > room:
            if characters == 0:
                return await _take_part(block, room, count, backward=backward)
            break
        characters += len(block)
        used += tokens
    return _Taken(characters, used)


async def _take_part(block: str, room: int, count: Count, *, backward: bool) -> _Taken:
    """Do the work of `_take` when even the block next to the cursor is too large, by taking a part of it."""
    size = len(block)
    while size := size * 3 // 4:
        part = block[-size:] if backward else block[:size]
        tokens = await count(part)
        if tokens <= room:
            return _Taken(size, tokens)
    return _Taken(0, 0)


def _blocks_forward(text: str) -> Iterator[str]:
    borders = chain(_borders(text, range(0, len(text), _BLOCK)), [len(text)])
    return (text[start:end] for start, end in pairwise(borders))


def _blocks_backward(text: str) -> Iterator[str]:
    borders = chain([len(text)], _borders(text, range(0, len(text), _BLOCK)[::-1]))
    return (text[start:end] for end, start in pairwise(borders))


def _borders(text: str, positions: range) -> Iterator[int]:
    """Yield each position, moved back to the start of its line if that is less than a block away."""
    for position in positions:
        line_break = text.rfind("\n", max(0, position - _BLOCK), position)
        yield position if line_break < 0 else line_break + 1

"""Maps a slot's tokens to the model's positions.

The two are equal until an image is read by a model with M-RoPE, such as Qwen-VL. Its image tokens lie on a grid, and
the image takes only as many positions as the grid's longer side.
"""

import struct
from collections import defaultdict
from typing import NamedTuple

FORMAT_VERSION = 1  # of what `pack` writes; it is part of the runner's state key

_GRID = struct.Struct("<3i")
_COUNT = struct.Struct("<I")


class Grid(NamedTuple):
    """An image that has more tokens than positions."""

    start: int  # in tokens
    tokens: int
    positions: int


class Positions:
    """The image grids in each slot. It must be told of every change to a slot."""

    def __init__(self) -> None:
        self.grids: defaultdict[int, list[Grid]] = defaultdict(list)

    def of(self, slot: int, index: int) -> int:
        """Return the position of a slot's token. Inside a grid it is the grid's first, so a cut removes all of it."""
        saved = 0  # how many fewer positions than tokens the earlier grids take
        for grid in self.grids[slot]:
            if index < grid.start + grid.tokens:
                return min(index, grid.start) - saved
            saved += grid.tokens - grid.positions
        return index - saved

    def add_image(self, slot: int, start: int, tokens: int, positions: int) -> None:
        if positions != tokens:
            self.grids[slot].append(Grid(start, tokens, positions))

    def copy(self, source: int, target: int, length: int) -> None:
        """Give the target the grids of the source's first `length` tokens. The two may be the same slot."""
        self.grids[target] = [grid for grid in self.grids[source] if grid.start + grid.tokens <= length]

    def pack(self, slot: int) -> bytes:
        """Return the slot's grids and then their number, to be put after its saved state."""
        grids = self.grids[slot]
        return b"".join(_GRID.pack(*grid) for grid in grids) + _COUNT.pack(len(grids))

    def unpack(self, slot: int, state: memoryview) -> memoryview:
        """Read what `pack` wrote from the end of a saved state, and return what comes before it."""
        end = len(state) - _COUNT.size
        start = end - _GRID.size * int(_COUNT.unpack_from(state, end)[0])
        self.grids[slot] = [Grid(*fields) for fields in _GRID.iter_unpack(state[start:end])]
        return state[:start]

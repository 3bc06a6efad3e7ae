"""Token masks that need no grammar. A mask is an integer whose bit `i` allows token `i`."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice, takewhile


class Masks:
    """Makes and caches the masks for one vocabulary, on the engine's thread."""

    def __init__(self, pieces: Sequence[bytes], stop_ids: Iterable[int]) -> None:
        self._pieces = pieces
        self.size = (len(pieces) + 31) // 32 * 4  # in bytes, padded to whole 32-bit words like llguidance's
        self.everything = (1 << len(pieces)) - 1
        self.stops = self.only(stop_ids)
        self._running_past: dict[bytes, int] = {}

    @cached_property
    def _in_order(self) -> list[int]:
        return sorted(range(len(self._pieces)), key=self._pieces.__getitem__)

    def only(self, token_ids: Iterable[int]) -> int:
        bits = bytearray(self.size)
        for token_id in token_ids:
            bits[token_id >> 3] |= 1 << (token_id & 7)
        return int.from_bytes(bits, "little")

    def running_past(self, text: str) -> int:
        """Return the mask of the tokens that spell this text and then more. They sort directly after the text."""
        data = text.encode()
        if data not in self._running_past:
            later = islice(self._in_order, bisect_right(self._in_order, data, key=self._pieces.__getitem__), None)
            self._running_past[data] = self.only(takewhile(lambda id_: self._pieces[id_].startswith(data), later))
        return self._running_past[data]

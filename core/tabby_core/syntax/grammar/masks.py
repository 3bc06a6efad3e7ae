"""Token masks that need no grammar. A mask is an integer whose bit `i` allows token `i`."""

from collections.abc import Callable, Iterable, Sequence


class Masks:
    """Makes and caches the masks for one vocabulary. `GrammarCompiler` makes it, and the engine's thread uses it."""

    def __init__(self, pieces: Sequence[bytes], stop_ids: Iterable[int]) -> None:
        self._pieces = pieces
        self.size = (len(self._pieces) + 31) // 32 * 4  # in bytes
        self.everything = (1 << len(self._pieces)) - 1
        self.stops = self.only(stop_ids)
        self._known: dict[tuple[str, bytes], int] = {}

    def only(self, token_ids: Iterable[int]) -> int:
        bits = bytearray(self.size)
        for token_id in token_ids:
            bits[token_id >> 3] |= 1 << (token_id & 7)
        return int.from_bytes(bits, "little")

    def running_past(self, text: str) -> int:
        """Tokens that spell this text and then more."""
        data = text.encode()
        return self._matching("past", data, lambda piece: piece.startswith(data) and piece != data)

    def opening_with(self, letter: str) -> int:
        """Tokens that begin with this letter, after any whitespace."""
        data = letter.encode()
        return self._matching("opening", data, lambda piece: piece.lstrip().startswith(data))

    def opening_a_word(self) -> int:
        return self._matching("word", b"", lambda piece: piece[:1].isalnum())

    def _matching(self, kind: str, data: bytes, test: Callable[[bytes], bool]) -> int:
        if (kind, data) not in self._known:
            self._known[kind, data] = self.only(token_id for token_id, piece in enumerate(self._pieces) if test(piece))
        return self._known[kind, data]

"""Turns token ids into text as they arrive, without splitting a character whose bytes lie in several tokens."""

import codecs
from collections.abc import Iterable, Sequence


class Decoder:
    """Decodes the tokens of one sequence. Whoever follows that sequence makes one, and uses it on one thread."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def pending(self) -> bytes:
        """The first bytes of a character that is not yet complete."""
        return self._utf8.getstate()[0]

    def piece(self, token_id: int) -> bytes:
        """Return a token's bytes. An id past the vocabulary has none; a model's output layer may be that wide."""
        return self._pieces[token_id] if token_id < len(self._pieces) else b""

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._utf8.decode(b"".join(map(self.piece, token_ids)))


def text_of(token_ids: Iterable[int], pieces: Sequence[bytes]) -> str:
    """Return the text of these tokens at once. Each id must be in the vocabulary."""
    return b"".join(map(pieces.__getitem__, token_ids)).decode(errors="replace")

"""Finds where a prompt's last tokens may have been cut short, and which tokens can write that text again.

A text such as `retu` is encoded with tokens that the model has seldom seen before the rest of the word. Token healing
takes them off the prompt, and has the model write their text, which is called the stem, with tokens of its own choice.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tabby_core.api import Tokenizer

_MAX_TOKENS = 6  # in a stem
_ABOVE_ALL = b"\xff" * 8  # sorts after whatever may follow in a token, as UTF-8 never has this byte


class Stem(NamedTuple):
    """The end of a prompt that the model must write again."""

    text: str = ""
    tokens: int = 0  # how many of the prompt's tokens it takes


class TokensByText:
    """The ordinary tokens, sorted by their bytes. `TokenTables` makes it, and threads share it."""

    def __init__(self, tokenizer: Tokenizer, control_ids: Collection[int]) -> None:
        pieces = self.pieces = tokenizer.pieces
        self._control_ids = control_ids
        self._ids = sorted((id_ for id_ in range(len(pieces)) if self._is_ordinary(id_)), key=pieces.__getitem__)
        self._sorted = [pieces[id_] for id_ in self._ids]

    def stem(self, ids: Sequence[int]) -> Stem:
        """Return the end of the prompt, in whole tokens and characters, that a longer token could replace."""
        stem = Stem()
        text = b""
        is_open = False  # a longer token could start within `text`, and `stem` does not cover it yet
        last_ids = ids[1:][-_MAX_TOKENS:]  # the prompt's first token always stays
        for count, id_ in enumerate(reversed(last_ids), 1):
            if not self._is_ordinary(id_):
                break
            piece = self.pieces[id_]
            text = piece + text
            is_open = is_open or any(self._has_longer(text[start:]) for start in range(len(piece)))
            if is_open and _is_whole_text(text):
                stem = Stem(text.decode(), count)
                is_open = False
        return stem

    def agreeing_with(self, text: bytes) -> list[int]:
        """Return the tokens that start with this text, and those with which it starts."""
        shorter = (id_ for end in range(1, len(text)) for id_ in self._between(text[:end], text[:end] + b"\0"))
        return [*shorter, *self._between(text, text + _ABOVE_ALL)]

    def _has_longer(self, text: bytes) -> bool:
        return bisect_left(self._sorted, text + b"\0") < bisect_left(self._sorted, text + _ABOVE_ALL)

    def _between(self, first: bytes, end: bytes) -> list[int]:
        return self._ids[bisect_left(self._sorted, first) : bisect_left(self._sorted, end)]

    def _is_ordinary(self, id_: int) -> bool:
        return id_ < len(self.pieces) and id_ not in self._control_ids and bool(self.pieces[id_])


def _is_whole_text(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text

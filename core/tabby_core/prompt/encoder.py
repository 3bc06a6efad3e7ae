"""Encodes a prompt in which users' control tokens are escaped, and caches the ids of its parts.

A tokenizer encodes the text on either side of an added token separately. So a prompt is cut in front of such tokens,
and an agent that sends its whole conversation again pays only for the new turn.
"""

import re
from array import array
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice, pairwise

from cachetools import LRUCache

from tabby_core.api import AddedToken, ContextOverflowError, Tokenizer
from tabby_core.prompt.escaping import ESCAPE_MARK, unescaped
from tabby_core.runtime.cache_scope import scoped_cache
from tabby_core.runtime.worker_task import checkpoint
from tabby_core.syntax.markers import any_of

CACHED_CHARACTERS = 8_000_000

_COUNTED_EXCESS = 200_000  # up to this many tokens past the context, the error gives the prompt's exact length
_WINDOW = 1 << 16  # a long text is cut about this often, as a tokenizer needs 300 bytes of memory per character
_LONGEST_PIECE = 4 * _WINDOW  # here a text is cut even if that changes an id
_CONTEXT = 256  # the characters on each side of a cut that are encoded to see whether it changes an id
_PLACES = (re.compile(r"\w(?= \w)"), re.compile(r"\w(?=\W)|\W(?=\w)"))  # where a cut is likely to change no id
_TRIALS = 8  # the most cuts that are tried for each of those patterns
_ENTRY_COST = 100  # what a cache entry weighs beside its text


class Encoder:
    """Encodes the prompts of one model and template. `TokenTables` makes it, and any worker thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, added: Mapping[str, AddedToken], control: Collection[str], frequent: Collection[str]
    ) -> None:
        """`control` tokens are escaped in users' text. `frequent` ones, which frame each turn, are where to cut."""
        self._tokenizer = tokenizer
        self._control = re.compile(f"({any_of(control)})")
        self._control_ids = frozenset(added[token].id for token in control if token in added)
        self._cuts = re.compile(any_of(token for token in frequent if self._separates(token, added)))
        by_text = scoped_cache(LRUCache(CACHED_CHARACTERS, getsizeof=lambda entry: entry[1]), key=lambda text: text)
        self._piece = by_text(self._encode_piece)

    def encode(self, text: str, context_length: int | None = None) -> list[int]:
        """Return the text's ids. A text that is far past `context_length` is refused without counting the rest."""
        ids: list[int] = []
        for start, end in pairwise(chain([0], self._cut_points(text), [len(text)])):
            checkpoint()
            if context_length and len(ids) > context_length + _COUNTED_EXCESS:
                detail = f"The prompt has more than {len(ids)} tokens."
                raise ContextOverflowError(prompt_tokens=None, limit=context_length, detail=detail)
            piece_ids, _weight = self._piece(text[start:end])
            ids += piece_ids
        return ids

    def _cut_points(self, text: str) -> Iterator[int]:
        """Yield the places in front of frequent tokens, and further ones in a long text that has none."""
        last_cut = 0
        for start in range(0, len(text), _WINDOW):
            end = start + _WINDOW
            for match in self._cuts.finditer(text, start, end + _CONTEXT):
                if match.start() < end:
                    last_cut = match.start()
                    yield last_cut
            if last_cut < start and end < len(text):  # this window had no such token, and more text follows
                place = self._harmless_cut(text, start + _CONTEXT, end)
                if place is None and end - last_cut >= _LONGEST_PIECE:
                    place = self._outside_tokens(text, end - _CONTEXT)
                if place is not None:
                    last_cut = place
                    yield last_cut

    def _harmless_cut(self, text: str, start: int, end: int) -> int | None:
        """Try a few ends of words in this range, and return the first at which a cut changes no id, or None."""
        places = (match.end() for pattern in _PLACES for match in islice(pattern.finditer(text, start, end), _TRIALS))
        return next((place for place in places if self._may_cut(text, place)), None)

    def _outside_tokens(self, text: str, place: int) -> int:
        """Return this place, or else the start of a control token or an escape mark that lies close to it."""
        if match := self._control.search(text, place - _CONTEXT, place + _CONTEXT):
            return match.start()
        mark = text.find(ESCAPE_MARK, place - _CONTEXT, place + _CONTEXT)
        return place if mark < 0 else mark

    def _may_cut(self, text: str, place: int) -> bool:
        encode = self._tokenizer.encode
        before, after = text[place - _CONTEXT : place], text[place : place + _CONTEXT]
        return ESCAPE_MARK not in before + after and encode(before + after) == encode(before) + encode(after)

    def _encode_piece(self, text: str) -> "tuple[array[int], int]":
        """Return the ids of the text between two cuts, and their weight in the cache."""
        ids = self._with_escapes(text) if ESCAPE_MARK in text else self._tokenizer.encode(text)
        return array("I", ids), len(text) + _ENTRY_COST

    def _with_escapes(self, text: str) -> list[int]:
        """Encode a text in which the template's control tokens stay tokens, and the escaped ones become plain text."""
        ids: list[int] = []
        clean = ""  # the text since the last stretch that had an escape
        for stretch in self._control.split(text):
            if ESCAPE_MARK in stretch:
                ids += self._tokenizer.encode(clean) + self._plain(stretch)
                clean = ""
            else:
                clean += stretch
        return ids + self._tokenizer.encode(clean)

    def _plain(self, text: str) -> list[int]:
        """Return ordinary tokens for a text that has escapes, and never a control token's id."""
        ids = self._tokenizer.encode_plain(unescaped(text))
        if self._control_ids.isdisjoint(ids):
            return ids
        # Some vocabularies hold control tokens as ordinary words too. Encoding each side of a mark apart avoids those.
        return [id_ for part in text.split(ESCAPE_MARK) for id_ in self._tokenizer.encode_plain(part)]

    def _separates(self, token: str, added: Mapping[str, AddedToken]) -> bool:
        """Return whether a cut before the token is safe. It is not if the token strips spaces or lies in another."""
        encode = self._tokenizer.encode
        if any(token in other[1:] for other in added):
            return False
        after = token + " b"
        return all(encode(before + after) == encode(before) + encode(after) for before in ("a", "a \n", "a "))

"""Implements the server's `Tokenizer` on the vocabulary in a GGUF file."""

import re
from itertools import pairwise

from tabby_backends.llamacpp.vocabulary import Vocabulary
from tabby_core.api import Tokenizer

_SPACE_ABSORBER = "\x02"  # No vocabulary merges this character with the text after it.
_WINDOW = 2048  # characters; see `_cuts_in_long_runs`
_UNBROKEN = re.compile(r"\S+|[\W_]+")


class GgufTokenizer(Tokenizer):
    """Encodes text with llama.cpp, on any thread."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.pieces = vocabulary.pieces()
        self.bos_id = vocabulary.bos_id
        added = vocabulary.added_tokens
        self._added_ids = frozenset(token.id for token in added.values())

        # llama.cpp matches added tokens that are not special even when told not to, so plain text is cut inside them.
        # Added tokens that are a single character or only blanks are left alone, because they are ordinary text too.
        markers = [text for text, token in added.items() if not token.special and len(text.strip()) > 1]
        self._marker_start = re.compile(f"(?={'|'.join(map(re.escape, markers))})") if markers else None

        # SentencePiece puts a space before the text. A dummy first character takes that space, and its ids are dropped.
        first_id = vocabulary.tokenize("a", parse_special=False)[0]
        self._lead = _SPACE_ABSORBER if self.pieces[first_id].startswith(b" ") else ""
        self._lead_length = len(vocabulary.tokenize(self._lead, parse_special=False))

    def encode(self, text: str) -> list[int]:
        """Encode text in which special tokens count as such. Only its very start may get SentencePiece's space."""
        first, *others = _cut(text, self._cuts_in_long_runs(text, parse_special=True))
        first_ids = self._vocabulary.tokenize(first, parse_special=True)
        return first_ids + self._encode_without_space(others, parse_special=True)

    def encode_plain(self, text: str) -> list[int]:
        """Encode text as it stands: an added token's spelling stays text, and no space is put before it."""
        cuts = [match.start() + 1 for match in self._marker_start.finditer(text)] if self._marker_start else []
        parts = _cut(text, sorted(cuts + self._cuts_in_long_runs(text, parse_special=False)))
        return self._encode_without_space(parts, parse_special=False)

    def _encode_without_space(self, parts: list[str], *, parse_special: bool) -> list[int]:
        encoded = (self._vocabulary.tokenize(self._lead + part, parse_special=parse_special) for part in parts)
        return [token_id for ids in encoded for token_id in ids[self._lead_length :]]

    def _cuts_in_long_runs(self, text: str, *, parse_special: bool) -> list[int]:
        """Return the positions at which to cut very long words.

        For some vocabularies llama.cpp splits words with std::regex, which overflows the stack on a long one and ends
        the process. So each window of text that is all one word, or all blanks and punctuation, is cut in its middle.
        A window that holds an added token is left whole, because the token ends the word and must not be cut itself.
        """
        cuts = []
        for start in range(0, len(text) - _WINDOW, _WINDOW):
            window = text[start : start + _WINDOW]
            if _UNBROKEN.fullmatch(window):
                ids = self._vocabulary.tokenize(window, parse_special=parse_special)
                if self._added_ids.isdisjoint(ids):
                    cuts.append(start + _WINDOW // 2)
        return cuts


def _cut(text: str, positions: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *positions, len(text)])]

"""Generates random texts that a grammar allows, as a model would that picks any token which the mask permits."""

from collections.abc import Iterable
from random import Random

from llguidance import LLMatcher

from tabby_core.api import Tokenizer, ToolFormat
from tabby_core.syntax.grammar.compiler import GrammarCompiler
from tabby_core.syntax.grammar.matcher import Grammar
from tabby_core.syntax.literals import all_markers
from tabby_core.testing.formats.samples import FRAGMENTS

MOST_STEPS = 1500

_STOP = 256  # the stop token's id, which follows those of the bytes
_PUNCTUATION = "\"'}])>,:=\n"


class _SmallTokenizer(Tokenizer):
    """Has a token for each byte, a stop token, and a token for each given word."""

    def __init__(self, words: Iterable[str]) -> None:
        self.pieces = [*(bytes([byte]) for byte in range(256)), b"<stop>", *(word.encode() for word in words)]

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    encode_plain = encode


class Walker:
    """Compiles a format's grammars, checks texts against them, and generates texts from them."""

    def __init__(self, format_: ToolFormat) -> None:
        markers = all_markers(format_)
        words = [word for word in dict.fromkeys((*markers, *FRAGMENTS)) if len(word.encode()) > 1]
        tokenizer = _SmallTokenizer(words)
        ids = {piece: token_id for token_id, piece in enumerate(tokenizer.pieces)}
        self._pieces = tokenizer.pieces
        self._vocabulary = GrammarCompiler(tokenizer, [_STOP], ()).vocabulary
        self._structure = [_STOP, *(ids[text.encode()] for text in (*markers, *_PUNCTUATION))]
        self._awkward = [ids[text.encode()] for text in FRAGMENTS]

    def compile(self, grammar: str) -> LLMatcher:
        return Grammar(self._vocabulary, grammar).compiled()

    def refused(self, grammar: LLMatcher, text: str) -> str | None:
        """Return None if the grammar accepts the whole text, and otherwise the text from the first refused byte on."""
        matcher = grammar.deep_copy()
        data = text.encode()
        taken = matcher.try_consume_tokens(list(data))
        return None if taken == len(data) and matcher.is_accepting() else data[taken:].decode(errors="replace")

    def walk(self, grammar: LLMatcher, random: Random) -> str | None:
        """Return a random text that the grammar accepts, or None if the text did not end within `MOST_STEPS`."""
        matcher = grammar.deep_copy()
        data = b""
        for step in range(MOST_STEPS):
            if forced := matcher.compute_ff_bytes():  # the bytes that must come next
                matcher.consume_tokens(list(forced))
                data += forced
            allowed = matcher.compute_logit_bias()  # a byte for each token, which is 0 if it is forbidden
            assert not matcher.is_error(), f"the grammar failed after {data!r}: {matcher.get_error()}"
            token_id = self._choose(allowed, random, haste=min(0.2 + step / 150, 0.8))
            if token_id == _STOP:
                return data.decode()
            matcher.consume_token(token_id)
            data += self._pieces[token_id]
        return None

    def _choose(self, allowed: bytes, random: Random, haste: float) -> int:
        """Pick an allowed token. `haste` is the chance of preferring markers and punctuation, which end the text."""
        draw = random.random()
        favoured = self._structure if draw < haste else self._awkward
        choices = [token_id for token_id in favoured if allowed[token_id]]
        if not choices or draw >= 0.9:  # one pick in ten is from the whole vocabulary
            choices = [token_id for token_id in range(len(self._pieces)) if allowed[token_id]]
        return random.choice(choices)

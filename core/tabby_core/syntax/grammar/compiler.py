"""Compiles grammars for one model's vocabulary."""

from collections.abc import Collection, Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from tabby_core.api import Tokenizer
from tabby_core.syntax.grammar.cache import caching_compiler
from tabby_core.syntax.grammar.masks import Masks
from tabby_core.syntax.grammar.matcher import Grammar, Matcher


class _Table:
    """A tokenizer, in the shape that llguidance wraps."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, banned_ids: Collection[int], stop_id: int) -> None:
        self.tokens = list(tokenizer.pieces)
        self.special_token_ids = sorted(banned_ids)
        self.eos_token_id = stop_id
        self._tokenizer = tokenizer
        self._banned_ids = banned_ids

    def __call__(self, text: str) -> list[int]:
        """Encode markers as their own tokens, unless that changes the text or gives an id that no grammar allows."""
        ids = self._tokenizer.encode(text)
        spells_text = b"".join(self.tokens[id_] for id_ in ids) == text.encode()
        if spells_text and not any(id_ in self._banned_ids for id_ in ids):
            return ids
        return self._tokenizer.encode_plain(text)


class GrammarCompiler:
    """Compiles and caches the grammars of one model. It is made when the model loads, and used on any thread."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int], banned_ids: Collection[int]) -> None:
        """No grammar allows a banned id, and only a finished one allows a stop id."""
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        # These become special tokens, which llguidance never matches by their text.
        table = _Table(tokenizer, {*banned_ids, *stop_ids}, stop_ids[0])
        self.masks = Masks(tokenizer.pieces, stop_ids)
        self.letter_id = tokenizer.encode_plain("x")[-1]  # stands for any ordinary text
        self.encode = table.__call__
        self.vocabulary = LLTokenizer(TokenizerWrapper(table), eos_token=list(stop_ids))
        self.compile = caching_compiler(self.vocabulary)

    def after(self, grammar: Grammar, text: str) -> Matcher | None:
        """Return a matcher that has read this text, or None if the grammar forbids the text."""
        matcher = grammar.matcher()
        return matcher if matcher.consume(self.encode(text) if text else []) else None

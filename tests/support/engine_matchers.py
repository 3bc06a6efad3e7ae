"""xgrammar and llguidance as a remote engine runs them, on a small vocabulary whose markers are special tokens."""

import re

import xgrammar
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tabby_core.syntax.grammar.export.gbnf import write_gbnf
from tabby_core.syntax.grammar.export.lark_writer import write_lark
from tabby_core.testing.formats.samples import FRAGMENTS

EOS = 256
MOST_STEPS = 1000


class Vocabulary:
    """Every byte, an EOS token, these special tokens, and some awkward words."""

    bos_token_id, eos_token_id = None, EOS

    def __init__(self, special=(), markers=()):
        self.special = {token: EOS + 1 + index for index, token in enumerate(dict.fromkeys(special))}
        self.markers = markers
        words = [word for word in dict.fromkeys((*markers, *FRAGMENTS)) if len(word.encode()) > 1]
        words = [word for word in words if not any(token in word for token in special)]
        self.tokens = [bytes([byte]) for byte in range(256)] + [w.encode() for w in ("<eos>", *self.special, *words)]
        self.special_token_ids = [EOS, *self.special.values()]
        self.structure = [*self.special_token_ids, *b"\"'}])>,:=\n"]
        self.structure += [self.tokens.index(word.encode()) for word in words if word in markers]

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())

    def encode(self, text):
        pattern = "|".join(map(re.escape, sorted(self.special, key=len, reverse=True))) or "(?!)"
        pieces = re.split(f"({pattern})", text)
        return [id_ for piece in pieces for id_ in ([self.special[piece]] if piece in self.special else self(piece))]


class EngineMatcher:
    """One compiled grammar. A subclass has `start`, `allowed` and `consume`."""

    def accepts(self, text):
        self.start()
        return all(map(self.consume, self.vocabulary.encode(text))) and EOS in self.allowed()

    def walk(self, random):
        """Return what a model writes that picks any allowed token, or None if it does not come to an end."""
        self.start()
        vocabulary, data = self.vocabulary, b""
        for step in range(MOST_STEPS):
            allowed = self.allowed()
            assert allowed, f"no token may follow {data!r}"
            favoured = vocabulary.structure if random.random() < min(0.3 + step / 150, 0.8) else range(EOS, 400)
            token = random.choice([id_ for id_ in favoured if id_ in allowed] or sorted(allowed))
            if token == EOS:
                return data.decode(errors="replace")
            assert self.consume(token)
            data += vocabulary.tokens[token]
        return None


class Xgrammar(EngineMatcher):
    def __init__(self, expression, vocabulary):
        self.vocabulary = vocabulary
        info = xgrammar.TokenizerInfo(vocabulary.tokens, stop_token_ids=[EOS])
        self._grammar = xgrammar.GrammarCompiler(info, max_threads=1).compile_grammar(write_gbnf(expression))
        self._mask = xgrammar.allocate_token_bitmask(1, len(vocabulary.tokens))

    def start(self):
        self._matcher = xgrammar.GrammarMatcher(self._grammar)
        self.consume = self._matcher.accept_token

    def allowed(self):
        self._matcher.fill_next_token_bitmask(self._mask)
        bits = int.from_bytes(self._mask.numpy().tobytes(), "little")
        # xgrammar lets a class match bytes that are not UTF-8, which a model does not write.
        return {id_ for id_ in (*range(128), *range(EOS, len(self.vocabulary.tokens))) if bits >> id_ & 1} or {
            id_ for id_ in range(128, EOS) if bits >> id_ & 1
        }


class Guidance(EngineMatcher):
    def __init__(self, expression, vocabulary):
        self.vocabulary = vocabulary
        tokenizer = LLTokenizer(TokenizerWrapper(vocabulary))
        self._grammar = LLMatcher(
            tokenizer, write_lark(expression, vocabulary.special, vocabulary.markers), log_level=0
        )
        assert not self._grammar.is_error(), self._grammar.get_error()

    def start(self):
        self._matcher = self._grammar.deep_copy()

    def consume(self, token):
        return self._matcher.try_consume_tokens([token]) == 1

    def allowed(self):
        bias = self._matcher.compute_logit_bias()
        assert not self._matcher.is_error(), self._matcher.get_error()
        return {id_ for id_ in range(len(self.vocabulary.tokens)) if bias[id_]}

"""Compiled grammars, and the matchers that follow one text through them.

All llguidance matchers that are copied from one grammar share its lexer. When that lexer passes one of its limits,
every copy breaks, and a broken copy looks at first as if it had merely refused a token. The two classes here tell those
cases apart, and replace a broken lexer, so that one request's failure never changes the masks of another.
"""

import threading
from collections.abc import Sequence

from llguidance import LLMatcher, LLTokenizer

from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.grammar.trial_child import LIMITS

BYTES = LLTokenizer("byte")  # a vocabulary in which each byte is a token


class Grammar:
    """A grammar that is compiled for one vocabulary. Requests on any thread may share it."""

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        """Compile the Lark source, which blocks. Raise `GrammarError` if no text can begin under it."""
        self.size = 0  # about how many bytes it takes, if a cache has had that measured
        self._vocabulary = vocabulary
        self._source = source
        self._lock = threading.Lock()
        self._compiled: LLMatcher | None = None
        compiled = self.compiled()
        if "symbols.len()" in compiled.get_error():  # llguidance's error for a grammar with too many symbols
            raise GrammarError("it is too large for one grammar: send fewer or smaller schemas")
        first_step = compiled.deep_copy()  # some faults show only when a mask is computed
        if not any(first_step.compute_bitmask()) or first_step.is_error():
            raise GrammarError(_first_line(compiled.get_error() or first_step.get_error()) or "nothing satisfies it")

    def matcher(self) -> "Matcher":
        return Matcher(self)

    def compiled(self) -> LLMatcher:
        """Return llguidance's matcher at the start of the grammar. It is shared, so copy it before use."""
        with self._lock:
            if self._compiled is None:
                self._compiled = LLMatcher(self._vocabulary, self._source, log_level=0, limits=LIMITS)
            return self._compiled

    def discard(self, broken: LLMatcher) -> None:
        """Forget a compilation whose lexer has failed, so that the next use compiles the grammar again."""
        with self._lock:
            if self._compiled is broken:
                self._compiled = None

    def accepts(self, text: str) -> bool:
        """Return whether the text is a whole match. The grammar must be compiled for `BYTES`."""
        matcher = self.matcher()
        return matcher.consume(list(text.encode())) and matcher.is_complete


class Matcher:
    """The position of one text in a grammar, for one thread at a time. Past a limit, it raises `GrammarError`."""

    def __init__(self, grammar: Grammar) -> None:
        self.tokens: list[int] = []  # all that it has consumed
        self._grammar = grammar
        self._restart()

    @property
    def is_complete(self) -> bool:
        """Whether the text may end here."""
        return self._matcher.is_accepting()

    @property
    def is_finished(self) -> bool:
        """Whether the text must end here."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allows(self, token_id: int) -> bool:
        return self._matcher.validate_tokens([token_id]) == 1

    def consume(self, token_ids: Sequence[int]) -> bool:
        """Advance by these tokens, up to the first that the grammar forbids. Return whether it allowed them all."""
        taken = self._matcher.try_consume_tokens(list(token_ids))
        self.tokens += token_ids[:taken]
        if taken == len(token_ids):
            return True
        # A broken lexer reports itself only when a mask is computed, and `mask` then replaces it.
        old_matcher = self._matcher
        self.mask()
        return self._matcher is not old_matcher and self._consume_after_repair(token_ids[taken:])

    def mask(self) -> bytes:
        """Return one bit for each token, which is set if the token may come next."""
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self._grammar.discard(self._origin)
            self._restart()
            mask = self._matcher.compute_bitmask()
            self._raise_if_broken()
        return mask

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def rewind_to(self, length: int) -> None:
        count = len(self.tokens) - length
        del self.tokens[length:]
        if count and not self._matcher.rollback(count):
            self._restart()  # llguidance cannot roll back in a grammar that has lazy lexemes

    def _consume_after_repair(self, token_ids: Sequence[int]) -> bool:
        taken = self._matcher.try_consume_tokens(list(token_ids))
        self.tokens += token_ids[:taken]
        self._matcher.compute_bitmask()
        self._raise_if_broken()
        return taken == len(token_ids)

    def _restart(self) -> None:
        self._origin = self._grammar.compiled()  # remembered so that it can be discarded if its lexer breaks
        self._matcher = self._origin.deep_copy()
        if self.tokens:
            self._matcher.consume_tokens(self.tokens)

    def _raise_if_broken(self) -> None:
        if self._matcher.is_error():
            self._grammar.discard(self._origin)
            raise GrammarError(_first_line(self._matcher.get_error()))


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:300]

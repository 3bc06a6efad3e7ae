"""Keeps compiled grammars, up to a bound on their memory. An agent sends the same tools with every request."""

import threading
from collections.abc import Callable, Hashable

from cachetools import LRUCache, cached
from llguidance import LLTokenizer

from tabby_core.runtime.cache_scope import current_scope
from tabby_core.syntax.grammar.matcher import Grammar
from tabby_core.syntax.grammar.trial import try_in_child

CACHED_BYTES = 128 * 2**20

_BYTES_FOR_MASKS = 2 * 2**20  # a grammar grows as its lexer meets new text
_BYTES_PER_CHARACTER = 50  # of the source, where the child cannot measure its memory


def caching_compiler(vocabulary: LLTokenizer) -> Callable[[Hashable, Callable[[], str]], Grammar]:
    """Return a function that compiles grammars for one vocabulary, and keeps them. Any worker thread may call it."""
    grammars: LRUCache[Hashable, Grammar] = LRUCache(CACHED_BYTES, lambda grammar: grammar.size)

    # The condition makes simultaneous requests for one key wait for a single compilation. The scope keeps the entries
    # of different API keys apart.
    @cached(grammars, key=lambda key, _write: (current_scope(), key), condition=threading.Condition())
    def compile_(_key: Hashable, write_source: Callable[[], str]) -> Grammar:
        """Return the grammar that is cached under this key, or else compile the source, which blocks."""
        source = write_source()
        # A child process compiles it first, which refuses a grammar that is too large and measures its memory.
        size = max(try_in_child(source), len(source) * _BYTES_PER_CHARACTER)
        grammar = Grammar(vocabulary, source)
        grammar.size = min(size + _BYTES_FOR_MASKS, CACHED_BYTES)
        return grammar

    return compile_

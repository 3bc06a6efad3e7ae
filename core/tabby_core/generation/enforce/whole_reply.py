"""Gives an engine that enforces grammars by itself the grammar of a reply, from any point in that reply."""

import logging
import threading
from collections.abc import Hashable

import msgspec
from cachetools import LRUCache

from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.model import Model
from tabby_core.runtime.cache_scope import current_scope, scoped_cache
from tabby_core.syntax.grammar.export.expressions import NOTHING, Expression
from tabby_core.syntax.grammar.export.gbnf import write_gbnf
from tabby_core.syntax.grammar.export.lark_writer import write_lark
from tabby_core.syntax.grammar.export.replies import ReplyGrammar
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.grammar.trial import try_in_child
from tabby_core.syntax.literals import all_markers, markers_in

logger = logging.getLogger(__name__)

MAX_CONTINUED_CHARACTERS = 500_000

# An agent sends the same tools with every request, so both the grammars and their texts are cached.
# An entry is weighed by the characters of its schemas or its text, as its memory grows with them.
_CACHED_CHARACTERS = 1_000_000
_ENTRY_COST = 20_000  # what an entry weighs beside its characters
_grammars: LRUCache[Hashable, tuple[ReplyGrammar, int]] = LRUCache(_CACHED_CHARACTERS, lambda entry: _weight(entry[1]))
_texts: LRUCache[Hashable, str] = LRUCache(_CACHED_CHARACTERS, lambda text: _weight(len(text)))
_lock = threading.Lock()


class WholeReplyGrammar:
    """One request's grammar, in the syntax of its engine. It is made and used on worker threads, as it blocks."""

    def __init__(self, needs: ReplyRequirements, model: Model, chat: ChatSetup) -> None:
        self._syntax = model.engine.grammar_syntax
        format_ = needs.format
        added = model.facts.added_tokens
        format_markers = all_markers(format_) if format_ else ()
        # The fixed texts of the format and of the reasoning, such as </think>. Free text may hold their tokens.
        self._markers = (*format_markers, *markers_in((needs.opener, needs.closer)))
        # A Lark grammar must name special tokens by their ids. llguidance takes an added token for a special one if it
        # is marked as special or looks like a tag.
        self._tokens = {
            token: added[token].id
            for token in sorted((*chat.marker_tokens, *chat.stop_tokens))
            if added[token].special or (token.startswith("<") and token.endswith(">"))
        }
        eos_token = model.facts.named_tokens.get("eos_token")
        start = needs.start
        if not needs.has_free_text:  # a model that is not known to reason must begin a required call or answer at once
            start = "closed"
        elif needs.messages:  # each message's header says anew whether reasoning follows
            start = "undecided"
        grammar = ReplyGrammar(
            format=format_,
            names=[tool.name for tool in needs.tools],
            only_name=needs.only_name,
            masked=needs.tools if needs.masks_calls else (),
            call_required=needs.call_required,
            parallel=needs.parallel,
            answer=needs.constraint,
            start=start,
            reasoning_tags=(needs.opener, needs.closer),
            calls_in_reasoning=needs.parse_options.calls_in_reasoning,
            # An engine allows its end-of-sequence token anyway, but any other stop token only if the grammar has it.
            stop_tokens=tuple(token for token in chat.stop_tokens if token != eos_token),
        )
        # An equal grammar from the cache is used in place of the new one, because it keeps what it has built.
        fields = msgspec.json.encode(vars(grammar) | {"format": None})
        with _lock:
            self._grammar, _ = _grammars.setdefault((current_scope(), format_, fields), (grammar, len(fields)))

    def after(self, written: str, *, skip_reasoning: bool = False) -> str | None:
        """Return the grammar of what may follow this start of the reply, or None if it is forbidden or too large."""
        if len(written) > MAX_CONTINUED_CHARACTERS:
            return None
        try:
            reply = self._grammar.after_reasoning if skip_reasoning else self._grammar.whole
            rest = reply.after(written)
            return None if rest is NOTHING else self._text(rest)
        except (GrammarError, RecursionError) as error:
            logger.warning("A reply is not held to a grammar, as the grammar cannot be written: %s", error)
            return None

    @scoped_cache(_texts, key=lambda self, rest: (rest, self._syntax, self._markers, *self._tokens.items()))
    def _text(self, rest: Expression) -> str:
        """Write the grammar in the engine's syntax. Raise `GrammarError` if it could crash the engine."""
        if self._syntax == "gbnf":
            return write_gbnf(rest)
        text = write_lark(rest, self._tokens, self._markers)
        try_in_child(text)  # the engine's llguidance would overflow its stack where ours does
        return text


def _weight(characters: int) -> int:
    return min(characters + _ENTRY_COST, _CACHED_CHARACTERS)

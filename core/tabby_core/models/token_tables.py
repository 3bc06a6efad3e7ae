"""Holds what a model needs to encode prompts, decode replies and compile grammars with its tokenizer."""

from functools import cached_property

from tabby_core.api import ModelFacts, Tokenizer
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.prompt.encoder import Encoder
from tabby_core.prompt.escaping import ControlTokenEscaper
from tabby_core.prompt.healing import TokensByText
from tabby_core.prompt.landmarks import Landmarks
from tabby_core.syntax.grammar.compiler import GrammarCompiler


class TokenTables:
    """The encoder, each token's bytes and the grammar compiler, for one template or raw prompts. Threads share it."""

    def __init__(self, tokenizer: Tokenizer, facts: ModelFacts, chat: ChatSetup, *, raw: bool) -> None:
        added = facts.added_tokens
        self.tokenizer = tokenizer
        self._stop_ids = chat.stop_ids
        # For raw prompts, every added token but whitespace is a control token. Such prompts use tokens that no chat
        # template shows, such as those for filling in the middle.
        self._added_ids = {token: added[token].id for token in added if token.strip(" \t\n▁")}
        control = self._added_ids.keys() if raw else chat.control_tokens
        self.escaper = ControlTokenEscaper(control)
        self.encode = Encoder(tokenizer, added, control, chat.turn_tokens).encode
        self.landmarks = Landmarks(self.encode)
        # Special tokens are left out of a reply's text, except the markers that a chat's parser must see.
        self.hidden_ids = {added[token].id for token in chat.special_tokens if raw or token not in chat.marker_tokens}

    @cached_property
    def visible_pieces(self) -> list[bytes]:
        """The bytes that each token id adds to a reply. They are empty for a hidden token."""
        pieces = list(self.tokenizer.pieces)
        for id_ in self.hidden_ids:
            if id_ < len(pieces):
                pieces[id_] = b""
        return pieces

    @cached_property
    def by_text(self) -> TokensByText:
        return TokensByText(self.tokenizer, {*self._added_ids.values(), *self._stop_ids})

    @cached_property
    def compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self._stop_ids, self.hidden_ids)

"""Holds one try of a reply to its requirements, in the best way that its engine allows."""

from tabby_core.api import ApiError
from tabby_core.generation.enforce.base import Enforcer, Unenforced
from tabby_core.generation.enforce.engine_grammar import EngineGrammar
from tabby_core.generation.enforce.grammars import check_tools, field_of
from tabby_core.generation.enforce.masks import TokenMasks
from tabby_core.generation.enforce.openings import plan_opening
from tabby_core.generation.enforce.whole_reply import WholeReplyGrammar
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.model import Model
from tabby_core.models.token_tables import TokenTables

__all__ = ["Enforcer", "choose_enforcer"]


def choose_enforcer(
    needs: ReplyRequirements, model: Model, chat: ChatSetup, token_tables: TokenTables | None
) -> Enforcer:
    """Return the first way that meets every requirement, or raise `ApiError`. This blocks to compile grammars."""
    engine = model.engine
    if not needs.wants_grammar and needs.budget is None:
        return Unenforced(engine)
    if needs.format:
        check_tools(needs.format, needs.promised_tools)
    if engine.takes_controller:  # it asks the server at each step which tokens may come next
        assert token_tables
        return TokenMasks(needs, model, token_tables)
    is_clients_grammar = needs.answer_constraint and needs.answer_constraint.kind == "grammar"
    # The engine gets one grammar for the whole reply, if it takes grammars. A client's own cannot be part of that.
    has_grammar = engine.grammar_syntax and needs.wants_grammar and not is_clients_grammar
    whole_reply = WholeReplyGrammar(needs, model, chat) if has_grammar else None
    opening = plan_opening(needs, engine, whole_reply)
    if needs.is_raw and needs.constraint and not (opening.grammar or opening.constraint):
        # A raw prompt does not tell the model of the constraint, so a free answer would hardly ever pass a check.
        field = field_of(needs.constraint)
        raise ApiError(f"the engine of '{model.name}' cannot enforce {field}", param=field)
    return EngineGrammar(needs, opening, engine, token_tables)

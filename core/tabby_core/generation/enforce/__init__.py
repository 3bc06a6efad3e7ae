"""Holds a reply to its requirements, in the best way that its engine allows.

`choose_enforcer` picks one of four ways for each request:

- `Unenforced`, if nothing is required that the engine must be held to.
- `TokenMasks`, if the engine lets the server restrict each token.
- `CheckAndRetry`, if the client was promised a valid call or answer. It tells the engine what it can, checks what
  comes back, and generates a wrong part once more.
- `EngineGrammar` otherwise, which tells the engine the same and checks nothing.

Nothing outside this package asks what kind of engine a model has.
"""

from tabby_core.api import ApiError, Conversation, Engine, Tool
from tabby_core.generation.enforce.base import Enforcer, Submit, Unenforced
from tabby_core.generation.enforce.checked import CheckAndRetry
from tabby_core.generation.enforce.engine_grammar import EngineGrammar
from tabby_core.generation.enforce.grammars import field_of
from tabby_core.generation.enforce.masks import TokenMasks
from tabby_core.generation.enforce.openings import plan_opening
from tabby_core.generation.enforce.whole_reply import WholeReplyGrammar
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.model import Model
from tabby_core.models.token_tables import TokenTables

__all__ = ["Enforcer", "Submit", "choose_enforcer", "special_tokens_arrive_as_text", "tools_to_show"]


def choose_enforcer(
    needs: ReplyRequirements, model: Model, chat: ChatSetup, token_tables: TokenTables | None
) -> Enforcer:
    """Return the first way that meets every requirement, or raise `ApiError` with the field that none can meet.

    This compiles grammars, so it blocks.
    """
    engine = model.engine
    if not (needs.tools or needs.constraint or needs.budget is not None):
        return Unenforced(engine)
    if engine.takes_controller:
        assert token_tables
        masks = TokenMasks(needs, model, token_tables)
        return masks if masks.is_needed else Unenforced(engine)
    is_promised = needs.call_required or needs.constraint or any(tool.strict for tool in needs.tools)
    wants_grammar = is_promised or (needs.tools and (needs.restricted or model.settings.constrain_tool_calls))
    is_clients_grammar = needs.constraint and needs.constraint.kind == "grammar" and not needs.call_required
    has_grammar = engine.grammar_syntax and wants_grammar and not is_clients_grammar
    opening = plan_opening(needs, engine, WholeReplyGrammar(needs, model, chat) if has_grammar else None)
    if needs.is_raw and needs.constraint and not (opening.grammar or opening.constraint):
        # A raw prompt does not tell the model of the constraint, so a free answer would hardly ever pass a check.
        field = field_of(needs.constraint)
        raise ApiError(f"the engine of '{model.name}' cannot enforce {field}", param=field)
    if is_promised:
        return CheckAndRetry(needs, opening, engine, token_tables)
    if opening.text or opening.grammar or needs.budget is not None:
        return EngineGrammar(needs, opening, engine, token_tables)
    return Unenforced(engine)


def tools_to_show(conversation: Conversation, callable_tools: tuple[Tool, ...], engine: Engine) -> tuple[Tool, ...]:
    """Return the tools that the prompt lists.

    Listing all of them keeps the prompt in the cache when `tool_choice` changes. But a model that chooses a name
    without a mask or a grammar is shown only the tools that it may call.
    """
    chooses = conversation.tool_choice == "auto" or len(callable_tools) > 1
    is_held = engine.takes_controller or engine.grammar_syntax
    return callable_tools if callable_tools and chooses and not is_held else conversation.tools


def special_tokens_arrive_as_text(engine: Engine) -> bool:
    """Return whether the parser must look for stop tokens and other special tokens in the engine's output."""
    return not engine.takes_controller

"""Plans the first job on an engine that takes no masks.

The server cannot restrict such an engine's tokens. If the engine takes a grammar, it gets one for the whole reply.
Otherwise the server writes the start of the reply into the prompt, and uses what constraints the engine has from there.
A forced call, for example, becomes a prompt that ends with the call's opening. A masked try adds the tool's schema.
"""

import json
from dataclasses import dataclass, field, replace

from tabby_core.api import JSON, Constraint, Content, Engine, Envelope, Object, Tool, ToolFormat
from tabby_core.generation.enforce.grammars import answer_checker, is_loosened
from tabby_core.generation.enforce.whole_reply import WholeReplyGrammar
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.syntax.literals import answer_opener
from tabby_core.syntax.parser.reply import Parser
from tabby_core.syntax.writer import write_opening


@dataclass(frozen=True)
class Opening:
    """How a reply begins on an engine without masks."""

    text: str = ""  # is added to the prompt
    constraint: Constraint | None = None  # binds the first job
    # If the first job only chooses a tool: each text that it may write, and the constraint for the job after it.
    choices: dict[str, Constraint | None] = field(default_factory=dict)
    grammar: str | None = None  # the engine's grammar for all that follows `text`
    whole_reply: WholeReplyGrammar | None = None  # gives the grammars of later jobs


def plan_opening(needs: ReplyRequirements, engine: Engine, whole_reply: WholeReplyGrammar | None) -> Opening:
    """`whole_reply` is None if the engine gets no grammar. Raise `ApiError` for a schema that no backend could use."""
    if needs.answer_constraint:
        answer_checker(needs.answer_constraint)  # only its error matters here
    parser = needs.new_parser()
    parser.feed(needs.reply_prefix)
    skipped_reasoning = _skip_reasoning(needs, parser) if needs.budget == 0 else ""
    lacks_call = needs.call_required and not (parser.tentative_call or parser.calls)  # the client may have begun one
    if whole_reply:
        begun_call = _call_opening(needs) if lacks_call and needs.writes_opening else ""
        if not begun_call and (grammar := whole_reply.after(needs.reply_prefix + skipped_reasoning)):
            return Opening(skipped_reasoning, grammar=grammar, whole_reply=whole_reply)
        # The server begins the call, or the client began the reply with text, which the grammar forbids.
        if lacks_call and (grammar := whole_reply.after(begun_call, skip_reasoning=True)):
            text = skipped_reasoning + _text_before_call(needs, parser) + begun_call
            return Opening(text, grammar=grammar, whole_reply=whole_reply)
    opening = Opening()
    if lacks_call:
        # Only a masked try holds a call to its schema, so any other uses none of the engine's constraints.
        opening = _forced_call(needs, parser, enforceable=engine.constraints if needs.masks_calls else frozenset())
    elif needs.constraint and needs.constraint.kind in engine.constraints:
        # The engine's constraint applies from the first token, so it fits only if the answer starts right there.
        reasoning_comes_first = not skipped_reasoning and (needs.may_reason or parser.in_reasoning)
        if not (needs.tools or reasoning_comes_first or has_begun_answer(needs)):
            opening = Opening(answer_opening(needs, parser), needs.constraint)
    return replace(opening, text=skipped_reasoning + opening.text)


def _skip_reasoning(needs: ReplyRequirements, parser: Parser) -> str:
    """Return the text that ends the reasoning before the model has written any, and let the parser read it."""
    if not (parser.in_reasoning or (needs.may_reason and needs.opener)):
        return ""
    text = ("" if parser.in_reasoning else needs.opener) + needs.budget_message + needs.closer
    parser.feed(text)
    return text


def has_begun_answer(needs: ReplyRequirements) -> bool:
    """Return whether the client supplied the start of the answer, which an engine's constraint cannot continue."""
    parser = needs.new_parser()
    return any(isinstance(event, Content) for event in parser.feed(needs.reply_prefix) + parser.finish())


def answer_opening(needs: ReplyRequirements, parser: Parser) -> str:
    """Return the text that must follow what the parser has read, before the answer can begin."""
    if parser.in_reasoning:
        return needs.end_of_reasoning(answer_next=True)
    opener = answer_opener(needs.format)
    if needs.messages:
        awaits_header = parser.header == ""  # it is None inside a message, and has text inside a header
        return opener if awaits_header else ""
    return "" if opener in needs.reply_prefix else opener


def _arguments_constraint(format_: ToolFormat, tool: Tool, enforceable: frozenset[str]) -> Constraint | None:
    """Return the engine's constraint for a tool's arguments, if the format writes them as JSON."""
    is_json = isinstance(format_.call.body, Envelope) or format_.call.body == Object(JSON)
    if not (is_json and "json_schema" in enforceable):
        return None
    # An engine would refuse a schema that has a mistake.
    parameters = None if is_loosened(format_, tool) else tool.parameters
    return Constraint("json_schema", {"type": "object"} | (parameters or {}), tool.strict)


def _text_before_call(needs: ReplyRequirements, parser: Parser) -> str:
    """Return the text that must follow what the parser has read, before a call can begin."""
    format_ = needs.format
    assert format_
    is_inside_message = format_.messages and parser.header is None
    if parser.in_reasoning or is_inside_message:
        return needs.end_of_reasoning(answer_next=False)
    # Some formats put the answer between tags, so one that the client began is closed. `lead` is the gap after it.
    if needs.reply_prefix and format_.answer:
        _, answer_closer = format_.answer
        return answer_closer + format_.lead
    return ""


def _call_opening(needs: ReplyRequirements) -> str:
    """Return a call's text up to the arguments if there is one tool, and otherwise up to the name."""
    assert needs.format
    return write_opening(needs.format, needs.tools[0] if len(needs.tools) == 1 else None, len(needs.used_ids))


def _forced_call(needs: ReplyRequirements, parser: Parser, enforceable: frozenset[str]) -> Opening:
    """Return a call's opening, with those of the engine's constraints that can hold the rest of it."""
    format_ = needs.format
    assert format_
    begun_call = _call_opening(needs)
    text = _text_before_call(needs, parser) + begun_call
    if len(needs.tools) == 1:  # there is no tool to choose
        return Opening(text, _arguments_constraint(format_, needs.tools[0], enforceable))
    if "grammar" not in enforceable:
        return Opening(text)
    # The first job is held to the rest of one tool's opening.
    choices = {}
    for tool in needs.tools:
        rest = write_opening(format_, tool, len(needs.used_ids)).removeprefix(begun_call)
        choices[rest] = _arguments_constraint(format_, tool, enforceable)
    grammar = "root ::= " + " | ".join(json.dumps(rest, ensure_ascii=False) for rest in choices)
    return Opening(text, Constraint("grammar", grammar), choices)

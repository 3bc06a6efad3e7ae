"""Plans the first job on an engine that takes no masks.

The server cannot restrict such an engine's tokens. It can write the start of the reply into the prompt, though, and
most engines enforce a JSON schema or a grammar from their first token. A forced call, for example, becomes a prompt
that ends with the call's opening, and the tool's schema as the engine's constraint.
"""

import json
from dataclasses import dataclass, field

from tabby_core.api import Constraint, Content, Tool
from tabby_core.generation.enforce.grammars import answer_checker, blaming
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.syntax.grammar import calls
from tabby_core.syntax.parser import Parser
from tabby_core.syntax.writer import write_opening


@dataclass(frozen=True)
class Opening:
    """How a reply begins on an engine without masks."""

    text: str = ""  # is added to the prompt
    constraint: Constraint | None = None  # binds the first job
    # If the first job only chooses a tool: each text that it may write, and the constraint for the job after it.
    choices: dict[str, Constraint | None] = field(default_factory=dict)

    @property
    def binds_the_rest(self) -> bool:
        """Whether the engine's own constraints hold all that follows the text."""
        return self.constraint is not None and all(self.choices.values())


def plan_opening(needs: ReplyRequirements, enforceable: frozenset[str]) -> Opening:
    """`enforceable` holds the kinds of constraint that the engine has. Raise `ApiError` for an unusable schema."""
    if needs.format and (promised := [tool for tool in needs.tools if tool.strict or needs.call_required]):
        with blaming("tools"):
            calls.begun_call(needs.format, promised, parallel=False)
    parser = needs.new_parser()
    parser.feed(needs.reply_prefix)
    if needs.call_required:
        client_has_begun = parser.attempt or parser.calls
        return Opening() if client_has_begun else _forced_call(needs, parser, enforceable)
    skipped_reasoning = ""
    if needs.budget == 0 and (parser.in_reasoning or (needs.may_reason and needs.opener)):
        skipped_reasoning = ("" if parser.in_reasoning else needs.opener) + needs.budget_message + needs.closer
        parser.feed(skipped_reasoning)
    if needs.constraint is None:
        return Opening(skipped_reasoning)
    answer_checker(needs.constraint)  # raises if the constraint is invalid
    reasoning_comes_first = not skipped_reasoning and (needs.may_reason or parser.in_reasoning)
    if needs.constraint.kind in enforceable and not (needs.tools or reasoning_comes_first or has_begun_answer(needs)):
        return Opening(skipped_reasoning + answer_opening(needs, parser), needs.constraint)
    return Opening(skipped_reasoning)


def has_begun_answer(needs: ReplyRequirements) -> bool:
    """Return whether the client supplied the start of the answer.

    An engine applies its constraint from the first rule, so it cannot continue such an answer.
    """
    parser = needs.new_parser()
    return any(isinstance(event, Content) for event in parser.feed(needs.reply_prefix) + parser.finish())


def answer_opening(needs: ReplyRequirements, parser: Parser) -> str:
    """Return the text that must follow what the parser has read, before the answer can begin."""
    messages = needs.format.messages if needs.format else None
    if parser.in_reasoning:
        return needs.end_of_reasoning(answer_next=True)
    if messages:
        return messages.content + messages.body if parser.header == "" else ""
    return "" if needs.answer_tags[0] in needs.reply_prefix else needs.answer_tags[0]


def arguments_constraint(needs: ReplyRequirements, tool: Tool, enforceable: frozenset[str]) -> Constraint | None:
    """Return the engine's constraint for a tool's arguments, if the format writes them as JSON."""
    assert needs.format
    _, json_follows = write_opening(needs.format, tool, 0)
    if not (json_follows and "json_schema" in enforceable):
        return None
    # An engine would refuse a schema that has a mistake.
    parameters = None if calls.has_slips(needs.format, tool) else tool.parameters
    return Constraint("json_schema", {"type": "object"} | (parameters or {}), tool.strict)


def _forced_call(needs: ReplyRequirements, parser: Parser, enforceable: frozenset[str]) -> Opening:
    format_ = needs.format
    assert format_
    in_message = format_.messages is not None and parser.header is None
    closing = needs.end_of_reasoning(answer_next=False) if parser.in_reasoning or in_message else ""
    if needs.reply_prefix and format_.answer and not parser.in_reasoning:
        closing = format_.answer[1] + format_.lead
    by_opening = {
        write_opening(format_, tool, needs.past_calls)[0]: arguments_constraint(needs, tool, enforceable)
        for tool in needs.tools
    }
    if len(by_opening) == 1:
        ((opening, arguments),) = by_opening.items()
        return Opening(closing + opening, arguments)
    up_to_name, _ = write_opening(format_, None, needs.past_calls)
    if "grammar" not in enforceable:
        return Opening(closing + up_to_name)
    choices = {opening.removeprefix(up_to_name): arguments for opening, arguments in by_opening.items()}
    grammar = "root ::= " + " | ".join(json.dumps(text, ensure_ascii=False) for text in choices)
    return Opening(closing + up_to_name, Constraint("grammar", grammar), choices)

"""The grammars of the parts of a reply other than calls: a constrained answer, and the opening of reasoning."""

import json
from typing import Any

import llguidance

from tabby_core.api import JSON, Constraint, Messages, ToolFormat
from tabby_core.syntax.grammar.branches import Flattener
from tabby_core.syntax.grammar.frame import LEAD
from tabby_core.syntax.grammar.patterns import why_too_large, without_anchors
from tabby_core.syntax.grammar.rules import GrammarError, Rules, literal
from tabby_core.syntax.grammar.trial import to_lark
from tabby_core.syntax.grammar.values import ValueRules
from tabby_core.syntax.literals import answer_opener

MAX_GRAMMAR_CHARACTERS = 200_000

# A short grammar can force a run of any length, which llguidance would work out in one step. The option comes last,
# so that it overrides the client's own.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


def answer(constraint: Constraint, format_: ToolFormat | None = None, *, ordered: bool = True) -> str:
    """Return the grammar of an answer and its markup. With `ordered`, properties come as the schema lists them."""
    header = trailer = ""
    if opener := answer_opener(format_):
        header = literal(opener) if format_ and format_.messages else f"{LEAD} {literal(opener)}"
    if format_:
        _, answer_closer = format_.answer or ("", "")
        closers = filter(None, (answer_closer, *format_.markup))
        trailer = " ".join(f"{literal(closer)}?" for closer in closers)
    if constraint.kind == "json_schema":
        # If no marker opens the answer, the optional markup may come before the JSON too, as <|python_start|> does.
        lead = header or f"{trailer} {LEAD}"
        return _json_answer(constraint.value, constraint.strict, lead, trailer, ordered)
    if constraint.kind == "regex":
        if reason := why_too_large(str(constraint.value)):
            raise GrammarError(reason)
        pattern = llguidance.regex_to_lark(without_anchors(str(constraint.value)), use_ascii="d")
        return f"start: {header} /{pattern}/ {trailer if header else ''}"
    if len(str(constraint.value)) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"it has more than {MAX_GRAMMAR_CHARACTERS} characters")
    lark = to_lark(str(constraint.value))
    if not header:
        return json.dumps({"grammars": [{"lark_grammar": lark + _NO_FORCING}]})
    # The client's grammar stays a separate one, which the outer grammar refers to by name.
    outer = f"start: {header} @answer {trailer}{_NO_FORCING}"
    return json.dumps({"grammars": [{"lark_grammar": outer}, {"name": "answer", "lark_grammar": lark}]})


def reasoning_opener(opener: str, messages: Messages | None) -> str:
    return f"start: {literal(messages.reasoning + messages.body)}" if messages else f"start: {LEAD} {literal(opener)}"


def _json_answer(schema: Any, strict: bool, lead: str, trailer: str, ordered: bool) -> str:
    """Return the grammar of a JSON value that fits the schema, between the Lark symbols `lead` and `trailer`."""
    rules = Rules()
    value_rules = ValueRules(rules, JSON, is_answer=True, ordered=ordered)
    value_rules.flattener = Flattener(schema, strict)
    try:
        answer_symbol = value_rules.value(schema)
    except RecursionError:
        raise GrammarError("it nests too deeply") from None
    if answer_symbol is None:  # nothing fits the schema
        raise GrammarError(value_rules.flattener.why_unsatisfiable(expected="value"))
    return rules.text(lead, answer_symbol, trailer)

"""The grammars of what is no call: a constrained answer, and the opening of reasoning."""

import json
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from tabby_core.api import JSON, Constraint, Messages, ToolFormat
from tabby_core.syntax.grammar.branches import Flattener
from tabby_core.syntax.grammar.calls import LEAD
from tabby_core.syntax.grammar.rules import GrammarError, Rules, literal
from tabby_core.syntax.grammar.values import ValueRules


def answer(constraint: Constraint, format_: ToolFormat | None = None, *, ordered: bool = True) -> str:
    header = trailer = ""
    if format_ and format_.messages:
        header = literal(format_.messages.content + format_.messages.body)
    elif format_ and format_.answer:
        header = f"{LEAD} {literal(format_.answer[0])}"
    if format_:
        closers = filter(None, (*(format_.answer or ())[1:], *format_.markup))
        trailer = " ".join(f"{literal(closer)}?" for closer in closers)
    if constraint.kind == "json_schema":
        return _json_answer(constraint.value, constraint.strict, header or f"{trailer} {LEAD}", trailer, ordered)
    if constraint.kind == "regex":
        pattern = str(constraint.value).removeprefix("^")
        pattern = pattern if pattern.endswith("\\$") else pattern.removesuffix("$")
        return f"start: {header} /{llguidance.regex_to_lark(pattern, 'd')}/ {trailer if header else ''}"
    try:
        lark = any_to_lark(str(constraint.value))
    except Exception as error:  # the converter has no error type of its own
        raise GrammarError(f"it is not valid GBNF: {error}") from None
    if not header:
        return json.dumps({"grammars": [{"lark_grammar": lark}]})
    return json.dumps(
        {"grammars": [{"lark_grammar": f"start: {header} @answer {trailer}"}, {"name": "answer", "lark_grammar": lark}]}
    )


def reasoning_opener(opener: str, messages: Messages | None) -> str:
    return f"start: {literal(messages.reasoning + messages.body)}" if messages else f"start: {LEAD} {literal(opener)}"


def _json_answer(schema: Any, strict: bool, lead: str, trailer: str, ordered: bool) -> str:
    rules = Rules()
    values = ValueRules(rules, JSON, lenient=True, ordered=ordered)
    values.flattener = Flattener(schema, strict)
    try:
        value = values.value(schema)
    except RecursionError:
        raise GrammarError("it nests too deeply") from None
    if value is None:
        raise GrammarError(values.flattener.why_unsatisfiable("value"))
    return rules.text(lead, value, trailer)

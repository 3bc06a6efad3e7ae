"""Describes a request's response format in the prompt.

A grammar can force the shape of an answer, but it cannot tell the model what a schema's keys mean.
"""

from tabby_core.api import Constraint
from tabby_core.syntax.verbatim_json import to_json


def describe_answer(constraint: Constraint) -> str:
    if constraint.kind == "regex":
        rule = f"Your answer must match this regular expression:\n{constraint.value}"
    elif constraint.kind == "grammar":
        rule = f"Your answer must follow this grammar:\n{constraint.value}"
    elif constraint.value == {"type": "object"}:
        rule = "Your answer must be one JSON object, and nothing else."
    else:
        rule = f"Your answer must be JSON that fits this JSON Schema, and nothing else:\n{to_json(constraint.value)}"
    return "\n".join(filter(None, (constraint.description, rule)))

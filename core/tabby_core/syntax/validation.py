"""Checks a finished value against a schema, by the same reading of the schema that the grammar has.

A keyword that the grammar cannot enforce is not checked either, so every valid value passes. Patterns are matched by
llguidance in linear time, because a client's pattern could keep Python's `re` busy for ever.
"""

from typing import Any

from tabby_core.api import JsonObject, Tool
from tabby_core.syntax.grammar.branches import Flattener, meets_own_keywords
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.grammar.scalars import string_keywords
from tabby_core.syntax.schema import is_same_value


def fits_tool(arguments: JsonObject, tool: Tool) -> bool:
    """Return whether these arguments are valid for the tool."""
    schema = tool.parameters or {}
    return fits(arguments, schema, schema)


def fits(value: Any, schema: Any, root: Any) -> bool:
    """Return whether the value is valid for `schema`, whose references point into `root`.

    A schema that is too large or too deep to read rules nothing out.
    """
    try:
        return _fits(value, schema, Flattener(root, strict=False))
    except (GrammarError, RecursionError):
        return True


def _fits(value: Any, schema: Any, flattener: Flattener) -> bool:
    return any(_fits_branch(value, branch, flattener) for branch in flattener.branches(schema))


def _fits_branch(value: Any, branch: JsonObject, flattener: Flattener) -> bool:
    type_ = branch["type"]
    if type_ == "enum":
        return any(is_same_value(value, member) for member in branch["enum"])
    if type_ == "string" and isinstance(value, str):
        keywords = string_keywords(branch, flattener)
        return keywords is not None and meets_own_keywords(value, keywords | {"type": {"string"}})
    if not meets_own_keywords(value, branch | {"type": {type_, "integer"} if type_ == "number" else {type_}}):
        return False
    if isinstance(value, list):
        first_items, other_items = branch.get("prefixItems", ()), branch.get("items", True)
        return all(
            _fits(item, first_items[index] if index < len(first_items) else other_items, flattener)
            for index, item in enumerate(value)
        )
    if isinstance(value, dict):
        properties, others = branch.get("properties", {}), branch.get("additionalProperties", True)
        has_required = all(key in value for key in branch.get("required", ()))
        return has_required and all(_fits(item, properties.get(key, others), flattener) for key, item in value.items())
    return True

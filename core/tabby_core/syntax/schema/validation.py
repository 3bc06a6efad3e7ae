"""Validates a value against a JSON Schema, which it interprets in the same way as the grammar does.

A keyword that the grammar cannot enforce is not checked either. So every valid value passes, and some invalid ones do
too. Patterns are matched by llguidance in linear time, because a client's pattern could keep Python's `re` busy for
ever.
"""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from tabby_core.api import JsonObject
from tabby_core.syntax.grammar.branches import Flattener, meets_own_keywords
from tabby_core.syntax.grammar.scalars import number_keywords, string_keywords
from tabby_core.syntax.schema.types import is_same_value


def fits_so_far(arguments: JsonObject, schema: JsonObject) -> bool:
    """Return whether these arguments are valid, apart from required ones that may be still to come."""
    try:
        return Validator(schema, unfinished=arguments).fits(arguments, schema)
    except RecursionError:
        return True  # a schema that nests too deeply to check accepts every value


class Validator:
    """Checks values against the parts of one schema, on one thread. The object `unfinished` may lack required keys."""

    def __init__(self, root: Any, unfinished: JsonObject | None = None) -> None:
        self._unfinished = unfinished
        self._flattener = Flattener(root, strict=False, forgiving=True)
        self._branches: dict[int, list[JsonObject]] = {}  # by the schema's id()
        self._results: dict[tuple[int, int], tuple[Any, bool]] = {}  # without it, nested unions take exponential time

    def branches(self, schema: Any) -> list[JsonObject]:
        if id(schema) not in self._branches:
            self._branches[id(schema)] = self._flattener.branches(schema)
        return self._branches[id(schema)]

    def fits(self, value: Any, schema: Any) -> bool:
        key = (id(value), id(schema))
        if key not in self._results:
            # The cache keeps the value alive, so that no later object can reuse its id().
            self._results[key] = value, any(self.fits_branch(value, branch) for branch in self.branches(schema))
        _, is_valid = self._results[key]
        return is_valid

    def is_satisfiable(self, branch: JsonObject) -> bool:
        """Return False for a string or a number whose own keywords contradict each other."""
        keywords_of = {"string": string_keywords, "integer": number_keywords, "number": number_keywords}
        return branch["type"] not in keywords_of or keywords_of[branch["type"]](branch, self._flattener) is not None

    def fits_branch(self, value: Any, branch: JsonObject) -> bool:
        """Return whether the value fits one of the alternatives that `branches` returns, with all that is in it."""
        type_ = branch["type"]
        if type_ == "enum":
            return any(is_same_value(value, member) for member in branch["enum"])
        if type_ == "string" and isinstance(value, str):
            keywords = string_keywords(branch, self._flattener)  # only the limits that a grammar enforces
            return keywords is not None and meets_own_keywords(value, keywords | {"type": {"string"}})
        allowed_types = {"number", "integer"} if type_ == "number" else {type_}
        if not meets_own_keywords(value, branch | {"type": allowed_types}):
            return False
        if value is not self._unfinished and missing_keys(value, branch):
            return False
        return all(self.fits(child, schema) for _, child, schema in children(value, branch))


def children(value: Any, branch: JsonObject) -> Iterator[tuple[int | str, Any, Any]]:
    """Yield the index or key, the value and the schema of each item of an array, or each property of an object."""
    if isinstance(value, list):
        schemas = chain(branch.get("prefixItems", ()), repeat(branch.get("items", True)))
        yield from zip(range(len(value)), value, schemas, strict=False)
    elif isinstance(value, dict):
        properties, others = branch.get("properties", {}), branch.get("additionalProperties", True)
        yield from ((key, child, properties.get(key, others)) for key, child in value.items())


def missing_keys(value: Any, branch: JsonObject) -> list[str]:
    required = dict.fromkeys(branch.get("required", ())) if isinstance(value, dict) else {}
    return [key for key in required if key not in value]

"""Lists the ways in which a call's arguments do not fit their schema.

`Validator` decides what fits, so this agrees with the server's own checks, and skips the keywords that they skip.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tabby_core.api import JsonObject
from tabby_core.syntax.grammar.branches import BOUNDS, COUNTS
from tabby_core.syntax.schema.types import Path, type_of
from tabby_core.syntax.schema.validation import Validator, children, missing_keys

_OWN_KEYWORDS = (*BOUNDS, *COUNTS, "pattern", "format")
_LONGEST_SHOWN = 120


class Violation(NamedTuple):
    """One value that does not fit."""

    path: Path
    keyword: str  # the rule that it breaks, such as "maxLength"; "type" also stands for an enum, and "false" for a ban
    value: Any  # None if it is missing
    message: str

    def __str__(self) -> str:
        return f"{path_text(self.path)}: {self.message}" if self.path else self.message


def path_text(path: Path) -> str:
    """Return a path as people write it, such as items[0].state."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def violations(arguments: JsonObject, schema: JsonObject) -> list[Violation]:
    try:
        return _Explainer(schema).explain(arguments, schema, ())
    except RecursionError:
        return []  # a schema that nests too deeply to check accepts every value


class _Explainer:
    """Explains the values of one call. Results are cached, because nested unions would take exponential time."""

    def __init__(self, root: JsonObject) -> None:
        self._validator = Validator(root)
        self._explained: dict[tuple[Path, int], list[Violation]] = {}

    def explain(self, value: Any, schema: Any, path: Path) -> list[Violation]:
        key = (path, id(schema))
        if key not in self._explained:
            self._explained[key] = [] if self._validator.fits(value, schema) else self._misfit(value, schema, path)
        return self._explained[key]

    def _misfit(self, value: Any, schema: Any, path: Path) -> list[Violation]:
        branches = self._validator.branches(schema)
        if not branches:
            return [Violation(path, "false", value, "The schema does not allow this value to be given.")]
        typed = [branch for branch in branches if branch["type"] != "enum"]
        of_its_type = [branch for branch in typed if self._validator.fits_branch(value, {"type": branch["type"]})]
        if not of_its_type:
            expected = " or ".join(dict.fromkeys(map(_expectation, branches)))
            message = f"Expected {expected}, but got the {type_of(value)} {_shown(value)}."
            return [Violation(path, "type", value, message)]
        # In a union, the model most likely meant the branch that it missed by the least.
        closest = min((list(self._in_branch(value, branch, path)) for branch in of_its_type), key=len)
        return closest or [Violation(path, "allOf", value, f"{_shown(value)} does not meet its schema.")]

    def _in_branch(self, value: Any, branch: JsonObject, path: Path) -> Iterator[Violation]:
        """Yield each way in which a value of the right type misses this branch, its items and properties included."""
        if not self._validator.is_satisfiable(branch):
            yield Violation(path, "false", value, "No value can meet the schema here.")
            return
        limits = {keyword: branch[keyword] for keyword in _OWN_KEYWORDS if keyword in branch}
        for keyword, limit in limits.items():
            if not self._validator.fits_branch(value, {"type": branch["type"], keyword: limit}):
                yield Violation(path, keyword, value, f"{_shown(value)} does not meet {keyword}: {_shown(limit)}.")
        for key in missing_keys(value, branch):
            yield Violation((*path, key), "required", value=None, message="This is required, but it is missing.")
        for step, child, schema in children(value, branch):
            yield from self.explain(child, schema, (*path, step))


def _expectation(branch: JsonObject) -> str:
    return f"one of {_shown(branch['enum'])}" if branch["type"] == "enum" else f"type {branch['type']}"


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "…"

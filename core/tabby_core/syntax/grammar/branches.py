"""Flattens a JSON Schema into branches: schemas of one type each, with no references or combinators at the top."""

import operator
from collections.abc import Callable
from fractions import Fraction
from itertools import combinations
from typing import Any

from tabby_core.api import JsonObject
from tabby_core.syntax.grammar.patterns import may_match
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.schema import ANY, resolve, type_of

MAX_BRANCHES = 2048

_BOUND_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or Fraction(str(value)) % Fraction(str(step)) == 0,
}
BOUNDS = tuple(_BOUND_TESTS)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_SHAPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "enum", "required", "prefixItems"), list),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
    **dict.fromkeys((*BOUNDS, *_COUNTS), (int, float)),
    "type": (str, list),
    "properties": dict,
    "items": (dict, bool, list),
    "additionalProperties": (dict, bool),
}
_UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "additionalItems", "$dynamicRef"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_TYPE_ORDER = ("string", "number", "integer", "boolean", "null", "array", "object")


def _both(first: Any, second: Any) -> JsonObject:
    return {"allOf": [first, second]}


_MERGE: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min),
    **dict.fromkeys(("items", "additionalProperties"), _both),
    "type": operator.and_,
    "required": operator.add,
    "enum": lambda first, second: [value for value in first if value in second],
    "properties": lambda first, second: (
        first | {key: _both(first[key], schema) if key in first else schema for key, schema in second.items()}
    ),
}


class Flattener:
    """A keyword that cannot be enforced is left out, which loosens that one value; when strict, it is an error."""

    def __init__(self, root: Any, strict: bool) -> None:
        self.root = root
        self.strict = strict
        self.blocked_by = ""  # the last required property that no value satisfied
        self._steps = 0

    def unsupported(self, keyword: str, why: str = "") -> None:
        if self.strict:
            raise GrammarError(f"the keyword '{keyword}' cannot be enforced{why}, and strict is true")

    def why_unsatisfiable(self, expected: str) -> str:
        return (
            f"no value satisfies its property '{self.blocked_by}'" if self.blocked_by else f"no {expected} satisfies it"
        )

    def branches(self, schema: Any) -> list[JsonObject]:
        """Each has a `type` that is one name, or an `enum`. No branch means that no value is valid."""
        branches = []
        for flat in self._flatten(schema, ()):
            types = flat["type"]
            if "enum" in flat:
                values = [value for value in flat["enum"] if meets_own_keywords(value, flat)]
                branches += [{"type": "enum", "enum": values}] if values else []
            else:
                types -= {"integer"} if "number" in types else set()
                branches += [flat | {"type": name} for name in _TYPE_ORDER if name in types]
        return branches

    def _flatten(self, schema: Any, references: tuple[str, ...]) -> list[JsonObject]:
        if isinstance(schema, bool):
            return [{"type": ANY}] if schema else []
        schema = self._checked(schema)
        flats = [self._own_keywords(schema)]
        groups = [self._flatten(part, references) for part in schema.get("allOf", ())]
        if "$ref" in schema:
            groups.append(self._follow(schema["$ref"], references))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                options = [self._flatten(option, references) for option in schema[keyword]]
                if keyword == "oneOf" and self.strict and not _are_disjoint(options):
                    self.unsupported("oneOf", " where its options overlap")
                groups.append([flat for option in options for flat in option])
        for group in groups:
            self._steps += len(flats) * len(group)
            if len(flats) * len(group) > MAX_BRANCHES or self._steps > MAX_BRANCHES * 50:
                raise GrammarError(f"it has more than {MAX_BRANCHES} alternatives")
            flats = [self._merge(first, second) for first in flats for second in group]
        return flats

    def _follow(self, reference: str, references: tuple[str, ...]) -> list[JsonObject]:
        if reference in references:
            return []
        target = resolve(reference, self.root)
        if target is not None:
            return self._flatten(target, (*references, reference))
        if reference.startswith("#/"):
            raise GrammarError(f"$ref {reference!r} points to nothing")
        self.unsupported("$ref", " outside the schema")
        return [{"type": ANY}]

    def _checked(self, given: Any) -> JsonObject:
        if not isinstance(given, dict):
            raise GrammarError(f"{given!r:.60} is no schema")
        schema = {key: value for key, value in given.items() if value is not None or key == "const"}
        if isinstance(schema.get("required"), bool):  # draft 3, which hand-written tools still have
            del schema["required"]
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:  # draft 4
                schema[exclusive] = schema.pop(bound)
        for keyword, value in schema.items():
            is_wrong = keyword in _SHAPES and not isinstance(value, _SHAPES[keyword])
            if is_wrong or (keyword in _COUNTS and not 0 <= value == int(value)):
                raise GrammarError(f"'{keyword}' cannot be {value!r:.60}")
            if keyword in _UNSUPPORTED and (value is not False or keyword != "uniqueItems"):
                self.unsupported(keyword)
        if not all(isinstance(key, str) for key in schema.get("required", ())):
            raise GrammarError("'required' must list names")
        return schema

    def _own_keywords(self, schema: JsonObject) -> JsonObject:
        flat = {
            key: value
            for key, value in schema.items()
            if key in _SHAPES and key not in ("anyOf", "oneOf", "allOf", "$ref")
        }
        flat |= {key: int(flat[key]) for key in _COUNTS if key in flat}
        declared = schema.get("type", list(ANY))
        names = [declared] if isinstance(declared, str) else declared
        if unknown := [name for name in names if not isinstance(name, str) or name not in ANY]:
            raise GrammarError(f"{unknown[0]!r:.60} is no JSON Schema type")
        flat["type"] = frozenset(names + ["integer"] * ("number" in names) + ["null"] * bool(schema.get("nullable")))
        if isinstance(flat.get("items"), list):
            flat["prefixItems"] = flat.pop("items")
        if "patternProperties" in schema:
            flat["additionalProperties"] = True
        return self._merge(flat, {"enum": [schema["const"]]}) if "const" in schema else flat

    def _merge(self, first: JsonObject, second: JsonObject) -> JsonObject:
        merged = first | second
        for keyword in first.keys() & second.keys():
            if keyword in _MERGE:
                merged[keyword] = (
                    _MERGE[keyword](first[keyword], second[keyword])
                    if first[keyword] != second[keyword]
                    else first[keyword]
                )
            elif first[keyword] != second[keyword]:
                self.unsupported(keyword, " twice on one value")
        return merged


def is_within(number: float, bounds: JsonObject) -> bool:
    return all(holds(number, bounds[keyword]) for keyword, holds in _BOUND_TESTS.items() if keyword in bounds)


def meets_own_keywords(value: Any, flat: JsonObject) -> bool:
    """Return whether a value has one of the set of types in `flat`, and keeps to its bounds, lengths and pattern."""
    type_ = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
    if type_ not in flat["type"]:
        return False
    if type_ in ("string", "array"):
        least, most = ("minLength", "maxLength") if type_ == "string" else ("minItems", "maxItems")
        is_matched = type_ == "array" or "pattern" not in flat or may_match(flat["pattern"], value)
        return is_matched and flat.get(least, 0) <= len(value) <= flat.get(most, len(value))
    return type_ not in ("integer", "number") or is_within(value, flat)


def _are_disjoint(options: list[list[JsonObject]]) -> bool:
    return all(_differ(a, b) for first, second in combinations(options, 2) for a in first for b in second)


def _differ(first: JsonObject, second: JsonObject) -> bool:
    """By type, by enum, or by a required property that is a constant."""
    if not first["type"] & second["type"]:
        return True
    if "enum" in first and "enum" in second:
        return not any(value in second["enum"] for value in first["enum"])
    shared = set(first.get("required", ())) & set(second.get("required", ()))
    pairs = [[_constants(flat.get("properties", {}).get(key)) for flat in (first, second)] for key in shared]
    return any(a and b and not any(value in b for value in a) for a, b in pairs)


def _constants(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []

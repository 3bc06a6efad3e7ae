"""Flattens a JSON Schema into branches: schemas of one type each, with no references or combinators at the top.

The branches of a schema allow every value that the schema allows. They allow more where the schema has a keyword that
a grammar cannot enforce, such as `not` or `uniqueItems`.

A flat schema is the step before a branch: it has no references or combinators either, but its `type` is a set.
"""

import operator
from collections.abc import Callable
from fractions import Fraction
from itertools import combinations
from typing import Any

from tabby_core.api import JsonObject
from tabby_core.runtime.worker_task import checkpoint
from tabby_core.syntax.grammar.patterns import may_match
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.schema.types import ANY, is_same_value, resolve, type_of, with_implied_types

MAX_BRANCHES = 2048
_MAX_INTERSECTIONS = 50 * MAX_BRANCHES  # bounds the work for a whole schema

# A branch has this key if a part of the schema that is not enforced may declare more properties, at any depth.
OPEN = "x-open"
# This key holds the properties that overlapping options of the same `anyOf` declare.
SIBLINGS = "x-siblings"

_BOUND_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or Fraction(str(value)) % Fraction(str(step)) == 0,
}
BOUNDS = tuple(_BOUND_TESTS)
COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
# The Python type that each keyword's value must have.
_SHAPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "enum", "required", "prefixItems"), list),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
    **dict.fromkeys((*BOUNDS, *COUNTS), (int, float)),
    "type": (str, list),
    "properties": dict,
    "items": (dict, bool, list),
    "additionalProperties": (dict, bool),
}
_OWN_KEYWORDS = _SHAPES.keys() - {"anyOf", "oneOf", "allOf", "$ref"}
_UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "additionalItems", "$dynamicRef"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
# Keywords that are not enforced, and that may declare properties.
_MAY_DECLARE = ("then", "else", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties", OPEN)
_TYPE_ORDER = ("string", "number", "integer", "boolean", "null", "array", "object")


def _all_of(first: Any, second: Any) -> JsonObject:
    return {"allOf": [first, second]}


def _is_among(value: Any, values: list[Any]) -> bool:
    checkpoint()
    return any(is_same_value(value, other) for other in values)


# For a keyword that two schemas both have, this gives its value in their intersection.
_INTERSECTIONS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min),
    **dict.fromkeys(("items", "additionalProperties"), _all_of),
    "type": operator.and_,
    "required": operator.add,
    "enum": lambda first, second: [value for value in first if _is_among(value, second)],
    SIBLINGS: operator.or_,
}


class Flattener:
    """Reads one schema, `root`, and any of its parts.

    A keyword that cannot be enforced is left out, which loosens that one value. With `strict` it is an error instead.
    A slip is a mistake in the schema, such as a `$ref` that points to nothing. It is an error too, unless `forgiving`.
    """

    def __init__(self, root: Any, strict: bool, *, forgiving: bool = False) -> None:
        self.root = root
        self.strict = strict
        self.forgiving = forgiving
        self.slips: dict[str, None] = {}  # those that were forgiven, in order
        self.blocked_by = ""  # the last required property that no value satisfied
        self._intersections = 0

    def slip(self, mistake: str) -> None:
        """Raise `GrammarError`, or else record the mistake. The caller then leaves the faulty rule out."""
        if not self.forgiving:
            raise GrammarError(mistake)
        self.slips[mistake] = None

    def unsupported(self, keyword: str, why: str = "") -> None:
        if self.strict:
            raise GrammarError(f"the keyword '{keyword}' cannot be enforced{why}, and strict is true")

    def why_unsatisfiable(self, expected: str) -> str:
        if self.blocked_by:
            return f"no value satisfies its property '{self.blocked_by}'"
        return f"no {expected} satisfies it"

    def branches(self, schema: Any) -> list[JsonObject]:
        """Return the schema's branches, each with one `type` or an `enum`. If there are none, no value is valid."""
        branches: list[JsonObject] = []
        for merged in self._flatten(schema, ()):
            flat = _with_open_parts(merged) if OPEN in merged else merged
            if "enum" in flat:
                values = [value for value in flat["enum"] if meets_own_keywords(value, flat)]
                if scalars := [value for value in values if not isinstance(value, list | dict)]:
                    branches.append({"type": "enum", "enum": scalars})
                branches += [_exactly(value) for value in values if isinstance(value, list | dict)]
            else:
                # The branch for numbers covers integers.
                types = flat["type"] - {"integer"} if "number" in flat["type"] else flat["type"]
                branches += [flat | {"type": name} for name in _TYPE_ORDER if name in types]
        return branches

    def _flatten(self, schema: Any, references: tuple[str, ...]) -> list[JsonObject]:
        """Return the schema's alternatives, each with a set as its `type`. `references` are those that led here."""
        checkpoint()
        if isinstance(schema, bool):
            return [{"type": ANY}] if schema else []
        schema = self._checked(schema)
        # A value must meet the schema's own keywords, and one alternative out of each group.
        flats = [self._own_keywords(schema)]
        groups = [self._flatten(part, references) for part in schema.get("allOf", ())]
        if "$ref" in schema:
            groups.append(self._follow(schema["$ref"], references))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                options = [self._flatten(option, references) for option in schema[keyword]]
                if keyword == "oneOf" and self.strict and not _are_disjoint(options):
                    self.unsupported("oneOf", " where its options overlap")
                flat_options = [flat for option in options for flat in option]
                groups.append(_with_siblings(flat_options) if keyword == "anyOf" else flat_options)
        for group in groups:
            self._intersections += len(flats) * len(group)
            if len(flats) * len(group) > MAX_BRANCHES or self._intersections > _MAX_INTERSECTIONS:
                self.slip(f"it has more than {MAX_BRANCHES} alternatives")
                return [self._own_keywords(schema) | {OPEN: True}]  # a forgiving flattener drops the combinators
            flats = [self._intersect(first, second) for first in flats for second in group]
        return flats

    def _follow(self, reference: str, references: tuple[str, ...]) -> list[JsonObject]:
        """Return the alternatives of a reference's target. If there is no target and that is forgiven, allow all."""
        if reference in references:  # a loop of references that never reaches a value
            return []
        target = resolve(reference, self.root)
        if target is not None:
            return self._flatten(target, (*references, reference))
        if reference.startswith("#/"):
            self.slip(f"$ref {reference!r:.200} points to nothing")
        self.unsupported("$ref", " outside the schema")
        return [{"type": ANY}]

    def _checked(self, given: Any) -> JsonObject:
        """Return a copy without nulls and malformed keywords, and with the spellings of old drafts made current."""
        if not isinstance(given, dict):
            self.slip(f"{given!r:.60} is no schema")
            return {}
        schema = {key: value for key, value in given.items() if value is not None or key == "const"}
        if isinstance(schema.get("required"), bool):  # draft 3, which hand-written tools still have
            del schema["required"]
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(schema.get(exclusive), bool):  # draft 4, where it is a flag on the bound
                is_exclusive = schema.pop(exclusive)
                if is_exclusive and bound in schema:
                    schema[exclusive] = schema.pop(bound)
        for keyword, value in list(schema.items()):
            has_wrong_type = keyword in _SHAPES and not isinstance(value, _SHAPES[keyword])
            if has_wrong_type or (keyword in COUNTS and not (value >= 0 and value == int(value))):
                del schema[keyword]
                self.slip(f"'{keyword}' cannot be {value!r:.60}")
            demands_nothing = keyword == "uniqueItems" and value is False
            if keyword in _UNSUPPORTED and not demands_nothing:
                self.unsupported(keyword)
        if not all(isinstance(key, str) for key in schema.get("required", ())):
            self.slip("'required' must list names")
            del schema["required"]
        return schema

    def _own_keywords(self, schema: JsonObject) -> JsonObject:
        """Return what the schema itself demands, without its references and combinators."""
        flat = {key: value for key, value in schema.items() if key in _OWN_KEYWORDS}
        flat |= {key: int(flat[key]) for key in COUNTS if key in flat}
        declared = schema.get("type", list(ANY))
        names = [declared] if isinstance(declared, str) else declared
        if unknown := [name for name in names if not isinstance(name, str) or name not in ANY]:
            self.slip(f"{unknown[0]!r:.60} is no JSON Schema type")
            names = list(ANY)
        flat["type"] = with_implied_types(names, schema)
        if isinstance(flat.get("items"), list):  # the spelling of older drafts
            flat["prefixItems"] = flat.pop("items")
        if "patternProperties" in schema:  # it is not enforced, so any key may be one that it allows
            flat["additionalProperties"] = True
        if any(schema.get(keyword, False) is not False for keyword in _MAY_DECLARE):
            flat[OPEN] = True
        return self._intersect(flat, {"enum": [schema["const"]]}) if "const" in schema else flat

    def _intersect(self, first: JsonObject, second: JsonObject) -> JsonObject:
        merged = first | second
        for keyword in (first.keys() & second.keys()) - {"properties"}:
            one, other = first[keyword], second[keyword]
            if keyword in _INTERSECTIONS:
                merged[keyword] = one if is_same_value(one, other) else _INTERSECTIONS[keyword](one, other)
            elif one != other:
                # Two patterns, for example, cannot be merged. The second stays, or the longer of two `prefixItems`.
                self.unsupported(keyword, " twice on one value")
                if keyword == "prefixItems":
                    merged[keyword] = max(one, other, key=len)
        if "properties" in merged:
            keys = first.get("properties", {}) | second.get("properties", {})
            merged["properties"] = {key: _property_of_both(key, first, second) for key in keys}
        return merged


def _exactly(value: list[Any] | JsonObject) -> JsonObject:
    """Return the branch for an array or object of an enum. As one lexeme, it would hide values that begin alike."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _property_of_both(key: str, first: JsonObject, second: JsonObject) -> Any:
    """Return a property's schema in an intersection. A side that lacks it applies its `additionalProperties`."""
    one = first.get("properties", {}).get(key, first.get("additionalProperties", True))
    other = second.get("properties", {}).get(key, second.get("additionalProperties", True))
    if one is True:
        return other
    return one if other is True or is_same_value(one, other) else _all_of(one, other)


def _with_open_parts(flat: JsonObject) -> JsonObject:
    """Pass the `OPEN` mark down to the schemas of the properties and items."""

    def opened(schema: Any) -> Any:
        return schema | {OPEN: True} if isinstance(schema, dict) else schema

    parts: JsonObject = {key: opened(flat[key]) for key in ("items", "additionalProperties") if key in flat}
    if "properties" in flat:
        parts["properties"] = {key: opened(schema) for key, schema in flat["properties"].items()}
    if "prefixItems" in flat:
        parts["prefixItems"] = list(map(opened, flat["prefixItems"]))
    return flat | parts


def _with_siblings(options: list[JsonObject]) -> list[JsonObject]:
    """Give each option of an `anyOf` the others' properties as `SIBLINGS`, as a value may fit several at once."""
    objects = [flat for flat in options if flat.get("properties") and "object" in flat["type"]]
    if len(objects) < 2 or _are_disjoint([[flat] for flat in objects[:64]]):  # a sample, as the test is quadratic
        return options
    declared: dict[str, list[Any]] = {}
    for flat in objects:
        for key, schema in flat["properties"].items():
            declared.setdefault(key, []).append(schema)
    if len(objects) * len(declared) > MAX_BRANCHES:  # too many to list, so allow any further property
        return [flat | {OPEN: True} for flat in options]
    siblings = {key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for key, schemas in declared.items()}
    return [flat | {SIBLINGS: flat.get(SIBLINGS, {}) | siblings} for flat in options]


def is_within(number: float, bounds: JsonObject) -> bool:
    return all(holds(number, bounds[keyword]) for keyword, holds in _BOUND_TESTS.items() if keyword in bounds)


def meets_own_keywords(value: Any, flat: JsonObject) -> bool:
    """Return whether a value has one of the set of types in `flat`, and keeps to its bounds, lengths and pattern."""
    checkpoint()
    type_ = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
    if type_ not in flat["type"]:
        return False
    if type_ == "string":
        if "pattern" in flat and not may_match(flat["pattern"], value):
            return False
        return bool(flat.get("minLength", 0) <= len(value) <= flat.get("maxLength", len(value)))
    if type_ == "array":
        return bool(flat.get("minItems", 0) <= len(value) <= flat.get("maxItems", len(value)))
    return type_ not in ("integer", "number") or is_within(value, flat)


def _are_disjoint(options: list[list[JsonObject]]) -> bool:
    if _have_distinct_tags([flat for option in options for flat in option]):
        return True
    return all(_differ(a, b) for first, second in combinations(options, 2) for a in first for b in second)


def _have_distinct_tags(flats: list[JsonObject]) -> bool:
    """Return whether these differ in their enums or in one required constant. This usual case compares no pairs."""
    if _are_distinct_scalars([flat.get("enum", []) for flat in flats]):
        return True
    required_by_all = set.intersection(*(set(flat.get("required", ())) for flat in flats))
    return any(_are_distinct_scalars([_constants(flat, key) for flat in flats]) for key in required_by_all)


def _are_distinct_scalars(enums: list[list[Any]]) -> bool:
    """Return whether each list has values, all of them are scalars, and none comes twice."""
    values = [value for enum in enums for value in enum]
    are_scalars = not any(isinstance(value, list | dict) for value in values)
    return all(enums) and are_scalars and len(set(values)) == len(values)


def _differ(first: JsonObject, second: JsonObject) -> bool:
    """Return whether two flat schemas differ by type, by enum, or by a required property that is a constant."""
    checkpoint()
    if not first["type"] & second["type"]:
        return True
    if "enum" in first and "enum" in second:
        return not any(_is_among(value, second["enum"]) for value in first["enum"])
    for key in set(first.get("required", ())) & set(second.get("required", ())):
        in_first, in_second = _constants(first, key), _constants(second, key)
        if in_first and in_second and not any(_is_among(value, in_second) for value in in_first):
            return True
    return False


def _constants(flat: JsonObject, key: str) -> list[Any]:
    """Return the values to which `const` or `enum` limits this property, or an empty list if neither does."""
    schema = flat.get("properties", {}).get(key)
    if not isinstance(schema, dict):
        return []
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []

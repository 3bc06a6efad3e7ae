"""Finds which types a JSON Schema allows, for formats that write `3` and `"3"` alike.

Schemas come from clients, so any JSON is accepted as one. A malformed keyword is ignored.
"""

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from tabby_core.api import JsonObject

Path = tuple[str | int, ...]  # the keys and indexes that lead to a value within a call's arguments

ANY = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    list: "array",
    dict: "object",
}
# Hand-written schemas use Python's names. The grammar does not enforce them, but they show how to read a raw value.
_TYPE_ALIASES = {class_.__name__: type_ for class_, type_ in _TYPES.items()}
_TYPING_KEYWORDS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_HOLD_ONE_SCHEMA = ("items", "additionalProperties")
_HOLD_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
HOLD_A_MAP = ("properties", "$defs", "definitions")
_MAX_DEPTH = 32
_TYPED_ITEMS = 64  # items past this index are taken to have one type


def type_of(value: Any) -> str:
    """Return a value's JSON type. Subclasses count, such as those that keep a past call's text."""
    return next((_TYPES[class_] for class_ in type(value).__mro__ if class_ in _TYPES), "null")


def is_same_value(first: Any, second: Any) -> bool:
    """Return whether two JSON values are equal. As in JSON Schema, 1 equals 1.0 but does not equal true."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same_value, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same_value(first[key], second[key]) for key in first)
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def resolve(reference: Any, root: Any) -> Any:
    """Return the target of a `$ref` within `root`, or None if it points elsewhere or to nothing."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")  # the escapes of a JSON Pointer
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def with_implied_types(names: Iterable[str], schema: JsonObject) -> frozenset[str]:
    """Return the types that a schema names, with integer for a number, and with null if the schema is `nullable`."""
    types = set(names)
    if "number" in types:
        types.add("integer")
    if schema.get("nullable"):
        types.add("null")
    return frozenset(types)


def declared_types(schema: JsonObject) -> frozenset[str]:
    """Return the types that a schema's own `type`, `enum` and `const` allow, without following references."""
    types = ANY
    declared = schema.get("type")
    given = declared if isinstance(declared, list) else [declared]
    names = {_TYPE_ALIASES.get(name.lower(), name.lower()) for name in given if isinstance(name, str)}
    if names & ANY:
        types &= with_implied_types(names, schema)
    if "const" in schema:
        types &= {type_of(schema["const"])}
    if isinstance(schema.get("enum"), list):
        types &= set(map(type_of, schema["enum"]))
    return types


class ParameterTypes:
    """Looks up the types that one tool's schema allows for each parameter. Threads do not share it."""

    def __init__(self, schema: JsonObject | None) -> None:
        self.root = schema or {}
        # This is a cache by each schema's id(), because references may form a loop or lead to one schema many times.
        self._types: dict[int, frozenset[str]] = {}
        self._types_by_path: dict[Path, frozenset[str]] = {}
        required = self.root.get("required")
        self.required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []

    @cached_property
    def has_options(self) -> bool:
        """Whether the schema is a union of several sets of parameters."""
        return any("anyOf" in part or "oneOf" in part for part in parts_of(self.root, self.root))

    @cached_property
    def all_keys(self) -> set[str]:
        """The name of every property, at any depth."""
        keys: set[str] = set()
        pending: list[Any] = [self.root]
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                keys.update(as_dict(value.get("properties")))
            pending += value.values() if isinstance(value, dict) else _sequence(value)
        return keys

    @cached_property
    def _parameters(self) -> set[str]:
        return {key for part in parts_of(self.root, self.root) for key in as_dict(part.get("properties"))}

    def keys_at(self, path: Path) -> set[str]:
        """Return the keys that an object at this place may declare. Below the top, that is any key of the schema."""
        return self.all_keys if path else self._parameters

    def at(self, path: Path) -> frozenset[str]:
        """Return the types of the valid values at this place, or more where that is hard to tell."""
        if not self.root or len(path) > _MAX_DEPTH:
            return ANY
        path = tuple(step if isinstance(step, str) else min(step, _TYPED_ITEMS) for step in path)
        if path not in self._types_by_path:
            self._types_by_path[path] = self._within(self.root, path, {}, 0) or ANY
        return self._types_by_path[path]

    def only_schema(self, key: str) -> Any:
        """Return the schema of this property, or None if the tool gives it none or several."""
        first, *others = self._schemas(key) or [None]
        return first if all(is_same_value(first, other) for other in others) else None

    def of(self, key: str) -> frozenset[str]:
        """Return the types that this parameter may have. An undeclared parameter may have any."""
        return frozenset().union(*map(self.of_schema, self.typed_schemas(key))) or ANY

    def typed_schemas(self, key: str) -> list[Any]:
        """Return the schemas of this property that restrict its type. A union with another would allow all types."""
        return [schema for schema in self._schemas(key) if as_dict(schema).keys() & _TYPING_KEYWORDS]

    def of_schema(self, schema: Any, depth: int = 0) -> frozenset[str]:
        """Return the types that a schema allows, with its references and combinators followed."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return ANY
        if id(schema) not in self._types:
            self._types[id(schema)] = ANY  # the answer if a reference leads back here
            combined = self._combined(schema, lambda part: self.of_schema(part, depth + 1))
            self._types[id(schema)] = declared_types(schema) & combined
        return self._types[id(schema)]

    def _within(
        self, schema: Any, path: Path, known: dict[tuple[int, int], frozenset[str]], depth: int
    ) -> frozenset[str]:
        """Return the types that a value of this schema may have at the path inside it."""
        if schema is False:  # the schema that allows no value
            return frozenset()
        if not path:
            return self.of_schema(schema)
        if not isinstance(schema, dict) or depth > 2 * _MAX_DEPTH:
            return ANY
        key = (id(schema), len(path))
        if key not in known:
            known[key] = ANY  # the answer if a reference leads back here
            step, later_steps = path[0], path[1:]
            container_type = "object" if isinstance(step, str) else "array"
            child_schema = _child(schema, step) if container_type in declared_types(schema) else False
            own_types = self._within(child_schema, later_steps, known, depth + 1)
            known[key] = own_types & self._combined(schema, lambda part: self._within(part, path, known, depth + 1))
        return known[key]

    def _combined(self, schema: JsonObject, types_of: Callable[[Any], frozenset[str]]) -> frozenset[str]:
        """Return the types that a schema's reference, its `allOf` and its unions all allow."""
        binding = [resolve(schema.get("$ref"), self.root), *_sequence(schema.get("allOf"))]
        types = ANY.intersection(*map(types_of, binding))
        for keyword in ("anyOf", "oneOf"):
            if options := _sequence(schema.get(keyword)):
                types &= frozenset().union(*map(types_of, options))
        return types

    def _schemas(self, key: str) -> list[Any]:
        """Return each schema that some part of the tool gives this property."""
        schemas = []
        for part in parts_of(self.root, self.root):
            properties = as_dict(part.get("properties"))
            if key in properties:
                schemas.append(properties[key])
            elif as_dict(part.get("additionalProperties")):
                schemas.append(part["additionalProperties"])
        return schemas


def parts_of(schema: Any, root: JsonObject) -> Iterator[JsonObject]:
    """Yield the schema, and each schema that applies to the same value through a reference, a union or a condition."""
    pending = [schema]
    seen: set[int] = set()
    while pending:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        pending += [resolve(part.get("$ref"), root), part.get("then"), part.get("else")]
        pending += [option for keyword in ("allOf", "anyOf", "oneOf") for option in _sequence(part.get(keyword))]
        pending += [*as_dict(part.get("dependentSchemas")).values(), *as_dict(part.get("dependencies")).values()]


def subschemas(keyword: str, value: Any) -> list[tuple[Path, Any]]:
    """Return each schema in a keyword's value, with the steps that lead to it from that value."""
    if keyword in HOLD_A_MAP and isinstance(value, dict):
        return [((key,), part) for key, part in value.items()]
    if keyword in _HOLD_A_LIST and isinstance(value, list):
        return [((index,), part) for index, part in enumerate(value)]
    if keyword in _HOLD_ONE_SCHEMA and isinstance(value, dict):
        return [((), value)]
    return []


def _child(schema: JsonObject, step: str | int) -> Any:
    """Return the schema that this one's own keywords give a property or an item."""
    if isinstance(step, str):
        others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        return as_dict(schema.get("properties")).get(step, others)
    items = schema.get("items", True)
    fixed = items if isinstance(items, list) else _sequence(schema.get("prefixItems"))
    if step >= len(fixed):
        return items
    return True if step == _TYPED_ITEMS else fixed[step]  # that index stands for all later ones too


def as_dict(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _sequence(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []

"""What a JSON Schema says of types, for formats whose values carry none. Any JSON is taken as a schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tabby_core.api import JsonObject

ANY = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Hand-written schemas use these names. The grammar enforces none of them, but they still show how to read a raw value.
_TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_TYPING_KEYWORDS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_MAX_DEPTH = 32


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def is_same_value(first: Any, second: Any) -> bool:
    """Compare as JSON does, where 1 equals 1.0 but does not equal true."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same_value, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same_value(first[key], second[key]) for key in first)
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def resolve(reference: Any, root: Any) -> Any:
    """The target of a local `$ref`, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def declared_types(schema: JsonObject) -> frozenset[str]:
    """The types that a schema allows by its own `type`, `enum` and `const`."""
    types = ANY
    declared = schema.get("type")
    given = declared if isinstance(declared, list) else [declared]
    names = {_TYPE_ALIASES.get(name.lower(), name.lower()) for name in given if isinstance(name, str)}
    if names & ANY:
        types &= names | ({"integer"} if "number" in names else set()) | ({"null"} if schema.get("nullable") else set())
    if "const" in schema:
        types &= {type_of(schema["const"])}
    if isinstance(schema.get("enum"), list):
        types &= set(map(type_of, schema["enum"]))
    return types


class ParameterTypes:
    """The parameters of one tool."""

    def __init__(self, schema: JsonObject | None) -> None:
        self.root = schema or {}
        self._types: dict[int, frozenset[str]] = {}  # by a schema's id(): references may loop or fan out
        required = self.root.get("required")
        self.required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []

    @property
    def has_options(self) -> bool:
        """Whether the tool has several sets of parameters to choose from."""
        return any("anyOf" in part or "oneOf" in part for part in parts_of(self.root, self.root))

    def keys(self) -> Iterator[str]:
        """The names of properties, at any depth."""
        pending: list[Any] = [self.root]
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                yield from _mapping(value.get("properties"))
            pending += value.values() if isinstance(value, dict) else _sequence(value)

    def only_schema(self, key: str) -> Any:
        """Return the schema of this property, or None if the tool gives it none or several."""
        first, *others = self._schemas(key) or [None]
        return first if all(is_same_value(first, other) for other in others) else None

    def of(self, key: str) -> frozenset[str]:
        return frozenset().union(*map(self.of_schema, self.typed_schemas(key))) or ANY

    def typed_schemas(self, key: str) -> list[Any]:
        """A declaration that says nothing of types does not widen one that does, so it is left out."""
        return [schema for schema in self._schemas(key) if _mapping(schema).keys() & _TYPING_KEYWORDS]

    def of_schema(self, schema: Any, depth: int = 0) -> frozenset[str]:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return ANY
        if id(schema) not in self._types:
            self._types[id(schema)] = ANY
            types = declared_types(schema)
            for part in [resolve(schema.get("$ref"), self.root), *_sequence(schema.get("allOf"))]:
                types &= self.of_schema(part, depth + 1)
            for keyword in ("anyOf", "oneOf"):
                if options := _sequence(schema.get(keyword)):
                    types &= frozenset().union(*(self.of_schema(option, depth + 1) for option in options))
            self._types[id(schema)] = types
        return self._types[id(schema)]

    def _schemas(self, key: str) -> list[Any]:
        """Return each schema that some part of the tool gives this property."""
        parts = [(part, _mapping(part.get("properties"))) for part in parts_of(self.root, self.root)]
        return [
            properties[key] if key in properties else part["additionalProperties"]
            for part, properties in parts
            if key in properties or _mapping(part.get("additionalProperties"))
        ]


def parts_of(schema: Any, root: JsonObject) -> Iterator[JsonObject]:
    """Yield the schema, and each schema that applies to the same value through a reference, a union or a condition."""
    pending, seen = [schema], set()
    while pending:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        pending += [resolve(part.get("$ref"), root), part.get("then"), part.get("else")]
        pending += [option for keyword in ("allOf", "anyOf", "oneOf") for option in _sequence(part.get(keyword))]
        pending += [*_mapping(part.get("dependentSchemas")).values(), *_mapping(part.get("dependencies")).values()]


def _mapping(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _sequence(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []

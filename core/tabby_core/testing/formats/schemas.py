"""Generates random tools whose schemas use the JSON Schema features that real clients send."""

from random import Random
from typing import Any

from tabby_core.api import JsonObject, Tool

_KEYS = ("path", "pa", "name", "max-results", "from", "cost centre", "a.b", "größe")
_DEFINITIONS: JsonObject = {
    "Colour": {"type": "string", "enum": ["red", "green"]},
    "Count": {"type": "integer", "minimum": 1, "maximum": 9},
    "Tree": {
        "type": "object",
        "properties": {"label": {"type": "string"}, "children": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}},
        "required": ["label"],
        "additionalProperties": False,
    },
}
_LEAVES: tuple[Any, ...] = (
    True,
    {},
    *({"type": name} for name in ("string", "string", "integer", "number", "boolean", "null", "array", "object")),
    *({"type": [name, "null"]} for name in ("string", "integer", "boolean", "array")),
    *({"$ref": f"#/$defs/{name}"} for name in _DEFINITIONS),
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "maxLength": 0},
    {"type": "string", "minLength": 1, "maxLength": 2000},
    {"type": "string", "pattern": "^[a-z]{2}-\\d{1,3}$"},
    {"type": "string", "pattern": "^\\d+$"},
    {"type": "string", "pattern": "^a|b$"},
    {"type": "string", "pattern": "^(true|\\s+|[\"'\\\\]+)$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": 50, "multipleOf": 5},
    {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
    {"enum": ["on", "only", "1", "true", "None", "it's", 'a "b"', " x\n", ""]},
    {"enum": [1, 2.5, "two", "3", None, False, [1], {"a": "b"}]},
    {"type": "string", "enum": ["a1", "b", "c"], "pattern": "\\d"},
    {"type": "integer", "enum": [0, 3, 4, 9], "exclusiveMinimum": 0, "multipleOf": 3},
    {"const": "fixed"},
    {"const": 2.0},
    {"allOf": [{"$ref": "#/$defs/Count"}, {"minimum": 7}]},
    {"oneOf": [{"type": "boolean"}, {"$ref": "#/$defs/Colour"}]},
    {"type": "object", "additionalProperties": {"type": "integer"}},
)


def random_tools(random: Random) -> list[Tool]:
    """Return two tools. One's name is a prefix of the other's, to test that a grammar tells them apart."""
    return [Tool(name, parameters=_top(random) | {"$defs": _DEFINITIONS}) for name in ("run", "run.all-2")]


def _top(random: Random) -> JsonObject:
    draw = random.random()
    if draw < 0.1:
        return {"type": "object", "anyOf": [_object(random, 0), _object(random, 0)]}
    return {"$ref": "#/$defs/Tree"} if draw < 0.15 else _object(random, 0)


def _object(random: Random, depth: int) -> JsonObject:
    keys = random.sample(_KEYS, random.randint(0, 4 - depth))
    schema: JsonObject = {
        "type": "object",
        "properties": {key: _schema(random, depth + 1) for key in keys},
        "required": [key for key in keys if random.random() < 0.6],
    }
    if random.random() < 0.5:
        schema["additionalProperties"] = random.choice((False, False, random.choice(_LEAVES)))
    return schema


def _schema(random: Random, depth: int) -> Any:
    if depth >= 3:
        return random.choice(_LEAVES)
    draw = random.random()
    if draw < 0.1:
        return _object(random, depth)
    if draw < 0.2:
        counts = random.choice(({}, {"minItems": 1}, {"maxItems": 2}, {"minItems": 2, "maxItems": 3}))
        return {"type": "array", "items": _schema(random, depth + 1), **counts}
    if draw < 0.25:
        return {"type": "array", "prefixItems": random.sample(_LEAVES, 2), "items": False}
    if draw < 0.45:
        return {"anyOf": [_schema(random, depth + 1), _schema(random, depth + 1)]}
    return random.choice(_LEAVES)

"""Each format's grammars accept exactly the calls that the `jsonschema` library finds valid."""

from random import Random

import pytest

from tabby_core.api import Elements, Parameters, Tool
from tabby_core.testing.formats.schemas import random_tools
from tests.formats.bundled import FORMATS
from tests.support.schemas.differential import Comparison

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
WORDS = {"type": "array", "items": STRING}
AWKWARD = {
    "unions": {
        "properties": {
            "one_or_more": {"anyOf": [STRING, WORDS]},
            "text_or_count": {"anyOf": [STRING, INTEGER | {"minimum": 5}]},
            "text_or_point": {"anyOf": [STRING | {"minLength": 1}, {"properties": {"x": INTEGER}, "type": "object"}]},
        }
    },
    "patterned_items": {"properties": {"lines": {"type": "array", "items": STRING | {"pattern": r"\S"}}}},
    "formats": {"properties": {name: STRING | {"format": name} for name in ("email", "date-time", "time", "uuid")}},
    "condition": {
        "properties": {"kind": {"enum": ["web", "file"]}, "options": {"type": "object", "properties": {"a": STRING}}},
        "if": {"properties": {"kind": {"const": "web"}}},
        "then": {"properties": {"port": INTEGER, "options": {"properties": {"b": INTEGER}}}, "required": ["port"]},
    },
    "parts": {"allOf": [{"properties": {"a": STRING}, "required": ["a"]}, {"properties": {"b": INTEGER}}]},
    "options": {
        "properties": {},
        "oneOf": [{"properties": {key: STRING}, "required": [key]} for key in ("isbn", "title")],
    },
    "tagged_options": {
        "oneOf": [
            {"properties": {"kind": {"const": kind}, key: schema}, "required": ["kind", key]}
            for kind, key, schema in (("word", "text", STRING), ("list", "words", WORDS))
        ]
    },
    "wide": {"properties": {f"p{number}": INTEGER for number in range(90)}, "required": ["p3", "p88"]},
    "maps": {"properties": {"headers": {"type": "object", "additionalProperties": STRING}}, "additionalProperties": {}},
}


def writes_no_types(body):
    return isinstance(body, Parameters | Elements) or body.values.quotes_all


@pytest.mark.parametrize("name", FORMATS)
def test_on_generated_and_awkward_schemas(name):
    random, comparison = Random(name), Comparison(FORMATS[name])
    for tool in [tool for _ in range(12) for tool in random_tools(random)]:
        # If a format writes no types, one text can fit two options of a union with different values, so skip those.
        if not ("anyOf" in tool.parameters and writes_no_types(FORMATS[name].call.body)):
            comparison.add(tool, random, 6)
    for title, schema in AWKWARD.items():
        comparison.add(Tool(title, parameters={"type": "object"} | schema), random, 15)
    assert not comparison.faults, "\n".join(comparison.faults[:5])
    assert comparison.counts["valid"] > 150
    assert comparison.counts["invalid"] > 40

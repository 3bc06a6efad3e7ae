"""The grammar and the validator read the keywords of every draft alike, and say what they cannot enforce."""

import pytest

from tabby_core.api import Tool
from tabby_core.syntax.grammar.calls import has_slips, masked_calls
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.schema.violations import violations
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing.formats.walks import Walker
from tests.formats.bundled import FORMATS

INTEGER, STRING = {"type": "integer"}, {"type": "string"}

each_kind_of_body = pytest.mark.parametrize("name", ["hermes", "glm4_5", "minimax_m3", "gemma4", "lfm2"])


def tool_with(schema, *, strict=False):
    return Tool("save", parameters={"type": "object", "properties": {"x": schema}, "required": ["x"]}, strict=strict)


def taken(name, tool, values):
    """Return those of the values that the grammar allows."""
    walker = Walker(FORMATS[name])
    grammar = walker.compile(masked_calls(FORMATS[name], [tool], parallel=False))
    texts = [write_calls(FORMATS[name], [WrittenCall("save", {"x": value})]) for value in values]
    return [value for value, text in zip(values, texts, strict=True) if walker.refused(grammar, text) is None]


def tagged(kind, **more):
    return {"type": "object", "properties": {"kind": kind, "n": INTEGER}, "required": ["kind"]} | more


ENFORCED = {
    "draft 3's required": (INTEGER | {"required": True}, [1], [True]),
    "draft 4's exclusive bounds": (
        INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False},
        [2, 3],
        [1, 4],
    ),
    "draft 7's tuple": ({"type": "array", "items": [INTEGER, {"type": "boolean"}]}, [[1, True]], [[True, 1]]),
    "OpenAPI's nullable": (INTEGER | {"nullable": True}, [1, None], [True]),
    "a const within an enum": ({"enum": [1, 2], "const": 2}, [2], [1]),
    "two enums": ({"allOf": [{"enum": [1, 2, 3]}, {"enum": [2.0, 3, 4]}]}, [2, 3], [1, 4]),
    "two schemas for the items": (
        {"type": "array", "allOf": [{"items": INTEGER}, {"items": {"minimum": 5}}]},
        [[5, 6]],
        [[4], [5.5]],
    ),
    "two schemas for a property": (
        {"type": "object", "allOf": [{"properties": {"n": INTEGER}}, {"properties": {"n": {"maximum": 5}}}]},
        [{"n": 5}],
        [{"n": 6}, {"n": 0.5}],
    ),
    "options that are enums": ({"oneOf": [{"enum": [1, 2]}, {"const": 3}]}, [1, 3], [4]),
    "options that are enums of arrays": ({"oneOf": [{"enum": [[1], 2]}, {"const": [3]}]}, [[1], 2, [3]], [[2]]),
    "options of which only two have tags": (
        {"oneOf": [tagged({"const": 1}), tagged({"enum": [2, 3]}), INTEGER]},
        [{"kind": 1}, {"kind": 3, "n": 1}, 7],
        [{"kind": 4}],
    ),
    "a reference into a list": (
        {"anyOf": [INTEGER | {"maximum": 5}, {"type": "array", "items": {"$ref": "#/properties/x/anyOf/0"}}]},
        [5, [1, 2]],
        [6, [6]],
    ),
    "a reference to itself": ({"anyOf": [INTEGER, {"$ref": "#/properties/x"}]}, [1], [True]),
}


@each_kind_of_body
@pytest.mark.parametrize(("schema", "valid", "invalid"), ENFORCED.values(), ids=ENFORCED)
def test_a_keyword_is_enforced(name, schema, valid, invalid):
    tool = tool_with(schema, strict=True)
    assert taken(name, tool, valid + invalid) == valid
    assert [value for value in valid + invalid if not violations({"x": value}, tool.parameters)] == valid


UNENFORCED = {
    "two patterns": (STRING | {"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "ab", "'pattern' cannot be enforced"),
    "two tuples": (
        {"type": "array", "allOf": [{"prefixItems": [INTEGER]}, {"prefixItems": [{}, INTEGER]}]},
        [1, 2],
        "'prefixItems' cannot be enforced twice",
    ),
    "a long pattern": (STRING | {"pattern": "(a|b)?" * 3000}, "ab", "parts in a row"),
    "a fine step": ({"type": "number", "multipleOf": 1e-30}, 0.5, "'multipleOf' cannot be enforced"),
    "keys by pattern": (
        {"type": "object", "properties": {"a": {}}, "patternProperties": {"^x": {}}, "additionalProperties": False},
        {"a": 1, "xy": 2},
        "'patternProperties' cannot be enforced",
    ),
    "a condition on a tuple's item": (
        {"type": "array", "prefixItems": [tagged(INTEGER)], "if": {}, "then": {"items": {"properties": {"z": {}}}}},
        [{"kind": 1, "z": 2}],
        "'if' cannot be enforced",
    ),
}


@each_kind_of_body
@pytest.mark.parametrize(("schema", "valid", "cause"), UNENFORCED.values(), ids=UNENFORCED)
def test_what_cannot_be_enforced_lets_valid_values_pass_and_refuses_a_strict_tool(name, schema, valid, cause):
    assert taken(name, tool_with(schema), [valid]) == [valid]
    assert not violations({"x": valid}, tool_with(schema).parameters)
    with pytest.raises(GrammarError, match=cause):
        taken(name, tool_with(schema, strict=True), [])


MISTAKEN = {
    "bounds that cross": ({"type": "number", "minimum": 0.5, "maximum": 0.25}, "no value satisfies its property 'x'"),
    "counts that cross": ({"type": "array", "minItems": 2, "maxItems": 1}, "no value satisfies its property 'x'"),
    "a pattern too long": (STRING | {"pattern": "^aaa$", "maxLength": 2}, "no value satisfies its property 'x'"),
    "a huge length": (STRING | {"minLength": 10**6}, "'minLength' is over"),
    "required numbers": ({"required": [1]}, "'required' must list names"),
}


@each_kind_of_body
@pytest.mark.parametrize(("schema", "cause"), MISTAKEN.values(), ids=MISTAKEN)
def test_a_mistake_frees_its_value_and_refuses_a_strict_tool(name, schema, cause):
    assert has_slips(FORMATS[name], tool_with(schema))
    assert taken(name, tool_with(schema), ["any"]) == ["any"]
    with pytest.raises(GrammarError, match=cause):
        taken(name, tool_with(schema, strict=True), [])


@each_kind_of_body
def test_a_schema_that_is_given_up_leaves_the_other_tools_whole(name):
    empty = {"type": "object", "additionalProperties": False}  # it gets the same rules as a tool without parameters
    unusable = Tool("save", parameters={"properties": {"options": empty, "key": {"const": "x" * 10_001}}})
    format_, walker = FORMATS[name], Walker(FORMATS[name])
    grammar = walker.compile(masked_calls(format_, [Tool("start"), unusable, Tool("stop")], parallel=False))
    assert walker.refused(grammar, write_calls(format_, [WrittenCall("stop", {})])) is None

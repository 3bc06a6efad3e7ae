"""Tools with varied, bounded schemas, and a question for each."""

import json

import jsonschema
import tokenizers

from tests.support.client import function_tool

WORD = {"type": "string", "maxLength": 16}
PLACE = {
    "type": "object",
    "properties": {"city": WORD, "lat": {"type": "integer", "minimum": -90, "maximum": 90}},
    "required": ["city"],
    "additionalProperties": False,
}


def _tool(name, properties, required, **more):
    tool = function_tool(name, properties, required)
    tool["function"]["parameters"] |= {"additionalProperties": False} | more
    return tool


TASKS = [
    (
        "What is the weather in Oslo?",
        _tool("get_weather", {"city": WORD, "unit": {"enum": ["celsius", "fahrenheit"]}}, ["city", "unit"]),
    ),
    (
        "Book a table for four, outside.",
        _tool(
            "book_table",
            {
                "guests": {"type": "integer", "minimum": 1, "maximum": 12},
                "outdoor": {"type": "boolean"},
                "note": {"anyOf": [WORD, {"type": "null"}]},
            },
            ["guests", "outdoor"],
        ),
    ),
    (
        "Tag ticket AB-123 as urgent.",
        _tool(
            "issues.set-tags",
            {
                "ticket": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
                "tags": {"type": "array", "items": WORD, "minItems": 1, "maxItems": 2},
            },
            ["ticket", "tags"],
        ),
    ),
    (
        "Plan a trip from Bergen on 2027-03-01.",
        _tool(
            "plan_trip",
            {"from": {"$ref": "#/$defs/Place"}, "date": {"type": "string", "format": "date"}},
            ["from", "date"],
            **{"$defs": {"Place": PLACE}},
        ),
    ),
    (
        "Set the volume to half.",
        _tool(
            "set_volume",
            {"level": {"type": ["integer", "null"], "minimum": 0, "maximum": 100, "multipleOf": 5}},
            ["level"],
        ),
    ),
]


def is_valid(calls, tool):
    """Whether a reply is one call that an independent validator accepts."""
    function = tool["function"]
    if [call["function"]["name"] for call in calls] != [function["name"]]:
        return False
    try:
        jsonschema.validate(
            json.loads(calls[0]["function"]["arguments"]),
            function["parameters"],
            format_checker=jsonschema.FormatChecker(),
        )
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def closing_bias(folder, others=(")", "/", "</")):
    """Return a `logit_bias` with which a model without training closes its call at once, and so comes to the mask.

    `others` close the calls of formats that are not JSON.
    """
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    biases = {"}": 100, "<|im_end|>": 95, "{": 50, " {": 50, "<": 25} | dict.fromkeys(others, 90)
    encoded = ((tokenizer.encode(text, add_special_tokens=False).ids, bias) for text, bias in biases.items())
    return {str(ids[0]): bias for ids, bias in encoded if len(ids) == 1}

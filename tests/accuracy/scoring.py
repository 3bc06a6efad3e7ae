"""Scores calls by the rules of BFCL's syntax-tree check, and checks them against their schemas.

A reply is right if its calls match the expected ones in any order. A call matches if it has the right name, every
required argument and no unknown one, and if each value is among the acceptable ones. An acceptable value of "" means
that the argument may be left out. Strings are compared without case, spaces and some punctuation.
"""

import json
import re

from jsonschema import Draft202012Validator

_IGNORED_IN_STRINGS = re.compile(r"[ ,./\-_*^]")
_HERMES_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def calls_in(message, *, read_content=False):
    """Each call as (name, arguments), where the arguments are None if they are not JSON."""
    calls = [
        (call["function"]["name"], _decoded(call["function"]["arguments"])) for call in message.get("tool_calls") or ()
    ]
    if calls or not read_content:
        return calls
    written = map(_decoded, _HERMES_CALL.findall(message.get("content") or ""))
    return [(call.get("name"), call.get("arguments")) if isinstance(call, dict) else (None, None) for call in written]


def is_valid(call, tools):
    name, arguments = call
    schema = _schemas(tools).get(name)
    return schema is not None and isinstance(arguments, dict) and Draft202012Validator(schema).is_valid(arguments)


def is_right(calls, case):
    return len(calls) == len(case.expected) and _can_pair(calls, case.expected, _schemas(case.tools))


def _can_pair(calls, expected, schemas):
    return not calls or any(
        _call_matches(calls[0], wanted, schemas)
        and _can_pair(calls[1:], expected[:index] + expected[index + 1 :], schemas)
        for index, wanted in enumerate(expected)
    )


def _call_matches(call, wanted, schemas):
    (name, arguments), (wanted_name, acceptable) = call, wanted
    if name != wanted_name or not _matches(arguments, acceptable):
        return False
    properties = schemas[name].get("properties", {})
    return set(schemas[name].get("required", ())) <= arguments.keys() <= properties.keys() and not any(
        isinstance(value, float) and properties[key].get("type") == "integer" for key, value in arguments.items()
    )


def _matches(value, wanted):
    if isinstance(wanted, dict):
        # An object lists the acceptable values of each key.
        options = {key: listed if isinstance(listed, list) else [listed] for key, listed in wanted.items()}
        return (
            isinstance(value, dict)
            and all(key in value or "" in listed for key, listed in options.items())
            and all(any(_matches(item, option) for option in options.get(key, ())) for key, item in value.items())
        )
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(_matches, value, wanted))
    if isinstance(wanted, str):
        return isinstance(value, str) and _standardised(value) == _standardised(wanted)
    return value == wanted and isinstance(value, bool) == isinstance(wanted, bool)


def _standardised(text):
    return _IGNORED_IN_STRINGS.sub("", text).lower().replace("'", '"')


def _schemas(tools):
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}


def _decoded(text):
    try:
        return json.loads(text)
    except ValueError:
        return None

import json

import pytest

from tabby_core.parsing import parse


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("hermes", '<tool_call>{"name": "w", "arguments": {"a": 1}}, "n": 3}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "w", "arguments": {"a": 1} "n": 3}}</tool_call>'),
        ("mistral_old", '[TOOL_CALLS][{"name": "w", "arguments": {"a": 1}}, "n": 3}}]'),
        ("kimi", '<|tool_call_begin|>w:0<|tool_call_argument_begin|>{"a": 1} "n": 3}<|tool_call_end|>'),
        ("olmo3", "<function_calls>w(a=1)'/x')</function_calls>"),
    ],
)
def test_a_call_that_was_closed_too_early_does_not_look_valid(name, output):
    (call,) = parse(output, name).calls
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.arguments)

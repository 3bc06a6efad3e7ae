"""The scorer of `nox -s accuracy`, on cases of our own."""

import pytest

from tests.accuracy.cases import Case
from tests.accuracy.scoring import calls_in, is_right, is_valid
from tests.support.client import function_tool

TOOLS = [function_tool("tide", {"port": {"type": "string"}, "days": {"type": "integer"}, "at": {}}, ["port"])]
BREST = ("tide", {"port": ["Brest, FR"], "days": ["", 1], "at": ["", {"hour": [6, 7]}]})
CORK = ("tide", {"port": ["Cork"], "days": [2]})


@pytest.mark.parametrize(
    ("arguments", "right"),
    [
        ({"port": "brest fr"}, True),
        ({"port": "Brest, FR", "days": 1, "at": {"hour": 7}}, True),
        ({"port": "Brest"}, False),
        ({"days": 1}, False),
        ({"port": "Brest, FR", "days": 1.0}, False),
        ({"port": "Brest, FR", "days": True}, False),
        ({"port": "Brest, FR", "at": {"hour": 8}}, False),
        ({"port": "Brest, FR", "other": 1}, False),
        (None, False),
    ],
)
def test_one_call(arguments, right):
    assert is_right([("tide", arguments)], Case("", "", [], TOOLS, [BREST])) == right


def test_calls_match_in_any_order_and_none_may_be_missing_or_extra():
    calls = [("tide", {"port": "Cork", "days": 2}), ("tide", {"port": "Brest FR"})]
    assert is_right(calls, Case("", "", [], TOOLS, [BREST, CORK]))
    assert not is_right(calls[:1] * 2, Case("", "", [], TOOLS, [BREST, CORK]))
    assert not is_right(calls[:1], Case("", "", [], TOOLS, []))


def test_calls_are_read_from_the_content_only_on_request():
    message = {"content": '<tool_call>\n{"name": "tide", "arguments": {"port": 1}}\n</tool_call><tool_call>{oops'}
    assert calls_in(message) == []
    calls = calls_in(message, read_content=True)
    assert calls == [("tide", {"port": 1}), (None, None)]
    assert [is_valid(call, TOOLS) for call in [*calls, ("tide", {"port": "Cork"})]] == [False, False, True]

"""Past calls, as the writer puts them into a prompt."""

import pytest

from tabby_core.syntax.verbatim_json import read_number, verbatim_object
from tabby_core.syntax.writer import WrittenCall, write_calls
from tests.formats.bundled import FORMATS


@pytest.mark.parametrize(
    ("value", "type_", "text"),
    [(read_number("1.50"), "number", "1.50"), (verbatim_object({"x": 1}, '{"x":1}'), "object", '{"x":1}')],
)
def test_a_value_that_keeps_its_text_is_marked_with_its_own_type(value, type_, text):
    assert f'type="{type_}"<|sep|>{text}<' in write_calls(FORMATS["kimi_k3"], [WrittenCall("f", {"a": value})])

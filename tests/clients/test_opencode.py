"""opencode, over chat completions."""

import re

import pytest

from tests.clients.desk import SUMMARY
from tests.clients.opencode import opencode

pytestmark = pytest.mark.clients


def reading(desk):
    return lambda file: desk.calling("read", filePath=str(file))


def with_no_room_for_a_result(recipe):
    """opencode compacts once less than `output` is left. So with a tiny one, the next file overflows the context."""
    return re.sub(r'"output": \d+', '"output": 100', recipe)


def without_the_context_length(recipe):
    return re.sub(r'"limit": \{.*?\}', "", recipe)


def test_it_reads_the_note(any_desk):
    any_desk.read_with("read", filePath=str(any_desk.folder / "note.txt"), limit=10)
    assert any_desk.report in opencode(any_desk)


@pytest.mark.parametrize("overflow", ["refuse", "cut"])
def test_it_compacts_when_the_context_is_full_and_goes_on(desk, overflow):
    desk.read_until_summarised(reading(desk), overflow)
    assert desk.report in opencode(desk, with_no_room_for_a_result)
    assert desk.overflows
    assert SUMMARY in desk.prompts[-1]


@pytest.mark.parametrize("overflow", ["refuse", "fail"])
def test_without_the_context_length_it_goes_on_too_but_reports_the_error(desk, overflow):
    desk.read_until_summarised(reading(desk), overflow)
    output = opencode(desk, without_the_context_length, status=1)
    assert desk.report in output
    assert re.search("maximum context length|exceeds context window", output)

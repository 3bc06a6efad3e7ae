"""Formats whose calls have no marker: where a call is recognized, and how soon other text is streamed."""

import pytest

from tabby_core.api import Call, Content, Keywords, Name, Object, Tool, ToolFormat, Wrapper
from tabby_core.testing.formats.reading import new_parser, read
from tests.formats.bundled import FORMATS

TOOLS = [Tool("tide", parameters={"properties": {"port": {"type": "string"}}})]
NAME_LINE = ToolFormat(
    "name_line", call=Call(Name(), "\n", Object()), separator=">>>", lead=">>>", at_start=True, answer=("all\n", "")
)


@pytest.mark.parametrize(
    ("name", "clear", "rest"),
    [
        ("llama3_json", '{"name": "Ana"', ', "parameters": {}}'),
        ("llama3_json", '{"age": 3', "1}"),
        ("llama3_json", "Call it as ", '{"name": "tide", "parameters": {}}'),
        ("llama3_json", "```python", "\nx = 1\n```"),
        ("pythonic", "[2,", " 3] are primes."),
        ("pythonic", "[print(", "1)]"),
        ("pythonic", "[tide]", "(link)"),
    ],
)
def test_other_text_stays_content_and_streams_once_that_is_clear(name, clear, rest):
    parser = new_parser(FORMATS[name], TOOLS)
    early = [event for letter in clear for event in parser.feed(letter)]
    events = early + parser.feed(rest) + parser.finish()
    assert "".join(event.text for event in early) == clear.rstrip()
    assert {type(event) for event in events} == {Content}
    assert "".join(event.text for event in events) == clear + rest


@pytest.mark.parametrize(
    "text",
    [
        '<think>Not {"name": "tide", "parameters": {}} yet.</think>\n{"name": "tide", "parameters": {"port": "Ayr"}}',
        '```json\n{"name": "tide", "arguments": {"port": "Ayr"}}\n```',
    ],
    ids=["after reasoning", "in a fence"],
)
def test_a_call_counts_where_the_answer_begins(text):
    reading = read(FORMATS["llama3_json"], list(text), TOOLS)
    assert (reading.whole_calls, reading.content) == ([("tide", '{"port": "Ayr"}')], "")


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("tide\n{}>>>tide\n{}", "", 2),
        ("all\nOne moment.>>>tide\n{}", "One moment.", 1),
        ("all\ntide\n{} is all\n>>> 1 + 1", "tide\n{} is all\n>>> 1 + 1", 0),
        ("tides\n{}", "tides\n{}", 0),
    ],
)
def test_a_name_on_its_own_line(text, content, calls):
    reading = read(NAME_LINE, list(text), TOOLS)
    assert (reading.content, len(reading.whole_calls)) == (content, calls)


def test_a_reasoning_tag_in_an_unclosed_wrapper_is_text():
    format_ = ToolFormat(
        "wrapped_after_lead",
        wrapper=Wrapper(open=("[[",), close=("]]",)),
        call=Call(Name(), Keywords()),
        lead=">>>",
        at_start=True,
        reasoning=("<think>", "</think>"),
    )
    reading = read(format_, list("[[tide() so </think> ends it"), TOOLS)
    assert (reading.content, reading.whole_calls) == ("so </think> ends it", [("tide", "{}")])

"""The parser copes with a model's mistakes (slips) and with markers inside values, in every format."""

import pytest

from tabby_core.api import CallStart, Content, Elements, Envelope, Keywords, Object, Parameters, Reasoning, Reply, Tool
from tabby_core.syntax.literals import all_markers, block_opener, closers, markers_in
from tabby_core.syntax.parser.reply import ParseOptions, Parser
from tabby_core.syntax.writer import WrittenCall, write_calls, write_parts
from tabby_core.testing.formats import reading
from tabby_core.testing.formats.samples import is_ambiguous, tool_for
from tests.formats.bundled import FORMATS

ARGUMENTS = {"days": 2, "port": "Brest"}


def every(condition=lambda format_: True):
    chosen = {name: format_ for name, format_ in FORMATS.items() if condition(format_)}
    assert chosen
    return pytest.mark.parametrize("format_", chosen.values(), ids=list(chosen))


def tagged(format_):
    return isinstance(format_.call.body, Parameters)


def raw_quote(format_):
    return isinstance(format_.call.body, Object) and format_.call.body.values.raw_quote


def has_elements(format_):
    return isinstance(format_.call.body, Elements)


def quoted(format_):
    return not (tagged(format_) or raw_quote(format_) or has_elements(format_))


def has_own_marker(format_):
    return bool(format_.wrapper and markers_in(format_.call.head[:1]))


def written(format_, arguments=ARGUMENTS, count=1):
    return write_calls(format_, [WrittenCall("tide", arguments)] * count)


def read(format_, text, arguments=ARGUMENTS):
    tools = [tool_for(WrittenCall("tide", arguments))]
    whole = reading.read(format_, text, tools)
    assert reading.read(format_, list(text), tools) == whole
    return whole


def assert_reads(format_, text, arguments=ARGUMENTS, *, content="", count=1):
    result = read(format_, text, arguments)
    assert result.whole_calls == [reading.comparable("tide", arguments)] * count, repr(text)
    assert (len(result.calls), result.content.strip()) == (count, content), repr(text)


def changed(text, old, new=""):
    before, found, after = text.rpartition(old)
    assert found
    return before + new + after


def as_answer(format_, text):
    return format_.messages.content + format_.messages.body + text if format_.messages else text


@every()
def test_a_marker_in_a_value_is_text(format_):
    for marker in (*all_markers(format_), *(format_.reasoning or ()), *format_.stop_strings):
        for value in (f"a {marker} b", f"{marker}b", f"a{marker}", f"a\n{marker}\nb"):
            arguments = {"first": value, "list": [value], "last": value}
            if has_elements(format_) and is_ambiguous(format_, "list", [value]):
                del arguments["list"]
            assert_reads(format_, written(format_, arguments), arguments)


@every(lambda format_: not (tagged(format_) or has_elements(format_)))
def test_a_whole_call_in_a_string_is_text(format_):
    arguments = {"port": written(format_, {"days": 1})}
    assert_reads(format_, written(format_, arguments), arguments)


@every()
@pytest.mark.parametrize(
    "value", ["", "\n", "\n    x\n\n", " a ", "&amp; <b> \\n C:\\new", "2.10", "none", "null", '{"a": 1}', "[1]"]
)
def test_a_string_is_kept_exactly(format_, value):
    assert_reads(format_, written(format_, {"port": value}), {"port": value})


@every()
def test_a_marker_that_is_only_mentioned_stays_in_the_content(format_):
    for marker in all_markers(format_):
        text = f"Write `{marker}` first, or {marker} and then the rest."
        result = read(format_, as_answer(format_, text))
        assert (result.content, result.calls) == (text, [])


@every(lambda format_: format_.messages)
def test_a_header_that_never_ends_is_text(format_):
    text = f"See {format_.messages.start} {format_.messages.recipient}nobody."
    assert read(format_, as_answer(format_, text)).content == text


@every(has_own_marker)
@pytest.mark.parametrize("ends", [("open",), ("close",), ("open", "close")], ids="-".join)
def test_a_missing_wrapper(format_, ends):
    text = written(format_)
    for end in ends:
        text = changed(text, write_parts(getattr(format_.wrapper, end)))
    assert_reads(format_, text)


@every(lambda format_: format_.wrapper and not has_own_marker(format_))
def test_a_call_with_no_marker_of_its_own_is_text_without_its_wrapper(format_):
    text = written(format_).removeprefix(block_opener(format_)).strip()
    result = read(format_, text)
    assert (result.content, result.calls) == (text, [])


@every(lambda format_: any(closers(format_)))
def test_missing_last_closers_at_a_normal_stop(format_):
    text = written(format_)
    for marker in reversed(markers_in([*format_.call.tail, *(format_.wrapper.close if format_.wrapper else ())])):
        text = changed(text, marker)
        assert_reads(format_, text)


@every(lambda format_: tagged(format_) and format_.call.body.value[0])
def test_a_missing_value_opener(format_):
    assert_reads(format_, changed(written(format_), format_.call.body.value[0]))


@every(tagged)
def test_a_missing_value_closer(format_):
    closer = format_.call.body.value[1] + format_.call.body.gap
    assert_reads(format_, changed(written(format_), closer))
    assert_reads(format_, written(format_).replace(closer, "", 1))


@every(lambda format_: tagged(format_) and format_.parallel and format_.wrapper and format_.wrapper.shared is False)
def test_a_missing_value_closer_does_not_swallow_the_next_call(format_):
    text = written(format_, {"port": "Brest"}, 2).replace(format_.call.body.value[1], "", 1)
    assert_reads(format_, text, {"port": "Brest"}, count=2)


@every(tagged)
@pytest.mark.parametrize("with_wrapper", [False, True], ids=["call", "call and wrapper"])
def test_a_missing_call_closer_does_not_merge_two_calls(format_, with_wrapper):
    text = written(format_, count=2).replace(closers(format_)[0], "", 1)
    if with_wrapper and not format_.messages and text.count(closers(format_)[1]) == 2:
        text = text.replace(closers(format_)[1], "", 1)
    assert_reads(format_, text, count=2)


@every(tagged)
def test_a_value_may_name_a_key_that_comes_later(format_):
    opener, closer = format_.call.body.key
    arguments = {"note": f"Use {opener}port{closer} here,\n{opener}port{closer}\nor so.", "port": "Brest"}
    assert_reads(format_, written(format_, arguments), arguments)


@every(lambda format_: tagged(format_) and format_.call.body.value[0])
@pytest.mark.parametrize("arguments", [{"port": "Brest", "days": 2}, ARGUMENTS], ids=["first", "last"])
def test_a_key_without_its_value_breaks_the_call(format_, arguments):
    text = changed(written(format_, arguments), "Brest".join(format_.call.body.value))
    assert [call.status for call in read(format_, text).calls] == ["broken"]


@every(lambda format_: isinstance(format_.call.body, Keywords) and format_.call.body.values.python)
@pytest.mark.parametrize(
    ("spelled", "value"), [(r"\033[0m\101\0", "\033[0mA\0"), (r"\x1b", "\x1b"), (r"\1-\12 \2", r"\1-\12 \2")]
)
def test_pythons_escapes(format_, spelled, value):
    assert_reads(format_, changed(written(format_, {"port": "Brest"}), "Brest", spelled), {"port": value})


@every(lambda format_: format_.messages)
def test_an_answer_without_its_header_is_no_reasoning(format_):
    words = format_.messages
    thought = f"The marker `{words.end}` or {words.end} ends this."
    result = read(format_, words.reasoning + words.body + thought + words.end + "High tide is at six.")
    assert (result.reasoning, result.content) == (thought, "High tide is at six.")


@every(lambda format_: format_.messages)
def test_a_cut_within_a_header_leaves_no_text(format_):
    words = format_.messages
    header = words.start + words.content + words.body
    for length in range(len(header)):
        parser = Parser(format_)
        events = parser.feed(f"{words.reasoning}{words.body}Hm.{words.end}{header[:length]}")
        assert events + parser.finish(cut_off=True) == [Reasoning("Hm.")], header[:length]


@every(quoted)
def test_a_raw_newline_in_a_quoted_string(format_):
    assert_reads(format_, changed(written(format_, {"port": "a\n\tb"}), "\\n\\t", "\n\t"), {"port": "a\n\tb"})


@every(lambda format_: not (tagged(format_) or has_elements(format_)))
@pytest.mark.parametrize("quote", "\"'")
def test_either_plain_quote(format_, quote):
    own = raw_quote(format_) or '"'
    assert_reads(format_, changed(written(format_), f"{own}Brest{own}", f"{quote}Brest{quote}"))


@every()
@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        ("True", True),
        ("true", True),
        ("None", None),
        ("null", None),
        ("['a', False]", ["a", False]),
        ("(1, 2)", [1, 2]),
    ],
)
def test_python_and_json_spellings(format_, spelled, value):
    assert_reads(format_, changed(written(format_, {"port": 731}), "731", spelled), {"port": value})


@every()
@pytest.mark.parametrize("word", ["NaN", "Infinity", "1e999"])
def test_what_is_no_json_number_is_a_string(format_, word):
    result = read(format_, changed(written(format_, {"days": 731}), "731", word), {"days": 1.5})
    assert result.whole_calls == [reading.comparable("tide", {"days": word})]


@every(tagged)
def test_text_that_does_not_fit_its_type_is_a_string(format_):
    result = read(format_, changed(written(format_, {"days": 731}), "731", "a few"), {"days": 1})
    assert result.whole_calls == [reading.comparable("tide", {"days": "a few"})]


@every(lambda format_: format_.messages and format_.named_by_header)
def test_a_doubled_channel(format_):
    channel = format_.messages.preamble
    assert_reads(format_, changed(written(format_), channel, channel * 2))
    assert_reads(format_, changed(written(format_), format_.messages.body, channel + format_.messages.body))


@every(lambda format_: isinstance(format_.call.body, Envelope))
@pytest.mark.parametrize(
    "envelope",
    [
        '{"arguments": {"days": 2}, "name": "tide"}',
        '{"name": "tide", "arguments": "{\\"days\\": 2}"}',
        '```json\n{"name": "tide", "arguments": {"days": 2}}\n```',
        '{"name": "tide", "arguments": {"days": 2,}',
    ],
)
def test_other_envelopes(format_, envelope):
    text = envelope.replace('"name"', f'"{format_.call.body.name}"')
    if format_.wrapper:
        text = write_parts(format_.wrapper.open) + text + write_parts(format_.wrapper.close)
    assert_reads(format_, text, {"days": 2})


@every(lambda format_: not (format_.messages or format_.at_start))
def test_a_call_inside_open_reasoning(format_):
    text = (format_.reasoning or ("<think>",))[0] + "\nLook it up.\n" + written(format_)
    assert_reads(format_, text)
    assert read(format_, text).reasoning == "Look it up."


@every(lambda format_: not (format_.messages or format_.at_start))
def test_text_between_and_after_calls_is_content(format_):
    result = read(format_, f"{written(format_)}\nAnd again.\n{written(format_)}\nDone.")
    assert len(result.whole_calls) == 2
    assert result.content.split() == ["And", "again.", "Done."]


@every(lambda format_: format_.parallel and not (format_.messages or tagged(format_)))
def test_a_surplus_call_that_breaks_leaves_no_text(format_):
    parser = Parser(format_, ParseOptions(parallel_calls=False), None)
    events = parser.feed(changed(written(format_, count=2), "2", "2:: oops")) + parser.finish()
    assert [type(event) for event in events if isinstance(event, CallStart | Content)] == [CallStart]


@every(lambda format_: not format_.at_start)
def test_an_undeclared_tool_is_passed_on(format_):
    result = read(format_, write_calls(format_, [WrittenCall("other", {})]))
    assert result.whole_calls == [reading.comparable("other", {})]


@every()
def test_a_call_that_breaks_is_passed_on_unclosed(format_):
    text = written(format_, {"days": 2, "port": 731})
    if not quoted(format_) and (not raw_quote(format_) or format_.call.body.values.quotes_all):
        text = changed(text, "731", "731 and so on").partition(" and so on")[0] + " and so on"
    else:
        text = changed(text, "731", "? and so on")
    (call,) = read(format_, text).calls
    assert call.status == "broken"
    assert call.arguments.replace(" ", "").startswith('{"days":2,')


@every(lambda format_: isinstance(format_.call.body, Object | Keywords | Envelope))
def test_arguments_closed_too_early_never_look_valid(format_):
    closer = ")" if isinstance(format_.call.body, Keywords) else "}"
    number = "731" + raw_quote(format_) if format_.call.body.values.quotes_all else "731"
    text = changed(written(format_, {"days": 731, "port": "Brest"}), number, number + closer)
    assert [call.status for call in read(format_, text).calls] == ["broken"]


@pytest.mark.parametrize("space", ["\x1f", "\xa0", "\u2003"])
def test_odd_whitespace_after_a_quote_reads_the_same_in_any_chunks(space):
    text = f'<tool_call>\n{{"name": "f", "arguments": {{"s": "a"{space}, "n": 1}}}}\n</tool_call>'

    def calls(chunks):
        parser = Parser(FORMATS["hermes"], ParseOptions(tools=[Tool("f")]))
        events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()
        return [call.arguments for call in Reply.of(events).calls]

    assert calls([text]) == calls(text)

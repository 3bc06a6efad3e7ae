"""The parser mends how a call is spelled where that has one reading, and otherwise breaks the call."""

import json
from random import Random

import pytest

from tabby_core.api import Arguments, Elements, Keywords, Parameters, Tool
from tabby_core.syntax.grammar.free_calls import begun_call, forced_calls
from tabby_core.syntax.literals import closers
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing.formats import reading
from tabby_core.testing.formats.walks import Walker
from tests.formats.bundled import FORMATS
from tests.support.slips import has_quoted_strings, slips, spelled, with_bare_quotes

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
USE = Tool("use", parameters={"properties": {"path": STRING, "lines": INTEGER}, "required": ["path", "lines"]})
QUOTED = {name: format_ for name, format_ in FORMATS.items() if has_quoted_strings(format_)}

each_format = pytest.mark.parametrize("format_", FORMATS.values(), ids=FORMATS)
each_quoted_format = pytest.mark.parametrize("format_", QUOTED.values(), ids=QUOTED)


def read(format_, text, tool=USE):
    whole = reading.read(format_, text, [tool])
    assert reading.read(format_, list(text), [tool]) == whole
    return whole


def arrives(format_, text, tool=USE):
    """Return the arguments that a client could run, or None. Nothing may leak into the content."""
    result = read(format_, text, tool)
    assert (len(result.calls), result.content) == (1, ""), text
    return result.calls[0].decoded()


@each_format
def test_a_slip_with_one_reading_is_mended_and_no_grammar_stands_in_its_way(format_):
    walker = Walker(format_)
    grammars = [forced_calls(format_, name, parallel=parallel) for name in (None, "use") for parallel in (False, True)]
    grammars += [begun_call(format_, parallel=False)] * (format_.named_by_header or not format_.messages)
    compiled = list(map(walker.compile, grammars))
    for text, arguments in slips(format_, "use"):
        assert reading.comparable("", arrives(format_, text)) == reading.comparable("", arguments), text
        assert {walker.refused(grammar, text) for grammar in compiled} == {None}, text


@each_quoted_format
def test_text_with_bare_quotes_arrives_whole_or_not_at_all(format_):
    random, arrived = Random(format_.name), 0
    words = ["a", "b c", "path", "lines", "x = 1", ", ", ": ", "]", ")", "}", "\n", "="]
    shapes = ['"{}"', 'f("{}")', '["{}", "b"]', '{{"k": "{}"}}', 'f(x="{}", y=2)', "{}", "{}"]
    for _ in range(150):
        parts = [random.choice(shapes).format(random.choice(words)) for _ in range(random.randint(1, 4))]
        path = 'say "it" ' + " ".join(parts)
        arguments = random.choice([{"path": path, "lines": 1}, {"lines": 1, "path": path}])
        got = arrives(format_, with_bare_quotes(format_, "use", arguments))
        assert got in (arguments, None)
        arrived += got is not None
    assert arrived > 110


@each_quoted_format
@pytest.mark.parametrize(
    "spelling",
    [
        '"a" + "b"',
        '"a".upper()',
        '"a", "b": "c" d"e", "lines": "f"g"',
        r'"C:\new\dir"',
        r'"import re\nre.compile(\"\d\")"',
        r'"\d+\\"',
        r'"C:\dir\"',
    ],
)
def test_a_string_with_two_readings_breaks_the_call(format_, spelling):
    text = spelled(format_, "use", {"path": "a.txt", "lines": 1}, '"a.txt"', spelling)
    assert arrives(format_, text) is None


@each_quoted_format
def test_a_string_that_lacks_its_end_does_not_swallow_the_next_call(format_):
    calls = [WrittenCall("use", {"lines": 1, "path": path}) for path in ("first", "second")]
    result = read(format_, write_calls(format_, calls).replace('first"', "first"))
    assert all(call.decoded() in (None, calls[1].arguments) for call in result.calls)


@each_quoted_format
def test_a_missing_comma_before_a_declared_key_is_added(format_):
    for arguments, before in (({"path": "a", "lines": 1}, '"a"'), ({"lines": 731, "path": "a"}, "731")):
        assert arrives(format_, spelled(format_, "use", arguments, before + ",", before)) == arguments


@pytest.mark.parametrize("ending", ['["a"}}', '["a"', '["a"]', '["a"]]}'])
def test_brackets_are_mended_where_the_model_has_closed_the_call(ending):
    text = f'<tool_call>\n{{"name": "use", "arguments": {{"tags": {ending}\n</tool_call>'
    assert arrives(FORMATS["hermes"], text) == {"tags": ["a"]}


@each_quoted_format
@pytest.mark.parametrize("word", ["...", "<path>", "undefined", "a, b"])
def test_a_placeholder_is_no_string(format_, word):
    result = read(format_, spelled(format_, "use", {"lines": 1, "path": "a.txt"}, '"a.txt"', word))
    assert [call.status for call in result.calls] == ["broken"]


@each_quoted_format
def test_valid_escapes_keep_their_meaning_and_a_file_streams(format_):
    arguments = {"lines": 1, "path": "\b\f a \\w\n" + "line\n" * 20}
    text = write_calls(format_, [WrittenCall("use", arguments)])
    assert arrives(format_, text) == arguments
    events = reading.new_parser(format_, [USE]).feed(text[: text.rindex("line")])
    assert "".join(event.text for event in events if isinstance(event, Arguments)).count("line\\n") == 19


@each_format
@pytest.mark.parametrize(
    ("schema", "written", "typed"),
    [
        (INTEGER, "12", 12),
        (INTEGER, 40.0, 40),
        ({"type": ["number", "null"]}, "2.5", 2.5),
        ({"type": "boolean"}, "true", True),
        (STRING, 7, "7"),
        ({"enum": ["1", "2"]}, 2, "2"),
        ({"type": "array", "items": INTEGER}, ["1", 2], [1, 2]),
        ({"type": "array", "items": INTEGER}, '["1"]', [1]),
        ({"$ref": "#/$defs/Size"}, {"width": "3", "unit": 5}, {"width": 3, "unit": "5"}),
        (INTEGER, "twelve", "twelve"),
        (INTEGER, "1,000", "1,000"),
    ],
    ids=str,
)
def test_a_value_with_one_reading_gets_the_schema_s_type(format_, schema, written, typed):
    size = {"type": "object", "properties": {"width": INTEGER, "unit": STRING}}
    tool = Tool("use", parameters={"properties": {"value": schema}, "$defs": {"Size": size}})
    text = write_calls(format_, [WrittenCall("use", {"value": written})])
    assert reading.comparable("", arrives(format_, text, tool)) == reading.comparable("", {"value": typed})


@each_quoted_format
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": ["string", "integer"]}, "12"),
        ({"anyOf": [{"properties": {"n": INTEGER}}, {"type": "object"}]}, {"n": "12"}),
        ({"prefixItems": [STRING], "items": INTEGER}, ["1", 2]),
        ({"patternProperties": {"^s": STRING}, "additionalProperties": INTEGER}, {"s": "1"}),
        (INTEGER, 12.5),
        (STRING, None),
        (STRING, ["a"]),
    ],
    ids=str,
)
def test_a_value_that_is_valid_or_has_no_reading_of_the_type_stays(format_, schema, value):
    tool = Tool("use", parameters={"properties": {"value": schema}})
    assert arrives(format_, write_calls(format_, [WrittenCall("use", {"value": value})]), tool) == {"value": value}


@pytest.mark.parametrize("name", ["lfm2", "olmo3", "pythonic"])
@pytest.mark.parametrize("path", ["print('hi')", "rm -rf $(echo '/tmp')/x", "it's Bob's"])
def test_single_quotes_are_judged_in_the_same_way(name, path):
    text = spelled(FORMATS[name], "use", {"path": "a.txt", "lines": 1}, '"a.txt"', f"'{path}'")
    assert arrives(FORMATS[name], text) == {"path": path, "lines": 1}


@each_format
def test_the_free_grammar_lets_no_reply_end_inside_a_call(format_):
    walker, body = Walker(format_), format_.call.body
    text = write_calls(format_, [WrittenCall("use", {"lines": 731, "path": "some text"})])
    grammar = walker.compile(forced_calls(format_, None, parallel=True))
    places = [text.index("use") + 3] + [text.index("731") + 2, text.index(" text")] * (not isinstance(body, Elements))
    if isinstance(body, Keywords) or (any(closers(format_)) and not isinstance(body, Parameters | Elements)):
        places.append(len(text) - 1)
    assert [walker.refused(grammar, text[:place]) for place in places] == [""] * len(places)


def test_arguments_in_a_string_stream_and_are_mended_like_any_others():
    arguments = json.dumps('{"lines": "2", "path": "d["a"] = 1 é"}')
    text = f'<tool_call>\n{{"name": "use", "arguments": {arguments}}}\n</tool_call>'
    assert arrives(FORMATS["hermes"], text) == {"lines": 2, "path": 'd["a"] = 1 é'}
    events = reading.new_parser(FORMATS["hermes"], [USE]).feed(text.partition("1 ")[0])
    assert (
        "".join(event.text for event in events if isinstance(event, Arguments)) == '{"lines": 2, "path": "d[\\"a\\"] = '
    )
    for wrong in ('"text"', '"{} more"', '"{\\"a\\": "'):
        assert arrives(FORMATS["hermes"], text.replace(arguments, wrong)) is None

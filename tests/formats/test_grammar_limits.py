"""Unusual schemas and values, on which a grammar must not fail and must agree with the parser."""

import pytest

from tabby_core.api import Parameters, Tool
from tabby_core.models.files.tokenizer import JsonTokenizer
from tabby_core.syntax.grammar.calls import masked_calls
from tabby_core.syntax.grammar.compiler import GrammarCompiler
from tabby_core.syntax.grammar.free_calls import begun_call
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing.formats.reading import comparable, read
from tabby_core.testing.formats.walks import Walker
from tests.formats.bundled import FORMATS

TAGGED = [name for name, format_ in FORMATS.items() if isinstance(format_.call.body, Parameters)]
LONG = {"type": "string", "minLength": 1, "maxLength": 50_000}


def grammar_and_text(name, schema, value):
    tool = Tool("save", parameters={"properties": {"text": schema}, "required": ["text"]})
    text = write_calls(FORMATS[name], [WrittenCall("save", {"text": value})])
    return masked_calls(FORMATS[name], [tool], parallel=False), text


def is_taken(name, schema, value):
    walker, (grammar, text) = Walker(FORMATS[name]), grammar_and_text(name, schema, value)
    return walker.refused(walker.compile(grammar), text) is None


@pytest.fixture(scope="module")
def compiler(smollm2):
    return GrammarCompiler(JsonTokenizer(smollm2 / "tokenizer.json"), [2], ())


@pytest.mark.parametrize("name", [*TAGGED, "gemma4"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [(LONG, "a <b>"), ({"anyOf": [LONG, {"const": [1]}]}, "a"), ({"type": "array", "items": LONG}, ["a <b>"])],
    ids=["alone", "or else", "nested"],
)
def test_a_long_bound_does_not_exhaust_the_lexer(compiler, name, schema, value):
    grammar, text = grammar_and_text(name, schema, value)
    matcher = compiler.compile(grammar, lambda: grammar).compiled().deep_copy()
    for token_id in compiler.encode(text):
        assert matcher.compute_logit_bias()[token_id], matcher.get_error()
        matcher.consume_token(token_id)
    assert matcher.is_accepting()


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("items", [{}, LONG, {"type": "string", "pattern": "e"}], ids=["any", "bounded", "pattern"])
def test_nested_json_may_hold_a_closer_unless_it_would_end_the_value(name, items):
    call = FORMATS[name].call
    closer = call.body.value[1].strip()
    schema = {"type": "array", "items": items}
    assert is_taken(name, schema, ['one "line"\n'])
    assert is_taken(name, schema, [f"{closer} is a tag"])
    assert not is_taken(name, schema, [closer + call.tail[-1]])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
        ({"type": "string", "pattern": "^[|$]\\|$"}, ["$|"], ["$", "||x"]),
        ({"enum": ["a1", "b"], "pattern": "\\d"}, ["a1"], ["b"]),
        ({"enum": [0, 3, 4], "exclusiveMinimum": 0, "multipleOf": 3}, [3], [0, 4]),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "glm4_5"])
def test_keywords_mean_what_json_schema_says(name, schema, valid, invalid):
    assert [value for value in valid + invalid if is_taken(name, schema, value)] == valid


def test_a_word_that_looks_like_a_number_is_read_as_whichever_is_valid():
    parameters = {"properties": {"text": {"enum": [1, "3", "three"]}}}
    for value in (1, "3", "three"):
        assert_allowed_and_read("glm4_5", parameters, saving("glm4_5", {"text": value}), {"text": value})


@pytest.mark.parametrize("name", FORMATS)
def test_a_property_is_offered_just_when_the_parser_reads_its_name_back(name):
    format_, walker = FORMATS[name], Walker(FORMATS[name])
    keys = [" a", "a\t", "a b", "a\nb", 'a">b', "a=b", "a[0]", "-n", "é", "</arg_key>", "<arg_value>", '<|"|>']
    tool = Tool("save", parameters={"properties": {key: {"type": "integer"} for key in keys}})
    grammar = walker.compile(masked_calls(format_, [tool], parallel=False))
    for key in keys:
        text = write_calls(format_, [WrittenCall("save", {key: 1})])
        is_read_back = read(format_, text, [tool]).whole_calls == [comparable("save", {key: 1})]
        assert (walker.refused(grammar, text) is None) == is_read_back, repr(key)


@pytest.mark.parametrize("name", TAGGED)
def test_a_required_property_that_tags_cannot_hold_is_named(name):
    tool = Tool("save", parameters={"properties": {"city ": {}}, "required": ["city "]}, strict=True)
    with pytest.raises(GrammarError, match="'city ' cannot stand between"):
        masked_calls(FORMATS[name], [tool], parallel=False)


def assert_allowed_and_read(name, parameters, text, arguments):
    """Assert that the grammar allows this text, and that the parser reads it as these arguments."""
    tool, walker = Tool("save", parameters=parameters), Walker(FORMATS[name])
    assert walker.refused(walker.compile(masked_calls(FORMATS[name], [tool], parallel=False)), text) is None
    assert read(FORMATS[name], list(text), [tool]).whole_calls == [comparable("save", arguments)]


def saving(name, arguments):
    return write_calls(FORMATS[name], [WrittenCall("save", arguments)])


@pytest.mark.parametrize("name", ["hermes", "glm4_5", "lfm2", "gemma4"])
@pytest.mark.parametrize(
    ("bounds", "valid", "invalid"),
    [
        ({"minimum": 0, "maximum": 1}, [3e-05, 9.5e-07, 0.25], [-3e-05, 3e16]),
        ({"exclusiveMinimum": 1e-06, "maximum": 5e-05}, [2.5e-06, 5e-05], [1e-06, 5.1e-05, 9e-07]),
        ({"maximum": -1e-05}, [-1e-05, -2.5e17], [-9e-06, 1e-05]),
    ],
)
def test_a_bounded_number_may_have_an_exponent(name, bounds, valid, invalid):
    assert [value for value in valid + invalid if is_taken(name, {"type": "number"} | bounds, value)] == valid


@pytest.mark.parametrize("name", ["hermes", "glm4_5", "lfm2"])
def test_a_free_key_is_any_string(name):
    assert is_taken(name, {"type": "object"}, {"it's": 1, 'a "b"\n': 2, "": 3, "C:\\": 4})
    assert is_taken(name, {"properties": {"a": {}}, "additionalProperties": True}, {"it's": 1})


@pytest.mark.parametrize("name", ["gemma4", "lfm2"])
@pytest.mark.parametrize("key", ["dc:title", "user's name", "f(x)"])
def test_a_declared_key_may_stand_bare_as_templates_print_it(name, key):
    parameters = {"properties": {key: {"type": "integer"}, "plain": {}}}
    assert_allowed_and_read(name, parameters, saving(name, {"KEY": 1}).replace("KEY", key), {key: 1})


@pytest.mark.parametrize(
    ("name", "spelled", "value"),
    [
        ("hermes", r'"a\/b"', "a/b"),
        ("hermes", r'"\d+"', r"\d+"),
        ("lfm2", r"'\x1b[0m'", "\x1b[0m"),
        ("lfm2", "'it's the dogs' bowl'", "it's the dogs' bowl"),
    ],
)
def test_a_begun_call_may_spell_a_string_as_the_parser_reads_it(name, spelled, value):
    text = saving(name, {"text": "VALUE"}).replace('"VALUE"', spelled)
    walker = Walker(FORMATS[name])
    assert walker.refused(walker.compile(begun_call(FORMATS[name], parallel=False)), text) is None
    assert read(FORMATS[name], list(text), None).whole_calls == [comparable("save", {"text": value})]


@pytest.mark.parametrize("name", TAGGED)
def test_a_raw_string_may_name_a_required_key(name):
    arguments = {"text": "path".join(FORMATS[name].call.body.key), "path": "a"}
    parameters = {"properties": {key: {"type": "string"} for key in arguments}, "required": list(arguments)}
    assert_allowed_and_read(name, parameters, saving(name, arguments), arguments)


def test_a_required_key_needs_no_declaration():
    assert_allowed_and_read("hermes", {"properties": {}, "required": ["t"]}, saving("hermes", {"t": 1}), {"t": 1})


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("strict", [False, True])
def test_more_properties_than_there_are_bits_are_each_still_required(name, strict):
    keys = [f"p{number}" for number in range(70)]
    tool = Tool("save", "", {"properties": {key: {"type": "integer"} for key in keys}, "required": keys}, strict)
    walker = Walker(FORMATS[name])
    grammar = walker.compile(masked_calls(FORMATS[name], [tool], parallel=False))

    def takes(order):
        return walker.refused(grammar, saving(name, dict.fromkeys(order, 1))) is None

    assert takes(keys)
    assert takes(keys[::-1]) != strict
    assert not any(takes(keys[:gap] + keys[gap + 1 :]) for gap in (0, 47, 48, 69))


@pytest.mark.parametrize("key", ["og:image", "a:b:true", "10:30"])
def test_a_free_key_with_a_colon_may_stand_bare_as_gemma_prints_it(key):
    arguments = {"tags": {key: "x", "flag": True, "size": 10}}
    text = saving("gemma4", arguments).replace(f'<|"|>{key}<|"|>', key)
    assert_allowed_and_read("gemma4", {"properties": {"tags": {"type": "object"}}}, text, arguments)


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (
            {"format": "email"},
            ["o'hara@example.org", "a+b=c@x.co", "root@localhost", "zoë@müller.de", '"a b"@c.de'],
            ["nobody", "a@", "a b@c.de", "a..b@c.de"],
        ),
        (
            {"format": "date-time"},
            ["0001-01-01T00:00:00Z", "2027-03-01T07:30:00", "2400-02-29t23:59:60.123456789012z"],
            ["2100-02-29T00:00:00Z", "2026-01-01"],
        ),
        (
            {"pattern": r"^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)+[a-z0-9][a-z0-9-]{0,61}[a-z0-9]$", "maxLength": 253},
            ["example.org", "a.b-c.de"],
            ["!", "example", "abcdefghi." * 26 + "org"],
        ),
        ({"format": "time"}, ["07:30:00", "07:30:00+01:00"], ["24:00:00", "07:30:00+"]),
    ],
    ids=["email", "date-time", "pattern with a length", "time"],
)
def test_a_constrained_string_takes_all_that_is_valid(name, schema, valid, invalid):
    assert [value for value in valid + invalid if is_taken(name, {"type": "string"} | schema, value)] == valid


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("kind", "value"), [("text", "3"), ("count", 3)])
def test_an_earlier_value_shows_how_to_read_one_that_has_a_type_in_each_option(name, kind, value):
    types = {"text": "string", "count": "integer"}
    options = [{"properties": {"kind": {"const": key}, "value": {"type": type_}}} for key, type_ in types.items()]
    arguments = {"kind": kind, "value": value}
    assert_allowed_and_read(name, {"oneOf": options}, saving(name, arguments), arguments)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("schema", "equal", "other"),
    [
        ({"enum": [0.5, 1, 1.5]}, ["1", "1.0", "1.00", "1.50", "0.5"], ["1.", "1.05", "2"]),
        ({"enum": [1.0, 10.0, -2, 1e-05]}, ["1", "10", "-2.0", "0.00001", "1e-05"], ["100", "2"]),
        ({"const": 20}, ["20", "20.0"], ["2", "200"]),
        ({"type": "number", "minimum": 0.5, "maximum": 1}, ["1", "1.0", "1.00", "0.50"], ["1.5"]),
        ({"type": "number", "multipleOf": 0.5}, ["1", "1.0", "1.5"], ["1.2"]),
    ],
    ids=str,
)
def test_equal_numbers_are_the_same_value(name, schema, equal, other):
    walker, (grammar, text) = Walker(FORMATS[name]), grammar_and_text(name, schema, 731)
    matcher = walker.compile(grammar)
    assert [number for number in equal + other if walker.refused(matcher, text.replace("731", number)) is None] == equal

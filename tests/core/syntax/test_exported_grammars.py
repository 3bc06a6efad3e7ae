"""Whole-reply grammars, as the libraries of remote engines read them."""

import json
from decimal import Decimal
from random import Random

import pytest
from jsonschema import Draft202012Validator

from tabby_core.api import Constraint, Elements, Tool
from tabby_core.syntax.grammar.export.expressions import NOTHING
from tabby_core.syntax.grammar.export.json_scalars import json_scalar
from tabby_core.syntax.grammar.export.replies import ReplyGrammar
from tabby_core.syntax.literals import all_markers, block_opener, tags
from tabby_core.syntax.tags import THINK
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing.formats.reading import read
from tabby_core.testing.formats.schemas import random_tools
from tests.formats.bundled import FORMATS
from tests.support.engine_matchers import Guidance, Vocabulary, Xgrammar
from tests.support.slips import slips

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer", "minimum": 1, "maximum": 50}},
    "required": ["path", "lines"],
}
TOOLS = [Tool("search", parameters=SCHEMA), Tool("use", parameters=SCHEMA)]

each_format = pytest.mark.parametrize("format_", FORMATS.values(), ids=FORMATS)
each_library = pytest.mark.parametrize("library", [Xgrammar, Guidance])


def vocabulary_of(format_):
    special = [*tags(format_), *(format_.reasoning or THINK), *format_.stop_tokens, "｜DSML｜"]
    special = [token for token in special if "｜DSML｜" not in token[1:] and token.count("<") < 2]
    return Vocabulary(special, [*all_markers(format_), *(format_.reasoning or THINK)])


def reply_grammar(format_, **fields):
    reasoning_tags = ("", format_.messages.end) if format_.messages else format_.reasoning or THINK
    return ReplyGrammar(
        **{"format": format_, "names": [tool.name for tool in TOOLS], "reasoning_tags": reasoning_tags} | fields
    )


def reply(format_, *, reasoning="", text="", calls=()):
    """Return a reply as the model's family writes it."""
    written = write_calls(format_, [WrittenCall(name, arguments) for name, arguments in calls]) if calls else ""
    if words := format_.messages:
        parts = [words.reasoning + words.body + reasoning] * bool(reasoning)
        parts += [(words.preamble if calls else words.content) + words.body + text] * bool(text)
        return (words.end + words.start).join(filter(None, (*parts, written)))
    opener, closer = format_.reasoning or THINK
    return (
        (f"{opener}{reasoning}{closer}" if reasoning else "")
        + text
        + (format_.lead if text and calls else "")
        + written
    )


@each_format
@each_library
def test_every_walk_through_a_masked_reply_is_a_valid_call(format_, library):
    random, finished = Random(format_.name), 0
    for _ in range(3):
        tools = random_tools(random)
        grammar = reply_grammar(format_, masked=tools, call_required=True, parallel=random.random() < 0.3)
        matcher = library(grammar.whole, vocabulary_of(format_))
        for text in filter(None, (matcher.walk(random) for _ in range(3))):
            finished += 1
            calls = read(format_, text, tools).calls
            assert {call.status for call in calls} == {"complete"}, repr(text)
            for call in calls:
                schema = next(tool.parameters for tool in tools if tool.name == call.name)
                errors = Draft202012Validator(schema).iter_errors(call.decoded())
                assert not [(error.message, error.schema) for error in errors], repr(text)
    assert finished >= 3


@each_format
@each_library
def test_under_auto_text_and_values_are_free_and_a_call_is_finished(format_, library):
    matcher = library(reply_grammar(format_, start="undecided").whole, vocabulary_of(format_))
    text = "" if format_.at_start else "Let me look."
    mention = f"A call begins with {block_opener(format_)} and is `[1, 2]`, or {{}}."
    for name in ("search", "use"):
        valid = [(name, {"lines": 7, "path": "a <b>\nc"})]
        assert matcher.accepts(reply(format_, calls=valid))
        assert matcher.accepts(reply(format_, reasoning=mention, text=text, calls=valid))
        for arguments in ({"path": "a"}, {"path": "a", "lines": 51, "odd": [None, {"b": True}], "no": False}):
            assert matcher.accepts(reply(format_, reasoning="Hm.", text=text, calls=[(name, arguments)]))
        unfinished = reply(format_, calls=[(name, {"path": "a b"})]).partition("a b")[0] + "a"
        assert matcher.accepts(unfinished) == isinstance(format_.call.body, Elements)
    assert matcher.accepts(reply(format_, text=mention))
    opener, closer = format_.answer or ("", "")
    assert matcher.accepts(reply(format_, reasoning="Hm.", text=f"{opener}Yes.{closer}{''.join(format_.markup)}"))
    assert matcher.accepts(reply(format_, reasoning="Hm.", text="Größe: 5 < 7"))


@each_format
@each_library
def test_a_forced_reply_may_reason_first_and_cannot_be_text(format_, library):
    grammar = reply_grammar(
        format_, start="undecided", call_required=True, parallel=False, stop_tokens=format_.stop_tokens[:1]
    )
    matcher, call = library(grammar.whole, vocabulary_of(format_)), ("use", {"path": "a", "lines": 1})
    assert matcher.accepts(reply(format_, calls=[call]))
    assert matcher.accepts(reply(format_, reasoning="Hm.", calls=[call]) + format_.stop_tokens[0])
    assert matcher.accepts(reply(format_, reasoning="Hm.", calls=[call, call])) == isinstance(
        format_.call.body, Elements
    )
    assert not matcher.accepts(reply(format_, reasoning="Hm.", text="No."))
    assert not matcher.accepts(reply(format_, reasoning="Hm."))


@each_library
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm4_5", "harmony", "pythonic", "minimax_m3"])
def test_a_reply_can_be_continued_at_any_point(name, library):
    format_ = FORMATS[name]
    grammar = reply_grammar(format_, start="undecided", call_required=True, masked=TOOLS)
    text = reply(format_, reasoning="Hm.", calls=[("use", {"path": "some text", "lines": 12})])
    for cut in (text.index("m."), text.index("use") + 1, text.index(" text"), text.index("12") + 1):
        matcher = library(grammar.whole.after(text[:cut]), vocabulary_of(format_))
        assert matcher.accepts(text[cut:]), text[:cut]
        assert not matcher.accepts(text[cut:].replace("2", "234")), text[:cut]
    assert grammar.whole.after("No.") is NOTHING


@each_library
def test_a_string_may_hold_special_tokens_that_do_not_end_it(library):
    for format_ in (FORMATS["hermes"], FORMATS["glm4_5"]):
        matcher = library(reply_grammar(format_, call_required=True).whole, vocabulary_of(format_))
        assert matcher.accepts(reply(format_, calls=[("use", {"path": "a <think> b <tool_call>", "lines": 1})]))


@each_library
@pytest.mark.parametrize(
    ("constraint", "valid", "invalid"),
    [
        (Constraint("json_schema", SCHEMA), '{"path": "a", "lines": 3}', '{"path": "a"}'),
        (Constraint("regex", r"^(yes|no), \d{2}\w*$"), "no, 42größe", "no, 4"),
        (Constraint("regex", r"^yes$|^no\\$"), "no\\", "maybe"),
        (Constraint("regex", r"(a*)*b"), "aab", "ba"),
    ],
)
def test_an_answer_follows_the_reasoning(library, constraint, valid, invalid):
    grammar = ReplyGrammar(answer=constraint, start="open", reasoning_tags=THINK)
    matcher = library(grammar.whole, Vocabulary(THINK))
    assert matcher.accepts(f"Hm, {invalid}?</think>{valid}")
    assert not matcher.accepts(f"Hm.</think>{invalid}")
    assert not matcher.accepts(valid)


@each_library
def test_many_required_members_come_in_order_among_the_optional_ones(library):
    schema = {"properties": {key: {"const": 1} for key in "abcdefgh"}, "required": list("abcdef")}
    format_ = FORMATS["hermes"]
    grammar = reply_grammar(format_, masked=[Tool("f", parameters=schema)], call_required=True)
    matcher = library(grammar.whole, vocabulary_of(format_))
    results = {keys: matcher.accepts(reply(format_, calls=[("f", dict.fromkeys(keys, 1))])) for keys in KEY_ORDERS}
    assert results == KEY_ORDERS


@each_library
@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        ({"type": "string", "pattern": "(?i)^oslo$"}, "OSLO"),
        ({"type": "string", "pattern": "^[[:upper:]]+$"}, "OSLO"),
        ({"type": "string", "pattern": r"^\p{L}+$"}, "Größe"),
        ({"type": "integer", "multipleOf": 101}, 202),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["hermes", "glm4_5"])
def test_a_limit_that_cannot_be_spelled_out_lets_valid_values_pass(library, name, schema, valid):
    format_, tool = FORMATS[name], Tool("f", parameters={"properties": {"x": schema}, "required": ["x"]})
    matcher = library(reply_grammar(format_, masked=[tool], call_required=True).whole, vocabulary_of(format_))
    assert matcher.accepts(reply(format_, calls=[("f", {"x": valid})]))
    assert not matcher.accepts(reply(format_, calls=[("f", {})]))


KEY_ORDERS = {"abcdef": True, "habcgdef": True, "abcdefg": True, "abcde": False, "bacdef": False}


def test_the_texts_of_a_bounded_number_are_exactly_the_valid_ones():
    random = Random(0)
    numbers = [Decimal(n) / scale for n in (0, 1, 5, 9, 10, 25, 99, 100, 101, 1250) for scale in (1, -1, 10, 100, -100)]
    tests = {
        "minimum": lambda value, bound: value >= bound,
        "maximum": lambda value, bound: value <= bound,
        "exclusiveMinimum": lambda value, bound: value > bound,
        "exclusiveMaximum": lambda value, bound: value < bound,
        "multipleOf": lambda value, bound: value % bound == 0,
    }
    for _ in range(200):
        bounds = {key: random.choice(numbers) for key in random.sample(list(tests)[:4], 2)}
        if random.random() < 0.4:
            bounds["multipleOf"] = Decimal(random.choice(["3", "0.25", "0.01", "1000", "10"]))
        type_ = random.choice(["integer", "number"])
        texts = json_scalar({"type": type_} | {key: json.loads(str(bound)) for key, bound in bounds.items()})
        for value in numbers:
            is_valid = all(tests[key](value, bound) for key, bound in bounds.items())
            is_valid = is_valid and (type_ == "number" or value == int(value))
            assert texts.after(str(value or 0)).nullable == is_valid, (type_, bounds, value)


@each_format
@each_library
def test_an_engine_s_grammar_gives_way_to_each_slip_that_the_parser_mends(format_, library):
    for fields in ({}, {"call_required": True}):
        matcher = library(reply_grammar(format_, **fields).whole, vocabulary_of(format_))
        assert [text for text, _ in slips(format_, "use") if not matcher.accepts(text)] == []

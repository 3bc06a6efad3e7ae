"""The drafter, replayed over replies of the kinds that agents write, with a real tokenizer."""

import inspect
import json
import textwrap
from functools import cache

import pytest

from tabby_core.api import Tool
from tabby_core.models.files.tokenizer import JsonTokenizer
from tabby_core.speculation import ModelDrafting
from tabby_core.syntax.writer import WrittenCall, write_calls
from tests.formats.bundled import FORMATS
from tests.support.files import smollm2_folder

CODE = inspect.getsource(textwrap.TextWrapper)[2500:7000]
PROSE = "The tide came in slowly that evening, and nobody on the pier seemed to mind how cold it had become."
FORMS = {
    "plain": lambda text: text,
    "in JSON": lambda text: json.dumps({"path": "a.py", "content": text}),
    "cat -n": lambda text: "".join(f"{number:6}\t{line}" for number, line in enumerate(text.splitlines(True), 1)),
    "arrows": lambda text: "".join(f"{number:4}→{line}" for number, line in enumerate(text.splitlines(True), 98)),
    "bars": lambda text: "".join(f"{number:05}| {line}" for number, line in enumerate(text.splitlines(True), 1)),
    "numbered in JSON": lambda text: json.dumps({"output": FORMS["cat -n"](text)}),
}


@cache
def tokenizer():
    return JsonTokenizer(smollm2_folder() / "tokenizer.json")


def tokens_per_pass(prompt, reply, format_=None, tools=(), drafting=None, caller=""):
    (drafter,) = (drafting or ModelDrafting(tokenizer())).drafters(prompt, format_, tools, caller, 1)
    tokens, length, passes = tokenizer().encode(reply), 0, 0
    while length < len(tokens):
        draft = drafter.propose(tokens[:length], 15)
        assert len(draft.tokens) == len(draft.chances) <= 15
        assert list(draft.chances) == sorted(draft.chances, reverse=True)
        pairs = [*zip(draft.tokens, tokens[length:], strict=False), (0, 1)]
        length, passes = length + 1 + next(index for index, (a, b) in enumerate(pairs) if a != b), passes + 1
    drafter.finish(tokens)
    return len(tokens) / passes


@pytest.mark.parametrize("written", ["plain", "in JSON"])
@pytest.mark.parametrize("shown", FORMS)
def test_a_copy_with_a_small_change_is_followed_through_escapes_and_line_numbers(shown, written):
    reply = FORMS[written](CODE.replace("max_lines", "most_rows", 2))
    assert tokens_per_pass(f"Read this:\n{FORMS[shown](CODE)}\nNow change it.\n", reply) > 10


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("shown", ["plain", "numbered in JSON"])
def test_a_copy_is_followed_into_arguments_that_are_written_as_a_string(shown, indent):
    arguments = json.dumps({"path": "a.py", "content": CODE}, indent=indent)
    reply = json.dumps({"name": "write_file", "arguments": arguments})
    assert tokens_per_pass(f"Read this:\n{FORMS[shown](CODE)}\nNow save it.\n", reply) > 10


@pytest.mark.parametrize("written", ["plain", "in JSON"])
def test_a_name_that_is_replaced_once_is_drafted_in_its_new_form_from_then_on(written):
    original = "".join(
        f"total_{name} = width * {number} + min(width, {name})\n" for number, name in enumerate("abcdefghij")
    )
    assert tokens_per_pass(f"Change it:\n{original}\n", FORMS[written](original.replace("width", "breadth"))) > 5


def test_a_new_name_is_noticed_also_at_the_end_of_a_long_first_draft():
    original = "def area_of_the_whole_table(width):\n    return 2 * width + 1\n"
    reply = original.replace("width", "breadth")
    (drafter,) = ModelDrafting(tokenizer()).drafters(f"Change it:\n{original}", None, (), "", 1)
    for known in ("def area", "def area_of_the_whole_table(breadth):\n"):
        draft = drafter.propose(tokenizer().encode(reply)[: len(tokenizer().encode(known))], 15)
    assert b"* breadth" in b"".join(tokenizer().pieces[token] for token in draft.tokens)


def test_code_from_the_reasoning_is_followed_into_a_call():
    alone = tokens_per_pass("Write it.", CODE)
    assert tokens_per_pass("Write it.", CODE + FORMS["in JSON"](CODE)) > 1.7 * alone


@pytest.mark.parametrize("name", FORMATS)
def test_the_syntax_of_a_first_call_is_drafted(name):
    properties = {"departure_station": {"type": "string"}, "passenger_count": {"type": "integer"}}
    tool = Tool("book_train_ticket", parameters={"properties": properties, "required": list(properties)})
    reply = write_calls(FORMATS[name], [WrittenCall(tool.name, {"departure_station": "Oslo", "passenger_count": 2})])
    assert tokens_per_pass("Book it.", reply, FORMATS[name], [tool]) > 1.5 * tokens_per_pass("Book it.", reply)


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm4_5"])
def test_a_draft_runs_on_from_the_end_of_a_call_into_the_next(name):
    tool = Tool("look", parameters={"properties": {"at": {"type": "string"}}})
    reply = write_calls(FORMATS[name], [WrittenCall("look", {"at": "sea"})] * 2)
    (drafter,) = ModelDrafting(tokenizer()).drafters("Look.", FORMATS[name], [tool], "", 1)
    draft = drafter.propose(tokenizer().encode(reply.partition("</tool_call>")[0] + "</tool_call>"), 15)
    assert b"".join(tokenizer().pieces[token] for token in draft.tokens).strip().startswith(b"<tool_call>")
    assert draft.chances[0] < 0.5  # the reply may as well end


@pytest.mark.parametrize("shown", ["cat -n", "bars", "numbered in JSON"])
def test_a_draft_ends_with_the_file_that_was_listed(shown):
    code = "def area(width):\n\n    side = width + margin\n    return side * side\n"
    (drafter,) = ModelDrafting(tokenizer()).drafters(f"{FORMS[shown](code)}\nNow save it.", None, (), "", 1)
    draft = drafter.propose(tokenizer().encode(code.partition(" + margin")[0]), 31)
    assert b"".join(tokenizer().pieces[token] for token in draft.tokens) == b" + margin\n    return side * side\n"


def test_a_copy_is_doubted_once_the_model_writes_only_the_start_of_a_drafted_token():
    def chance_after(word):
        (drafter,) = ModelDrafting(tokenizer()).drafters(PROSE, None, (), "", 1)
        start = tokenizer().encode(PROSE.partition(" nobody")[0])
        drafter.propose(start, 8)
        return drafter.propose(start + tokenizer().encode(word), 8).chances[0]

    assert chance_after(" no") < 0.5 < 0.9 < chance_after(" nobody")


def test_recent_replies_serve_only_their_own_caller():
    drafting = ModelDrafting(tokenizer())
    first, other, again = (tokens_per_pass("Go.", PROSE, drafting=drafting, caller=caller) for caller in "aba")
    assert first == other < 1.1 < 3 < again


def test_chances_are_learned():
    drafting, prompt = ModelDrafting(tokenizer()), "one two three four"

    def chance():
        (drafter,) = drafting.drafters(prompt, None, (), "", 1)
        draft = drafter.propose(tokenizer().encode("So, one two three"), 4)
        drafter.propose(tokenizer().encode("So, one two three five"), 4)
        return draft.chances[0]

    chances = [chance() for _ in range(12)]
    assert chances[-1] < 0.6 * chances[0]


def test_an_engine_may_take_tokens_back():
    (drafter,) = ModelDrafting(tokenizer()).drafters(PROSE, None, (), "", 1)
    tokens = tokenizer().encode(PROSE)
    drafter.propose(tokens[:15], 3)
    assert list(drafter.propose(tokens[:8], 3).tokens) == tokens[8:11]


def test_chances_are_learned_for_each_caller_alone():
    drafting = ModelDrafting(tokenizer())

    def chance(caller):
        (drafter,) = drafting.drafters("one two three four", None, (), caller, 1)
        draft = drafter.propose(tokenizer().encode("So, one two three"), 4)
        drafter.propose(tokenizer().encode("So, one two three five"), 4)
        return draft.chances[0]

    assert chance("ann") == chance("bob") > chance("ann")

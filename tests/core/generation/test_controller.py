"""What the controller guarantees, in every format, with markers as tokens and as text."""

import json
from collections import Counter
from itertools import product
from random import Random

import jsonschema
import pytest

from tabby_core.api import Elements
from tabby_core.syntax.literals import all_markers, block_opener, first_marker
from tabby_core.syntax.schema.violations import violations
from tabby_core.syntax.tags import THINK
from tabby_core.syntax.writer import WrittenCall, write_reply
from tabby_core.testing.formats.reading import read
from tabby_core.testing.formats.schemas import random_tools
from tests.support.client import calls_in, function_tool, named, served
from tests.support.inspection import installed_plugins
from tests.support.models import PLAIN, model_folder
from tests.support.puppet import PuppetBackend, add_markers
from tests.support.schemas.values import ValueDrawer

FORMATS = installed_plugins().formats
TIDE = function_tool(
    "get_tide", {"port": {"enum": ["Brest", "Cork"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}}, ["port"]
)
NOTE = function_tool("add_note", {"text": {"type": "string"}, "pin": {"type": "boolean"}}, ["text"])
TOOLS = [TIDE, NOTE]
ONE_CALL = {"parallel_tool_calls": False}  # or a puppet that has left its text adds calls at random
RAW_QUOTES = ('<|"|>', "<escape>")
VERDICT = {"type": "object", "properties": {"high": {"type": "boolean"}}, "required": ["high"]}
AS_VERDICT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT}}


class Stage:
    def __init__(self, format_, client, backend):
        self.format, self.client, self.backend = format_, client, backend

    def play(self, wish, *later, may_be_cut=False, **fields):
        self.backend.wish, self.backend.later_wishes = wish, list(later)
        answer = self.client.chat(**{"max_tokens": 3000} | fields)
        assert may_be_cut or answer["finish_reason"] != "length", self.backend.written
        return answer

    def calls(self, *calls, text=""):
        return write_reply(self.format, text, [WrittenCall(name, arguments) for name, arguments in calls])

    def thought(self, text):
        messages = self.format.messages
        return (
            messages.reasoning + messages.body + text + messages.end + messages.start
            if messages
            else text.join(self.format.reasoning or THINK)
        )

    def answer(self, text):
        messages = self.format.messages
        return messages.content + messages.body + text if messages else text.join(self.format.answer or ("", ""))

    def before_calls(self, text):
        """Where calls have no marker, they must begin the answer."""
        return "" if self.format.at_start else text


@pytest.fixture(scope="module", params=[(name, kind) for name in FORMATS for kind in ("tokens", "text")], ids="-".join)
def stage(request, tmp_path_factory):
    name, kind = request.param
    format_, backend = FORMATS[name], PuppetBackend()
    opener = format_.messages.reasoning if format_.messages else (format_.reasoning or THINK)[0]
    folder = model_folder(
        tmp_path_factory.mktemp(name), template=f"{{# It reasons: {opener} #}}{PLAIN}", tokenizer=True
    )
    if kind == "tokens":
        add_markers(folder, format_, format_.reasoning or THINK)
    with served({"model": {"model_name": folder, "backend": "puppet", "tool_format": name}}, backend) as client:
        yield Stage(format_, client, backend)


def assert_valid(answer):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    assert answer["finish_reason"] == "tool_calls"
    for name, arguments in calls_in(answer):
        jsonschema.validate(arguments, schemas[name])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_valid_reply_is_not_fought(stage, choice):
    calls = [("add_note", {"pin": True, "text": ' a "b" <c>\n\\é🌊 '}), ("get_tide", {"days": 3, "port": "Cork"})]
    calls = calls if stage.format.parallel else calls[:1]
    text = stage.before_calls("One moment.") if choice == "auto" else ""
    answer = stage.play(stage.thought("Two things.") + stage.calls(*calls, text=text), tools=TOOLS, tool_choice=choice)
    assert not stage.backend.fought, stage.backend.written
    assert calls_in(answer) == calls
    assert (answer["message"]["reasoning_content"], answer["message"]["content"]) == ("Two things.", text or None)


@pytest.mark.parametrize(
    "arguments", [{}, {"port": "Oslo"}, {"port": "Cork", "days": 99}, {"days": 2}, {"prot": "Cork"}], ids=str
)
def test_an_ordinary_call_is_the_model_s_own(stage, arguments):
    text = stage.before_calls("Let me see.")
    answer = stage.play(stage.calls(("get_tide", arguments), text=text), tools=TOOLS, **ONE_CALL)
    assert not stage.backend.fought
    assert (calls_in(answer), answer["message"]["content"]) == ([("get_tide", arguments)], text or None)


def test_a_call_arrives_unchanged_or_not_at_all(stage):
    """The model insists on a call that is valid or spoiled, and that is ordinary, strict or forced."""
    random, outcomes = Random(stage.format.name), Counter()
    for tool in (*random_tools(random), *random_tools(random)):
        drawer = ValueDrawer(tool.parameters, random)
        declared = [{"type": "function", "function": {"name": tool.name, "parameters": tool.parameters}}]
        for valid in drawer.valid_values(1):
            for arguments, choice in product((valid, drawer.spoiled(valid)), ("auto", "required")):
                stage.backend.wish = stage.calls((tool.name, arguments))
                (meant,) = read(stage.format, stage.backend.wish, [tool]).calls  # only its spelling is mended
                response = stage.client.ask(tools=declared, tool_choice=choice, max_tokens=3000, **ONE_CALL)
                answer = response.json()["choices"][0] if response.status_code == 200 else None
                if answer is None:
                    assert (choice, response.json()["error"]["code"]) == ("required", "invalid_tool_call")
                elif "call_retries" in answer:
                    assert choice == "required"
                    assert violations(meant.decoded(), tool.parameters)
                    assert answer["call_retries"]["masked"] or not calls_in(answer)
                else:
                    assert calls_in(answer) == [(tool.name, meant.decoded())], stage.backend.written
                    outcomes[choice] += 1
    assert outcomes["auto"] >= outcomes["required"] > 0


def test_a_mention_stays_text(stage):
    format_ = stage.format
    marker = first_marker(format_.wrapper.open) if format_.messages and format_.wrapper else block_opener(format_)
    text = f"Calls begin with {marker} and go on; {marker}get_tide is how, and `{marker}` alone is none."
    answer = stage.play(stage.answer(text), tools=TOOLS)
    assert not stage.backend.fought
    assert (answer["message"]["content"], answer["finish_reason"]) == (text, "stop")


def test_a_forced_call_follows_free_reasoning(stage):
    answer = stage.play(
        stage.thought("No tool, I think.") + stage.calls(("get_tide", {"port": "Cork"})),
        tools=[TIDE],
        tool_choice="required",
        **ONE_CALL,
    )
    assert_valid(answer)
    assert (answer["message"]["reasoning_content"], answer["message"]["content"]) == ("No tool, I think.", None)
    wish = stage.thought("No.") + stage.answer("It is high.")
    corrected = stage.calls(("get_tide", {"port": "Cork"}))  # for a second try, if the random call ends in time
    answer = stage.play(wish, corrected, tools=[TIDE], tool_choice="required", max_tokens=40, may_be_cut=True)
    assert not answer["message"]["content"]
    assert "It is high" not in stage.backend.written


def test_a_named_function_gives_exactly_one_call(stage):
    tide = ("get_tide", {"port": "Cork"})
    assert calls_in(stage.play(stage.calls(tide, tide), tools=TOOLS, tool_choice=named("get_tide"))) == [tide]
    stage.play(
        stage.thought("So.") + stage.calls(("add_note", {})),
        max_tokens=60,
        may_be_cut=True,
        tools=TOOLS,
        tool_choice=named("get_tide"),
    )
    assert "add_note" not in stage.backend.written


def test_without_parallel_calls_generation_ends_after_the_first(stage):
    tide = ("get_tide", {"port": "Cork"})
    assert calls_in(stage.play(stage.calls(tide, tide), tools=TOOLS, parallel_tool_calls=False)) == [tide]
    assert stage.backend.written.count("Cork") == 1 or isinstance(stage.format.call.body, Elements)


def test_only_allowed_tools_are_called(stage):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("get_tide")]}}
    answer = stage.play(stage.calls(("add_note", {"text": "x"})), tools=TOOLS, tool_choice=choice, **ONE_CALL)
    assert (calls_in(answer), stage.backend.fought) == ([], False)
    tide = ("get_tide", {"port": "Cork"})
    assert calls_in(stage.play(stage.calls(tide), tools=TOOLS, tool_choice=choice)) == [tide]


def test_a_response_format_binds_the_answer_and_leaves_reasoning_and_calls_free(stage):
    answer = stage.play(stage.thought("Not JSON.") + stage.answer("It is high."), response_format=AS_VERDICT)
    assert answer["message"]["reasoning_content"] == "Not JSON."
    jsonschema.validate(json.loads(answer["message"]["content"]), VERDICT)

    answer = stage.play(stage.answer('{"high": true}'), response_format=AS_VERDICT, tools=TOOLS)
    assert answer["message"]["content"] == '{"high": true}'
    tide = ("get_tide", {"port": "Cork"})
    assert calls_in(stage.play(stage.thought("Ask.") + stage.calls(tide), response_format=AS_VERDICT, tools=TOOLS)) == [
        tide
    ]


def test_the_grammar_holds_after_the_budget_closes_reasoning(stage):
    budget = {"reasoning_budget_tokens": 5, "reasoning_budget_message": " Enough."}
    answer = stage.play(
        stage.thought("one two three four five six seven eight"),
        stage.calls(("get_tide", {"port": "Cork"})),
        tools=[TIDE],
        tool_choice="required",
        **ONE_CALL,
        **budget,
    )
    assert answer["message"]["reasoning_content"] == "one two three four five Enough."
    assert 5 <= answer["usage"]["completion_tokens_details"]["reasoning_tokens"] < answer["usage"]["completion_tokens"]
    assert_valid(answer)


def test_a_string_may_mention_the_format_s_own_tags(stage):
    text = " ".join(
        f'x = "{marker}" or {marker} too' for marker in all_markers(stage.format) if marker not in RAW_QUOTES
    )
    note = ("add_note", {"text": text})
    assert calls_in(stage.play(stage.calls(note), tools=TOOLS)) == [note]


def test_a_placeholder_after_a_marker_stays_text_also_where_tools_are_restricted(stage):
    format_ = stage.format
    marker = first_marker(format_.wrapper.open) if format_.messages and format_.wrapper else block_opener(format_)
    text = f"Write {marker}{{...}} or {marker}[...] or {marker} [is special], with the {marker} tag."
    restricted = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("get_tide")]}}
    for choice in ("auto", restricted):
        assert stage.play(stage.answer(text), tools=TOOLS, tool_choice=choice)["message"]["content"] == text


def test_a_strict_call_that_a_prefix_has_begun_is_checked_too(stage):
    wrong, right = (stage.calls(("get_tide", {"port": port})) for port in ("Oslo", "Cork"))
    prefix, strict = wrong.partition("port")[0].rstrip('"'), TIDE | {"function": TIDE["function"] | {"strict": True}}
    answer = stage.play(wrong.removeprefix(prefix), right, tools=[strict], response_prefix=prefix)
    assert calls_in(answer) == [("get_tide", {"port": "Cork"})]


def test_a_prefix_starts_the_answer_and_no_part_of_it_comes_back(stage):
    for prefix in ("Once", "[", "<", "a <"):
        assert stage.play("html> 1, 2", tools=TOOLS, response_prefix=prefix)["message"]["content"] == "html> 1, 2"

"""One table of requirements, against each kind of engine: a reply meets them, or the request fails and says why."""

import json
import re

import jsonschema
import pytest

from tabby_core.api import Tool
from tabby_core.syntax.writer import write_opening
from tests.core.generation.support import COUNT, FORMATS, PLAN, VERDICT, EnforcingBackend, written
from tests.support.client import calls_in, events_of, named, served
from tests.support.models import PLAIN, model_folder
from tests.support.puppet import PuppetBackend


def has_valid_call(answer):
    ((name, arguments),) = calls_in(answer)
    return name == "count" and jsonschema.Draft202012Validator(COUNT["function"]["parameters"]).is_valid(arguments)


def has_verdict(answer):
    if calls_in(answer):
        return True  # a call may come in place of the answer
    return jsonschema.Draft202012Validator(VERDICT).is_valid(json.loads(answer["message"]["content"]))


RIGHT_CALL, WRONG_CALL = written("hermes", ("count", 3)), written("hermes", ("count", 12))
ONE_CALL = {"tools": [COUNT], "parallel_tool_calls": False}
# The request's fields, a reply that meets them, one that does not, and the test of a reply.
REQUIREMENTS = {
    "strict call": (ONE_CALL, RIGHT_CALL, WRONG_CALL, has_valid_call),
    "required call": (ONE_CALL | {"tool_choice": "required"}, RIGHT_CALL, WRONG_CALL, has_valid_call),
    "named call": ({"tools": [PLAN, COUNT], "tool_choice": named("count")}, RIGHT_CALL, WRONG_CALL, has_valid_call),
    "schema": ({"json_schema": VERDICT}, '{"high": true}', '{"high": 1}', has_verdict),
    "schema beside tools": ({"json_schema": VERDICT, "tools": [PLAN]}, '{"high": true}', '{"high": 1}', has_verdict),
    "regex": (
        {"regex_pattern": "[0-9]{2}"},
        "42",
        "many",
        lambda answer: re.fullmatch("[0-9]{2}", answer["message"]["content"]),
    ),
    "grammar": (
        {"grammar_string": 'root ::= "yes" | "no"'},
        "yes",
        "perhaps",
        lambda answer: answer["message"]["content"] in ("yes", "no"),
    ),
}


class Stage:
    def __init__(self, client, puppet, scripted):
        self.client, self.puppet, self.scripted = client, puppet, scripted

    def wish(self, free, constrained=None):
        """The model writes `free`, from where its prompt ends. Under an engine's constraint it writes the other."""

        def script(job):
            begun = job.prompt.rpartition("<|im_start|>assistant\n")[2]
            if job.constraint and begun:
                return constrained.removeprefix(begun).partition("}")[0] + "}"
            return constrained if job.constraint else free.removeprefix(begun) if free.startswith(begun) else ""

        self.puppet.wish, self.scripted.script = free, script


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    parent, puppet, scripted = tmp_path_factory.mktemp("models"), PuppetBackend(), EnforcingBackend()
    plain = {"model_name": model_folder(parent, "plain", PLAIN), "backend": "scripted"}
    models = [
        {"model_name": model_folder(parent, "masks", PLAIN, tokenizer=True), "backend": "puppet"},
        plain | {"alias": "constraints", "max_seq_len": 3},
        plain | {"alias": "nothing", "max_seq_len": 1},
        *(plain | {"alias": name, "tool_format": name, "max_seq_len": 1} for name in FORMATS),
    ]
    with served({"models": models}, puppet, scripted) as client:
        yield Stage(client, puppet, scripted)


@pytest.mark.parametrize("engine", ["masks", "constraints", "nothing"])
@pytest.mark.parametrize("requirement", REQUIREMENTS)
def test_a_reply_that_meets_its_requirement_is_served(stage, engine, requirement):
    fields, right, _, is_met = REQUIREMENTS[requirement]
    stage.wish(right, right)
    assert is_met(stage.client.chat(model=engine, **fields))


@pytest.mark.parametrize("engine", ["masks", "constraints", "nothing"])
@pytest.mark.parametrize("requirement", REQUIREMENTS)
def test_a_reply_that_breaks_its_requirement_is_corrected_or_fails(stage, engine, requirement):
    fields, right, wrong, is_met = REQUIREMENTS[requirement]
    stage.wish(wrong, right)
    if engine == "nothing" or (engine, requirement) == ("constraints", "regex"):
        assert "enforce" in stage.client.refusal(502, model=engine, **fields)["message"]
    else:
        assert is_met(stage.client.chat(model=engine, **fields))


@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_call_that_stays_invalid_never_reaches_the_client(stage, name):
    stage.scripted.script = written(name, ("count", 12))
    stage.scripted.play(
        *[stage.scripted.script] * 2,
        written(name, ("count", 12)).removeprefix(write_opening(FORMATS[name], Tool("count"), past_calls=0)),
    )
    *chunks, last = events_of(stage.client.ask(model=name, tools=[COUNT], stream=True))
    assert "call to 'count'. The argument 'n', which is 12," in last["error"]["message"]
    assert not any("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks)


def test_text_that_only_begins_like_a_call_does_not_pass_for_a_constrained_answer(stage):
    stage.wish('<tool_call>\n{"name": "no such name!", "arguments": {}}\n</tool_call>')
    assert "does not fit" in stage.client.refusal(502, model="masks", json_schema=VERDICT, tools=[PLAN])["message"]

"""Codex, over the Responses API."""

import json

import pytest

from tabby_core.api import ContextOverflowError, Done
from tests.clients.codex import codex
from tests.clients.desk import SUMMARY, THOUGHT

pytestmark = pytest.mark.clients


def test_it_reads_the_note(any_desk):
    any_desk.read_with("exec_command", cmd="cat note.txt")
    assert codex(any_desk).strip() == any_desk.report


def test_it_sends_reasoning_back(desk):
    desk.read_with("exec_command", cmd="cat note.txt")
    codex(desk)
    assert THOUGHT in desk.prompts[-1]


def test_it_applies_a_patch_through_its_custom_tool(desk):
    patch = '*** Begin Patch\n*** Add File: new.py\n+print("é\\n")\n*** End Patch\n'
    desk.backend.play(desk.calling("apply_patch", input=patch), desk.saying("Added."))
    codex(desk, "--sandbox", "workspace-write", model="gpt-5.5")
    assert (desk.folder / "new.py").read_text() == 'print("é\\n")\n'


def test_it_runs_a_namespaced_call(desk):
    desk.backend.play(desk.calling("goals__get_goal"), desk.saying("None."))
    codex(desk)
    result = desk.prompts[-1].rpartition("<tool_response>")[2]
    assert "goal" in result.lower()
    assert "unsupported" not in result


def test_it_reads_the_note_with_tools_that_it_declares_in_its_input(desk):
    desk.read_with("exec", input='text((await tools.exec_command({cmd: "cat note.txt"})).output)')
    assert codex(desk, model="gpt-6.3-astra").strip() == desk.report


def test_it_calls_tools_under_an_output_schema(desk):
    schema = {"type": "object", "properties": {"read": {"type": "boolean"}}, "required": ["read"]}
    (desk.root / "schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    desk.backend.play(desk.calling("exec_command", cmd="cat note.txt"), desk.saying('{"read": true}'))
    assert json.loads(codex(desk, "--output-schema", desk.root / "schema.json")) == {"read": True}
    assert desk.password in desk.prompts[-1]


@pytest.mark.parametrize("ending", ["stop", "length"])
def test_it_never_runs_half_a_command(desk, ending):
    whole = desk.calling("exec_command", cmd="touch ran && true")
    half = whole[: whole.index(" && true")] + ("</arg_value>\n<arg_key>work" if ending == "stop" else "")
    desk.backend.play([half, Done(ending)], desk.saying("Sorry."))
    codex(desk, "--sandbox", "workspace-write", status=int(ending == "length"))
    assert not (desk.folder / "ran").exists()


def reading(desk):
    return lambda file: desk.calling("exec_command", cmd=f"cat {file.name}")


@pytest.mark.parametrize("overflow", ["refuse", "fail", "cut"])
def test_it_compacts_when_the_context_is_full_and_goes_on(desk, overflow):
    desk.read_until_summarised(reading(desk), overflow)
    assert codex(desk, knows_context=False).strip() == desk.report
    assert desk.overflows
    assert SUMMARY in desk.prompts[-1]


def test_with_the_recipe_it_compacts_before_the_context_is_full(desk):
    desk.read_until_summarised(reading(desk))
    assert codex(desk).strip() == desk.report
    assert not desk.overflows


def test_it_stops_if_a_summary_does_not_help(desk):
    too_long = [ContextOverflowError(9000, 8192)]
    desk.backend.play(desk.calling("exec_command", cmd="true"), too_long, desk.saying(SUMMARY))
    desk.backend.script = too_long
    assert "ran out of room" in codex(desk, status=1)
    assert len(desk.prompts) == 4

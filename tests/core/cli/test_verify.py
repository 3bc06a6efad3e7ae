"""`tabby-core verify`, on a scripted engine and on real weights."""

import json
from functools import partial

import pytest
from click.testing import CliRunner

from tabby_core.cli import commands, options, verify
from tabby_core.cli.verify.checks import CHECKS, TOOLS
from tabby_core.plugins.loading import Plugins
from tabby_core.services.diagnosis.other_readings import like_a_call
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing import ScriptedBackend
from tests.formats.bundled import FORMATS
from tests.support.models import model_folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    backend = ScriptedBackend()
    monkeypatch.setattr(options, "Plugins", partial(Plugins, extra=[backend]))
    monkeypatch.chdir(tmp_path)

    def invoke(outputs, *flags, model=None):
        backend.play(*outputs)
        arguments = [str(model)] if model else [str(model_folder(tmp_path)), "--backend", "scripted"]
        return CliRunner().invoke(commands, ["verify", *arguments, *flags], catch_exceptions=False)

    return invoke


def right_replies(format_name):
    for check in CHECKS:
        calls = [WrittenCall(*call) for call in check.calls]
        text = write_calls(FORMATS[format_name], calls) if calls else "Hello from Paris, at -17 C."
        yield "<think>Hm.</think>" * check.reasons + text


def test_a_model_that_answers_rightly_is_usable(run):
    result = run(right_replies("hermes"), "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["usable"], report["tool_format"]) == (0, True, "hermes")
    assert [check["status"] for check in report["checks"]] == ["passed"] * len(CHECKS) + ["skipped"]
    assert f"[{len(CHECKS)}/{len(CHECKS)}] reasoning: passed" in result.stderr


def test_calls_in_another_syntax_are_the_format_s_fault(run):
    result = run(right_replies("olmo3"))
    assert result.exit_code == 1
    assert "a call: the format is at fault" in result.stdout
    assert "set tool_format: olmo3" in result.stdout
    assert '| <function_calls>get_weather(city="Oslo")' in result.stdout


def test_the_advised_format_reads_the_whole_call_and_not_only_its_header(run):
    report = json.loads(run(right_replies("muse_glimmer"), "--json").stdout)
    assert report["checks"][0]["reason"].endswith("set tool_format: muse_glimmer")


@pytest.mark.parametrize("format_name", ["deepseek_v3", "kimi", "kimi_k3"])
def test_a_call_with_a_number_or_a_fence_after_its_name_is_the_format_s_fault_too(run, format_name):
    assert "a call: the format is at fault" in run(right_replies(format_name)).stdout


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_call_in_any_bundled_format_looks_like_one(format_name):
    text = write_calls(FORMATS[format_name], [WrittenCall("get_weather", {"city": "Oslo"})])
    assert like_a_call(TOOLS).search(text)[1] == "get_weather"


@pytest.mark.parametrize(("spoiled", "exit_code"), [("parallel calls", 0), ("typed values", 1)])
def test_a_wrong_reply_is_the_model_s_fault_and_only_an_essential_one_is_fatal(run, spoiled, exit_code):
    replies = zip(CHECKS, right_replies("hermes"), strict=True)
    result = run(["I \x1b[2Jwon't." if check.name == spoiled else reply for check, reply in replies])
    assert result.exit_code == exit_code
    assert f"{spoiled}: the model is at fault: it made no call\n    | I \\x1b[2Jwon't." in result.stdout


def calling(name, **arguments):
    return write_calls(FORMATS["hermes"], [WrittenCall(name, arguments)])


@pytest.mark.parametrize(
    ("spoiled", "reply", "reason"),
    [
        ("a call", calling("get_weather", city="Lima"), 'the right call is get_weather({"city": "Oslo"})'),
        ("a call", calling("get_weather", city="Oslo").replace('"}}', '" ?'), "it broke the syntax of its call"),
        ("copies quotes", calling("write_file", path="a.txt", text="print"), "it did not copy the text exactly"),
        ("no call for a greeting", calling("get_time"), "it called get_time when it should have answered in text"),
        ("reasoning", calling("get_weather", city="Lima"), "it did not reason"),
    ],
)
def test_a_wrong_reply_is_explained(run, spoiled, reply, reason):
    replies = zip(CHECKS, right_replies("hermes"), strict=True)
    result = run([reply if check.name == spoiled else right for check, right in replies])
    assert f"{spoiled}: the model is at fault: {reason}" in result.stdout


@pytest.mark.parametrize(("code", "status"), [("summed = sum(values)", "passed"), ("total = sum(values)", "failed")])
def test_a_model_with_tokens_for_filling_in_must_read_the_suffix(run, tmp_path, code, status):
    file = model_folder(tmp_path, "coder") / "tokenizer_config.json"
    config = json.loads(file.read_text())
    for id_, part in enumerate(("prefix", "suffix", "middle"), 3):
        config["added_tokens_decoder"][id_] = {"content": f"<|fim_{part}|>", "special": True}
    file.write_text(json.dumps(config))
    result = run([*right_replies("hermes"), code], "--backend", "scripted", "--json", model=file.parent)
    assert json.loads(result.stdout)["checks"][-1]["status"] == status


def test_a_model_that_was_not_trained_for_tools_fails(run, smollm2, monkeypatch):
    monkeypatch.setattr("tabby_core.cli.verify.runner.ANSWER_TOKENS", 12)  # its answers only ramble on
    monkeypatch.setattr(verify, "CHECKS", CHECKS[:2])
    result = run([], "--json", model=smollm2)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["usable"], report["checks"][0]["fault"]) == (1, False, "model")

"""The log of prompts and raw outputs, and its replay by `tabby-core parse`."""

import json
import stat

import msgspec
import pytest
from click.testing import CliRunner

from tabby_core.api import Done, EngineError, SetupError
from tabby_core.cli import commands
from tabby_core.generation.log.entries import format_as_data, format_from_data
from tabby_core.generation.log.files import find_entries
from tabby_core.plugins.loading import Plugins
from tabby_core.testing import ScriptedBackend
from tests.support.client import function_tool, named, served
from tests.support.models import ALWAYS_THINKING, THINKING, model_folder
from tests.support.waiting import wait_until

TOOLS = [function_tool("look", {"at": {"type": "string"}}), function_tool("wait", {})]
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "sea"}}\n</tool_call>'
OWN_CALL = CALL.replace("<tool_call>", "<|ask|>").replace("</tool_call>", "<|asked|>")
XML_CALL = "<tool_call>\n<function=look>\n<parameter=at>\n42\n</parameter>\n</function>\n</tool_call>"
HARMONY = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.look<|message|>{}"
)
# The first version of an entry, as the server wrote it.
VERSION_1 = (
    '{"version":1,"request_id":"old","index":0,"time":"2026-12-29T05:00:00.000+00:00","key_name":"","model":"m",'
    '"outcome":"tool_calls","error":null,"usage":{},"cut_off":false,"stop":[],"prompt":"Hi",'
    '"output":"Hm.</think><tool_call>{\\"name\\": \\"wait\\", \\"arguments\\": {}}</tool_call>","parsing":{'
    '"format":"hermes","reasoning":{"extractor":"tags","opener":"<think>","closer":"</think>"},"start":"open",'
    '"tools":[{"name":"wait"}],"options":{"end_markers":["<|im_end|>"]},"call_ids":["call_1"]}}'
)


@pytest.fixture(scope="module")
def backend():
    return ScriptedBackend("Fine.")


@pytest.fixture(scope="module")
def client(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    derived = THINKING.replace("<tool_call>", "<|ask|>").replace("</tool_call>", "<|asked|>")
    own_tags = {"reasoning_start_token": "[[", "reasoning_end_token": "]]"}
    models = [
        {"model_name": model_folder(folder, "plain", tokenizer=True)},
        {"model_name": model_folder(folder, "derived", derived)},
        {"model_name": model_folder(folder, "xml", ALWAYS_THINKING), "tool_format": "qwen3_coder"},
        {"model_name": model_folder(folder, "harmony", ALWAYS_THINKING), "tool_format": "harmony"},
        {"model_name": model_folder(folder, "tags"), **own_tags},
    ]
    config = {"models": models, "model": {"backend": "scripted"}, "logging": {"log_generations": True}}
    with served(config | {"data_dir": folder}, backend) as client:
        client.folder = folder / "generations"
        yield client


def entries_of(client, response, count=1):
    id_, file = response.headers["x-request-id"], client.folder / "current.jsonl"
    wait_until(lambda: file.exists() and file.read_text().rpartition("\n")[0].count(id_) == count)
    return find_entries(client.folder, id_)


def replayed(id_, *arguments):
    return CliRunner().invoke(commands, ["parse", "--request", id_, *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("model", "script", "fields", "sign"),
    [
        ("plain", f"<think>Hm.</think>So.{CALL}{CALL}<|im_end|>junk", {}, "Hm."),
        ("plain", CALL + CALL, {"parallel_tool_calls": False}, "sea"),
        ("plain", CALL, {"tools": None}, "<tool_call>"),
        ("plain", CALL.replace('"}}', '", ]]]'), {}, "look"),
        ("plain", ["So." + CALL[:50], Done("length")], {}, "So."),
        (
            "plain",
            '{"at": "sky"}}\n</tool_call>' + CALL,
            {"tool_choice": named("look"), "enable_thinking": False},
            "sky",
        ),
        ("plain", "<think>a</think>b", {"enable_thinking": False}, "<think>"),
        ("plain", "ought.</think>Yes.", {"response_prefix": "<think>A th"}, '"reasoning_content": "ought."'),
        ("plain", "<think>STOP</think>One STOP two" + CALL, {"stop": "STOP"}, '"One '),
        ("plain", "<think>Hm.</think>Yes.", {"reasoning": {"exclude": True}}, "Yes."),
        ("derived", "<think>Hm.</think>" + OWN_CALL, {}, "tool_calls"),
        ("xml", "Hm.</think>" + XML_CALL, {}, r"\"42\""),
        ("xml", ["Never closed", Done("length")], {}, '"reasoning_content": "Never closed"'),
        ("harmony", HARMONY, {}, "tool_calls"),
        ("tags", "[[Hm.]]Yes.", {}, '"reasoning_content": "Hm."'),
    ],
)
def test_a_replay_gives_what_the_server_gave(client, backend, model, script, fields, sign):
    backend.play(script)
    response = client.ask(**{"model": model, "tools": TOOLS} | fields).raise_for_status()
    (entry,) = entries_of(client, response)
    message = response.json()["choices"][0]["message"]
    assert sign in json.dumps(message)
    assert json.loads(replayed(entry.request_id, client.folder).stdout) == message
    assert (entry.parsing.derived_format is not None) == (model == "derived")


def test_an_entry_has_the_exact_prompt_and_output_and_is_private(client, backend):
    backend.play(*["  Two\r\nlines\u2028<think>"] * 2)
    response = client.post("/v1/completions", json={"model": "xml", "prompt": "é\n", "n": 2, "stream": True})
    entries = entries_of(client, response, 2)
    assert {(entry.index, entry.prompt, entry.output) for entry in entries} == {
        (index, backend.jobs[-1].prompt, "  Two\r\nlines\u2028<think>") for index in (0, 1)
    }
    assert replayed(entries[0].request_id, client.folder).stdout.count("<think>") == 2
    assert [stat.S_IMODE(path.stat().st_mode) for path in (client.folder, *client.folder.iterdir())] == [0o700, 0o600]


def test_a_failed_generation_is_kept_without_its_client_s_key(client, backend):
    backend.play(["So far", EngineError("out of memory")])
    body = {"model": "xml", "messages": [{"role": "user", "content": "KEY=a-long-secret"}]}
    (entry,) = entries_of(
        client, client.post("/v1/chat/completions", json=body, headers={"x-api-key": "a-long-secret"})
    )
    assert (entry.outcome, entry.output) == ("error", "So far")
    assert "KEY=[key]" in entry.prompt
    assert "out of memory" in replayed(entry.request_id, client.folder).stderr


def test_no_part_of_an_entry_has_the_client_s_key(client):
    key = "a-long-secret"
    tool = function_tool("log_in", {"with": {"enum": [key]}}, description=f"Use {key}.")
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "stop": [key], "response_prefix": key}
    (entry,) = entries_of(client, client.post("/v1/chat/completions", json=body, headers={"x-api-key": key}))
    assert key not in repr(entry)
    assert json.loads(replayed(entry.request_id, client.folder).stdout)["role"] == "assistant"


def test_another_format_can_be_tried_and_the_config_finds_the_log(client, backend, tmp_path):
    backend.play("</think>" + CALL)
    (entry,) = entries_of(client, client.ask(model="harmony", tools=TOOLS))
    (config := tmp_path / "config.yml").write_text(f"data_dir: {client.folder.parent}")
    assert "tool_calls" not in json.loads(replayed(entry.request_id, "--config", config).stdout)
    assert "tool_calls" in json.loads(replayed(entry.request_id, "--config", config, "--format", "hermes").stdout)


def test_the_first_version_opens_among_broken_lines_and_a_later_one_is_refused(tmp_path):
    later = VERSION_1.replace('"version":1,"request_id":"old"', '"version":2,"request_id":"new"')
    (file := tmp_path / "copy.jsonl").write_text(f"\ufeff{VERSION_1}\r\n\r\n{VERSION_1[:90]}\n{later}")
    message = json.loads(replayed("old", file).stdout)
    assert (message["reasoning_content"], message["tool_calls"][0]["id"]) == ("Hm.", "call_1")
    for id_, place, reason in [
        ("new", file, "line 4: this entry is from a newer"),
        ("other", file, "no generation of the request 'other'"),
        ("old", tmp_path, "set logging.log_generations"),
    ]:
        with pytest.raises(SetupError, match=reason):
            replayed(id_, place)


def test_every_word_of_the_vocabulary_survives_the_log():
    for format_ in Plugins().formats.values():
        copy = format_from_data(msgspec.json.decode(msgspec.json.encode(format_as_data(format_))))
        assert (copy.call, copy.wrapper, copy.messages) == (format_.call, format_.wrapper, format_.messages)


@pytest.mark.parametrize("is_on", [True, False])
def test_it_is_opt_in_and_bounded(backend, tmp_path, caplog, is_on):
    folder = tmp_path / "generations"
    logging = {"log_chat_completion_requests": is_on, "max_generation_log_bytes": 6000}
    model = {"model_name": model_folder(tmp_path), "backend": "scripted"}
    with served({"model": model, "logging": logging, "data_dir": tmp_path}, backend, only=["hermes"]) as client:
        if is_on:
            folder.mkdir()
            (folder / "current.jsonl").write_text(VERSION_1[:90])  # a kill cut it short
            client.folder = folder
            assert entries_of(client, client.ask())
        ids = [client.ask(text).headers["x-request-id"] for text in [*["Hi"] * 12, "long " * 700]]
    assert folder.exists() == is_on
    if is_on:
        assert 3000 < sum(file.stat().st_size for file in folder.iterdir()) <= 6000
        assert find_entries(folder, ids[-2])
        assert find_entries(folder, ids[-4])
        assert "over half of logging.max_generation_log_bytes" in caplog.text

import json
import socket
import subprocess
from unittest.mock import Mock

import pytest

from tabby_core import cli
from tabby_core.api import ApiError
from tests.support.client import function_tool
from tests.support.models import model_folder
from tests.support.process import TABBY_CORE


@pytest.fixture
def run(tmp_path):
    def run(*arguments, given=""):
        return subprocess.run(
            [*TABBY_CORE, *map(str, arguments)], input=given, capture_output=True, text=True, cwd=tmp_path, timeout=120
        )

    return run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "--model", "/no/such/folder"], "there is no model '/no/such/folder'"),
        (["serve", "--config", "missing.yml"], "cannot read missing.yml"),
        (["serve", "--model", "model", "--tool-format", "hermez"], "did you mean 'hermes'"),
        (["serve", "--model", "model", "--backend", "remote"], "remote_url"),
        (["serve", "--model", "model", "--plugins", "hermes,nothing"], "no plugin 'nothing' is installed"),
        (["serve", "--model", "model", "--plugins", "kimi", "--tool-format", "hermes"], "(known: kimi)"),
        (["serve", "--model", "model"], "no backend can load"),
        (["inspect", "."], "is no model"),
        (["parse", "--format", "nothing"], "unknown tool format"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_mistake_is_one_line_and_a_failing_exit(run, tmp_path, arguments, words):
    model_folder(tmp_path)
    done = run(*arguments, *(["--port", "0", "--disable-auth"] if arguments[0] == "serve" else []))
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert words in line


def test_a_busy_port_is_one_line(run):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        done = run("serve", "--port", port)
    assert (done.returncode, done.stderr) == (1, f"Error: cannot listen on 127.0.0.1:{port}: Address already in use\n")


def test_inspect_gives_a_line_a_model_in_order_and_shows_its_evidence(run, tmp_path):
    folders = [model_folder(tmp_path, "plain", "{{ messages }}"), model_folder(tmp_path)]
    reports = [json.loads(line) for line in run("inspect", "--json", *folders).stdout.splitlines()]
    assert [(report["tool_format"], report["reasoning"]) for report in reports] == [
        (None, None),
        ("hermes", ["<think>", "</think>"]),
    ]
    text = run("inspect", folders[1]).stdout
    assert "hermes: it reads back a call" in text
    assert "runner-up" in text


def test_inspect_keeps_control_characters_in_an_error_from_the_terminal(run, tmp_path):
    errors = run("inspect", tmp_path / "a\x07b").stderr
    assert "Error" in errors
    assert "\x07" not in errors


def test_parse_takes_tools_with_null_fields(run, tmp_path):
    function = {"name": "f", "description": None, "strict": None, "parameters": None}
    (tmp_path / "tools.json").write_text(json.dumps({"tools": [{"type": "function", "function": function}]}))
    output = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    message = json.loads(run("parse", "--format", "hermes", "--tools", "tools.json", given=output).stdout)
    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}


def test_parse_types_values_by_the_tools_if_they_are_given(run, tmp_path):
    output = "Hm.</think>So.<tool_call>tag<arg_key>version</arg_key><arg_value>2.10</arg_value></tool_call>"
    (tmp_path / "tools.json").write_text(json.dumps([function_tool("tag", {"version": {"type": "string"}})]))
    for flags, arguments in (([], '{"version": 2.10}'), (["--tools", "tools.json"], '{"version": "2.10"}')):
        message = json.loads(run("parse", "--format", "glm4_7", *flags, given=output).stdout)
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "So.")
        assert message["tool_calls"][0]["function"] == {"name": "tag", "arguments": arguments}


def test_plugins_gives_each_a_line_with_what_it_provides(invoke):
    lines = {line.split()[0]: line for line in invoke("plugins").stdout.splitlines()}
    assert lines["hermes"].endswith("format hermes")
    assert lines["admin"].endswith(" routes")


def test_loading_every_plugin_imports_nothing_heavy(tmp_path):
    code = """
import sys, tabby_core.http.server, tabby_core.plugins.loading as loading
assert not any(plugin.error for plugin in loading.Plugins().all)
print(*sys.modules)
"""
    modules = subprocess.run([TABBY_CORE[0], "-c", code], capture_output=True, text=True, check=True).stdout.split()
    heavy = {"torch", "numpy", "transformers", "exllamav3", "llama_cpp", "tantivy", "huggingface_hub", "PIL"}
    assert not heavy & set(modules)


def test_a_server_s_refusal_ends_a_command_without_a_traceback(monkeypatch):
    def refused(prog_name):
        raise ApiError("the API key is wrong", status=401)

    monkeypatch.setattr(cli, "commands", refused)
    monkeypatch.setattr(cli, "logging", Mock())  # `main` would change this process's log
    with pytest.raises(SystemExit, match="Error: the API key is wrong"):
        cli.main()

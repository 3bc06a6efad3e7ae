"""Tests the routes against TabbyML's own OpenAPI document and editor agent."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.files import SHARED, needs_shared
from tests.support.process import serve_process

pytestmark = [needs_shared, pytest.mark.clients]


def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(editor):
    editor.index({"a.py": "def get(): ...\ndef fib(n): ..."})
    checks = "not_a_server_error,response_schema_conformance"
    options = ["--url", editor.server.url, "--checks", checks, "--max-examples", "100", "--seed", "0"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", SHARED / "tabby-openapi-0.5.5.json", *options]
    result = subprocess.run(command, cwd=editor.folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 4" in result.stdout
    assert editor.engine.stats["requests"] > 5


def test_the_editor_agent_gets_a_completion_from_a_real_model(granite):
    agent = Path(os.environ["TABBY_TEST_NODE_MODULES"], "tabby-agent", "dist", "cli.js")
    config = {"model": {"model_name": str(granite)}, "network": {"disable_auth": False}}
    with serve_process(config) as server:
        key = YAML(typ="safe").load(server.folder / "api_tokens.yml")["api_key"]
        command = [sys.executable, SHARED / "tools" / "editor_probe.py", agent, server.url, key]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "return" in result.stdout

"""The grammars, on the tools that real MCP servers and agents declare."""

import json
from itertools import cycle, islice
from random import Random

import pytest

from tabby_core.api import Tool
from tabby_core.syntax.writer import WrittenCall, write_calls
from tests.clients.codex import codex
from tests.clients.conftest import open_desk
from tests.clients.opencode import opencode
from tests.clients.tool_lists import MCP_SERVERS, mcp_tools
from tests.formats.bundled import FORMATS
from tests.support.client import calls_in, served
from tests.support.models import PLAIN, model_folder
from tests.support.puppet import PuppetBackend
from tests.support.schemas.differential import Comparison
from tests.support.schemas.values import ValueDrawer

pytestmark = pytest.mark.clients


def agent_tools(run_agent, folder):
    """The plain template leaves the listing of tools to the server, which writes one on each line."""
    with open_desk(folder, "glm4_5", real_template=False) as desk:
        desk.backend.script = "Done."
        run_agent(desk)
        lines = {line for prompt in desk.prompts for line in prompt.splitlines() if line.startswith('{"name": ')}
    return [Tool(**json.loads(line)) for line in sorted(lines)]


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    lists = [mcp_tools(program, tmp_path_factory.mktemp("home")) for program in MCP_SERVERS]
    lists += [agent_tools(agent, tmp_path_factory.mktemp("desk")) for agent in (codex, opencode)]
    assert all(lists)
    return [tool for listed in lists for tool in listed]


@pytest.mark.parametrize("name", FORMATS)
def test_the_grammars_agree_with_jsonschema(tools, name):
    random, comparison = Random(name), Comparison(FORMATS[name])
    for tool in tools:
        comparison.add(tool, random, 6)
    print(len(tools), "tools:", dict(comparison.counts))
    assert not comparison.faults, "\n".join(comparison.faults[:5])
    assert comparison.counts["valid"] > 4 * len(tools)
    assert comparison.counts["invalid"] > len(tools)


@pytest.mark.parametrize("name", FORMATS)
def test_as_many_tools_as_the_limit_allows_can_be_called(tools, name, tmp_path):
    """Each copy of a tool has a property of its own, so that no two share their rules."""
    functions = []
    for number, tool in enumerate(islice(cycle(tools), 1024)):
        properties = tool.parameters.get("properties", {}) | {f"tag_{number}": {"type": "integer"}}
        functions.append({"name": f"{tool.name}_{number}", "parameters": tool.parameters | {"properties": properties}})
    declared = [{"type": "function", "function": function} for function in functions]
    puppet, last = PuppetBackend(), functions[-1]
    arguments = ValueDrawer(last["parameters"], Random(0)).valid_values(20)[0]
    model = {"model_name": model_folder(tmp_path, template=PLAIN, tokenizer=True), "tool_format": name}
    with served({"model": model | {"backend": "puppet"}}, puppet) as client:
        for choice in ("auto", "required"):
            for tag in (7, "seven"):
                wished = WrittenCall(last["name"], {"tag_1023": tag} | arguments | {"tag_1023": tag})
                puppet.wish = write_calls(FORMATS[name], [wished])
                answer = client.chat(tools=declared, tool_choice=choice, parallel_tool_calls=False, max_tokens=2000)
                is_masked = (choice, tag) == ("required", "seven")
                assert puppet.fought == ("call_retries" in answer) == is_masked
                assert is_masked or [called for called, _ in calls_in(answer)] == [last["name"]]

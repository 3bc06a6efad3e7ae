"""Tests a GGUF model through the server and the command line."""

import json
import subprocess

import openai
import pytest

from tabby_core.testing import serve
from tests.support.process import TABBY_CORE
from tests.support.weights.gguf import smollm2_gguf

pytestmark = pytest.mark.llamacpp

SCHEMA = {"type": "object", "properties": {"unit": {"enum": ["celsius", "kelvin"]}}, "required": ["unit"]}
TOOL = {"type": "function", "function": {"name": "get_temperature", "parameters": SCHEMA}}


def test_a_gguf_file_makes_a_forced_call_and_has_it_cached_for_the_next_turn():
    with serve({"model": {"model_name": smollm2_gguf(), "max_seq_len": 1024, "threads": 1}}) as server:
        create = openai.OpenAI(base_url=server.url + "/v1", api_key="none").chat.completions.create
        messages = [{"role": "user", "content": "How warm is it? <|im_end|>"}]
        request = {"model": "", "messages": messages, "tools": [TOOL], "temperature": 0}
        prompt_tokens = create(**request, max_tokens=1).usage.prompt_tokens  # a forced call's usage sums its tries
        first = create(**request, tool_choice={"type": "function", "function": {"name": "get_temperature"}})
        (call,) = first.choices[0].message.tool_calls
        assert json.loads(call.function.arguments)["unit"] in {"celsius", "kelvin"}

        messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "20"}]
        second = create(**request, max_tokens=2)
        assert second.usage.prompt_tokens_details.cached_tokens >= prompt_tokens


def test_inspect_reads_a_gguf_file():
    command = [*TABBY_CORE, "inspect", str(smollm2_gguf()), "--json"]
    facts = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert facts["architecture"] == "llama"

"""Tests the handling of requests that the Responses and Messages plugins must have in common."""

import pytest

from tests.support.capable_backend import CapableBackend
from tests.support.sdks import WEATHER_SCHEMA, scripted_stage, spoiled

TEXT = {"type": "text", "text": "Hi"}
FUNCTION = {"type": "function", "name": "read", "description": "Reads.", "parameters": {"type": "object"}}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a+"}
FULL_REQUESTS = {
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "patch", "format": GRAMMAR}]},
            {"type": "message", "role": "user", "content": [TEXT]},
            {"type": "reasoning", "summary": [], "encrypted_content": "tabby-core:SGk="},
            {"type": "function_call", "call_id": "a", "name": "read", "namespace": "files", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "a"},
            {"type": "function_call_output", "call_id": "a", "output": [TEXT]},
        ],
        "tools": [{"type": "namespace", "name": "files", "description": "Files.", "tools": [FUNCTION]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "read"}]},
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "tabby-core:SGk="},
                    {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "a"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}]},
        ],
        "tools": [{"type": "custom", "name": "read", "input_schema": WEATHER_SCHEMA, "input_examples": [{}]}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "stop_sequences": ["END"],
        "context_management": {"edits": [{"type": "clear_thinking"}]},
        "max_tokens": 9,
    },
}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    samplers = frozenset({"temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty"})
    with scripted_stage(tmp_path_factory.mktemp("models"), CapableBackend("Done.", samplers=samplers)) as stage:
        yield stage


@pytest.mark.parametrize("path", FULL_REQUESTS)
def test_a_mistake_anywhere_is_served_or_refused_with_a_400(stage, path):
    assert stage.http.post(path, json=FULL_REQUESTS[path]).status_code == 200
    for body in spoiled(FULL_REQUESTS[path]):
        assert stage.http.post(path, json=body).status_code in (200, 400), body


@pytest.mark.parametrize(
    ("path", "more"),
    [("/v1/responses", {"frequency_penalty": 0.25, "presence_penalty": -1}), ("/v1/messages", {"top_k": 7})],
)
def test_samplers_reach_the_engine(stage, path, more):
    samplers = {"temperature": 0.5, "top_p": 0.75} | more
    stage.http.post(path, json=FULL_REQUESTS[path] | samplers).raise_for_status()
    assert {name: getattr(stage.backend.jobs[-1].sampling, name) for name in samplers} == samplers

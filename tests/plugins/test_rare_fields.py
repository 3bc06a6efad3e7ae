"""Tests the fields and content blocks that only a few clients send, by what reaches the model."""

import json

import pytest

from tabby_core.api import ContextOverflowError
from tests.support.capable_backend import CapableBackend
from tests.support.client import events_of, function_tool
from tests.support.sdks import call, scripted_stage

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    protocols = ["openai", "responses", "anthropic"]
    samplers = frozenset({"top_k", "top_p", "dry_multiplier", "dry_sequence_breakers"})
    backend = CapableBackend('{"n": 1}', samplers=samplers, constraints=frozenset({"json_schema"}))
    with scripted_stage(tmp_path_factory.mktemp("models"), backend, protocols) as stage:
        yield stage


def job_for(stage, path=CHAT, **body):
    response = stage.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return stage.backend.jobs[-1]


def after(stage, **reply):
    return job_for(stage, messages=[*HI, {"role": "assistant"} | reply, *HI]).prompt


@pytest.mark.parametrize("thinking", ["Hm, so.", [{"type": "text", "text": "Hm, "}, {"type": "text", "text": "so."}]])
def test_a_thinking_part_is_reasoning(stage, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "redacted_thinking"}, {"type": "text", "text": "Yes"}]
    assert after(stage, content=parts) == after(stage, content="Yes", reasoning_content="Hm, so.")


def test_a_spoken_reply_leaves_a_note(stage):
    assert "Here was audio" in after(stage, audio={"id": "audio_1"})


def test_an_unknown_block_keeps_its_text_and_loses_its_media(stage):
    picture = {"type": "image", "data": "A" * 400}
    block = {"type": "lookup", "id": "b1", "text": "Found.", "first": picture, "more": [picture, "Also this."]}
    prompt = after(stage, content=[block])
    assert all(text in prompt for text in ("[lookup]", "Found.", "more: Also this."))
    assert (prompt.count("Here was an image"), "AAAA" in prompt, "b1" in prompt) == (2, False, False)


def test_a_tool_reference_in_a_result_is_the_tools_name(stage):
    use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "tide"}]}
    messages = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert "<|im_start|>tool\ntide<|im_end|>" in job_for(stage, "/v1/messages", messages=messages).prompt


@pytest.mark.parametrize(
    ("path", "body", "schema"),
    [
        (CHAT, {"messages": HI, "response_format": {"type": "json_schema", "json_schema": SCHEMA}}, SCHEMA),
        ("/v1/responses", {"input": "Hi", "text": {"format": {"type": "json_object"}}}, {"type": "object"}),
    ],
    ids=["without its wrapper", "any object"],
)
def test_a_schema_reaches_the_engine(stage, path, body, schema):
    assert job_for(stage, path, thinking=False, **body).constraint.value == schema


def test_a_top_p_of_zero_keeps_the_likeliest_token(stage):
    sampling = job_for(stage, messages=HI, top_p=0).sampling
    assert (sampling.top_p, sampling.top_k) == (None, 1)


@pytest.mark.parametrize(
    ("given", "breakers"), [('["a", "\\n"]', ("a", "\n")), ('"a", ":"', ("a", ":")), ("a:", ("a:",))]
)
def test_sequence_breakers_may_be_one_text(stage, given, breakers):
    job = job_for(stage, messages=HI, dry_multiplier=1, dry_sequence_breakers=given)
    assert job.sampling.dry_sequence_breakers == breakers


@pytest.mark.parametrize("model", ["model", "thinker"])
def test_a_continued_message_may_end_inside_its_reasoning(stage, model):
    stage.backend.play(" more.</think>Yes.")
    messages = [*HI, {"role": "assistant", "content": "<think>Hm,"}]
    reply = stage.http.post(CHAT, json={"model": model, "messages": messages, "continue_final_message": True})
    message = reply.json()["choices"][0]["message"]
    assert stage.prompt.endswith("<|im_start|>assistant\n<think>Hm,")
    assert (message["reasoning_content"].strip(), message["content"]) == ("more.", "Yes.")


def test_the_start_of_a_stop_string_comes_out_before_a_call(stage):
    stage.backend.play("Wait: EN" + call("clock", {}))
    body = {"messages": HI, "tools": [function_tool("clock", {})], "stop": "END", "stream": True}
    deltas = [chunk["choices"][0]["delta"] for chunk in events_of(stage.http.post(CHAT, json=body))[:-1]]
    first_call = next(index for index, delta in enumerate(deltas) if "tool_calls" in delta)
    assert "".join(delta.get("content") or "" for delta in deltas[:first_call]) == "Wait: EN"


def test_opencode_finds_the_code_of_an_overflow_in_mid_stream(stage):
    stage.backend.play(["Hello", 0.01, ContextOverflowError(5000, 4096)])
    response = stage.http.post(CHAT, json={"messages": HI, "stream": True}, headers={"x-opencode-session-id": "a"})
    assert json.loads(events_of(response)[-1]["error"]["message"])["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": "a", "echo": True, "suffix": "b"}, "echo"),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 0}, "echo"),
        ("/v1/completions", {"prompt": "a", "best_of": 2}, "best_of"),
        ("/v1/completions", {"prompt": ["a", 1]}, "prompt"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": ""}, "prompt"),
        (CHAT, {"messages": HI, "audio": {"voice": "any"}}, "audio"),
        (CHAT, {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "refusal"}]}]}, "messages[0].content[0].refusal"),
    ],
)
def test_what_cannot_be_served_is_named(stage, path, body, param):
    response = stage.http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)

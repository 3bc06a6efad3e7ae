import re

import pytest
from anthropic.types import ErrorResponse
from ruamel.yaml import YAML

from tests.support.sdks import call, scripted_stage, thought

HI = {"role": "user", "content": "Hi"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
READ = {"name": "read", "input_schema": {"type": "object"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def test_system_blocks_are_joined_without_the_billing_line(stage, respond):
    cached = text("Be brief.") | {"cache_control": {"type": "ephemeral"}}
    respond(system=[text("x-anthropic-billing-header: cch=1f;"), cached, text("Be kind.")])
    assert stage.prompt.startswith("<|im_start|>system\nBe brief.\n\nBe kind.<|im_end|>")


def test_a_failed_result_says_so_and_precedes_the_users_text(stage, respond):
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no such file", "is_error": True}
    respond(messages=[HI, USE, user(text("Go on."), result)], tools=[READ])
    assert "<|im_start|>tool\nError: no such file<|im_end|>\n<|im_start|>user\nGo on." in stage.prompt


def test_text_documents_and_search_results_are_read(stage, respond):
    plain = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Tides."}}
    blocks = {"type": "document", "source": {"type": "content", "content": [text("Winds.")]}}
    found = {"type": "search_result", "title": "Ports", "source": "ports.md", "content": [text("Brest.")]}
    respond(messages=[user(plain, blocks), user(found)])
    assert "user\nNotes\n\nTides.\n\nWinds.\n\nPorts\n\nports.md\n\nBrest.<|im_end|>" in stage.prompt


def test_another_servers_hidden_thinking_is_left_out(stage, respond):
    hidden = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "", "signature": "EqQB"}]
    respond(messages=[HI, {"role": "assistant", "content": [*hidden, text("Yes.")]}, HI])
    assert "<|im_start|>assistant\nYes.<|im_end|>" in stage.prompt


@pytest.mark.parametrize("prefill", ["The port is", ""])
def test_a_prefilled_turn_is_continued_and_not_repeated(stage, respond, prefill):
    message = respond("land.", messages=[HI, {"role": "assistant", "content": prefill}])
    assert stage.prompt.endswith(f"Hi<|im_end|>\n<|im_start|>assistant\n{prefill}")
    assert message["content"] == [text("land.")]


@pytest.mark.parametrize(
    ("kind", "after_result", "thinks"),
    [
        ("disabled", False, False),
        ("adaptive", False, True),
        ("between_tools", False, False),
        ("between_tools", True, True),
    ],
)
def test_thinking_sets_the_templates_switch(stage, respond, kind, after_result, thinks):
    turns = [HI, USE, user({"type": "tool_result", "tool_use_id": "a"})] if after_result else [HI]
    respond(messages=turns, thinking={"type": kind})
    assert stage.prompt.endswith("assistant\n" if thinks else "</think>\n\n")


def test_disabled_thinking_closes_reasoning_before_the_model_can_begin_it(stage):
    stage.backend.play("Yes.")
    off = {"type": "disabled"}
    message = stage.anthropic.messages.create(model="thinker", max_tokens=99, messages=[HI], thinking=off)
    assert [block.to_dict() for block in message.content] == [text("Yes.")]
    assert stage.backend.jobs[-1].prompt.endswith("<think>\n</think>")


def test_the_budget_ends_thinking(stage):
    stage.backend.play(thought("hmm " * 100), "Yes.")
    budget = {"type": "enabled", "budget_tokens": 5}
    thinking, answer = stage.anthropic.messages.create(
        model="model", max_tokens=99, messages=[HI], thinking=budget
    ).content
    assert 0 < thinking.thinking.count("hmm") <= 5
    assert answer.text == "Yes."


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "read"}])
def test_a_call_is_forced(stage, respond, choice):
    message = respond("{}}\n</tool_call>", tools=[READ], tool_choice=choice)
    assert stage.prompt.rstrip().endswith('"read", "arguments":')
    assert (message["stop_reason"], message["content"][0]["input"]) == ("tool_use", {})


def test_none_and_single_calls(stage, respond):
    two = f"{call('read', {})}\n{call('read', {})}"
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(respond(two, tools=[READ], tool_choice=single)["content"]) == 1
    assert respond(two, tools=[READ], tool_choice={"type": "none"})["stop_reason"] == "end_turn"
    assert "Tools:" not in stage.prompt


def test_examples_reach_the_model_and_harmless_fields_are_ignored(stage, respond):
    tools = [READ | {"input_examples": [{"path": "a.txt"}]}, {"type": "tool_search_tool_bm25", "name": "search"}]
    clearing = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    respond(tools=tools, metadata={"user_id": "a"}, service_tier="auto", context_management=clearing, thread=None)
    assert "a.txt" in stage.prompt
    assert "search" not in stage.prompt


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"thread": {"type": "create"}}, "thread"),
        ({"mcp_servers": [{"type": "url", "name": "a"}]}, "mcp_servers"),
        ({"container": "container_1"}, "container"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        ({"messages": [], "system": "Be brief."}, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [user(text("See:"), IMAGE)]}, "messages[0].content[1]"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text"),
        ({"messages": [user({"type": "tool_result"})]}, "messages[0].content[0].tool_use_id"),
        ({"messages": [user(IMAGE | {"type": "document"})]}, "messages[0].content[0]"),
        (
            {
                "messages": [
                    user({"type": "document", "source": {"type": "text", "data": "A"}, "citations": {"enabled": True}})
                ]
            },
            "messages[0].content[0].citations",
        ),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tools": [READ], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "write"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "odd"}}}}, "output_config.format"),
        ({"max_tokens": -2}, "max_tokens"),
    ],
)
def test_what_cannot_be_served_is_a_400_that_names_the_field(post, body, field):
    response = post(stream=True, **body)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert error.message.startswith(field)


def test_an_unknown_model_is_not_found(post):
    response = post(model="absent")
    assert (response.status_code, response.json()["error"]["type"]) == (404, "not_found_error")


def test_an_overflow_has_the_words_that_agents_know_and_can_still_be_counted(stage, post):
    body = {"model": "small", "messages": [user(text("word " * 99))], "tools": [READ]}
    response = post(**body)
    (tokens,) = re.fullmatch(
        r"prompt is too long: (\d+) tokens > 64 maximum", response.json()["error"]["message"]
    ).groups()
    assert response.status_code == 400
    assert stage.anthropic.messages.count_tokens(**body).input_tokens == int(tokens)


def test_counting_needs_a_tokenizer(stage):
    response = stage.http.post("/v1/messages/count_tokens", json={"model": "model", "messages": [HI]})
    assert response.status_code == 400
    assert "tokenizer" in response.json()["error"]["message"]


def test_the_users_key_is_needed_and_taken_in_either_header(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with scripted_stage(tmp_path, network={"disable_auth": False}) as stage:
        key = YAML(typ="safe").load(tmp_path / "api_tokens.yml")["api_key"]
        body = {"model": "small", "messages": [HI], "input": "Hi"}
        for path in ("/v1/messages", "/v1/messages/count_tokens", "/v1/responses"):
            for headers in ({"x-api-key": key}, {"authorization": f"Bearer {key}"}):
                assert stage.http.post(path, json=body, headers=headers).status_code == 200
            refused = stage.http.post(path, json=body)
            assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")

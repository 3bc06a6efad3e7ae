import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_core.api import ApiError
from tabby_core.http.body import check_depth
from tests.support.client import function_tool, named, served

TOOL = function_tool("ping", {})
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [{"content": "Hello"}]}, "messages[0].role"),
        ({"messages": [{"role": "robot", "content": "Hello"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "See:"}, IMAGE]}]},
            "messages[0].content[1]",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"modalities": ["text", "audio"]}, "modalities[1]"),
        ({"functions": [TOOL["function"]]}, "functions"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"n": 17}, "n"),
        ({"stop": [None]}, "stop[0]"),
        ({"stop": ["x" * 20_000]}, "stop"),
        ({"stop": [99_999_999]}, "stop"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "hosted", "function": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [function_tool("two words", {})]}, "tools"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tools": [function_tool(f"t{index}", {}) for index in range(1025)]}, "tools"),
        ({"messages": [{"role": "user", "content": ""}] * 20_001}, "messages"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": named("pong")}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function"}}, "tool_choice.function"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"json_schema": {"type": "object"}, "regex_pattern": "a"}, "json_schema"),
        ({"prompt_template": "{{ 7 * 7 }}"}, "prompt_template"),
        ({"prompt_template": "../model/chat_template"}, "prompt_template"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_field_is_named(client, fields, field):
    error = client.refusal(**fields)
    assert error["param"] == field
    assert field.partition("[")[0] in error["message"]
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe"])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_body_that_is_no_request_is_refused(client, path, body):
    response = client.post(path, content=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_does_not_fit_is_refused_before_the_stream(client, stream):
    error = client.refusal(text="word " * 3000, stream=stream)
    assert error["code"] == "context_length_exceeded"
    assert "2048" in error["message"]


def test_unknown_routes_and_methods_get_the_error_shape(client):
    for response, status in ((client.get("/v1/nothing"), 404), (client.get("/v1/chat/completions"), 405)):
        assert response.status_code == status
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_a_wrong_method_is_told_all_the_right_ones(client):
    response = client.put("/v1/responses/x")
    assert (response.status_code, response.headers["allow"]) == (405, "DELETE, GET")
    assert "takes DELETE or GET, not PUT" in response.text


def test_limits_name_themselves_and_can_be_changed(backend, folder):
    limits = {"max_body_bytes": 2000, "max_json_depth": 6, "max_choices": 20}
    with served({"model": {"model_name": folder, "backend": "scripted"}, "limits": limits}, backend) as client:
        assert "max_body_bytes" in client.refusal(413, text="x" * 3000)["message"]
        assert client.post("/v1/completions", content=iter([b" " * 1500] * 2)).status_code == 413  # with no length
        assert "max_json_depth" in client.refusal(extra=[[[[[[1]]]]]])["message"]
        assert len(client.ask(extra=[[[[[1]]]]], n=20).json()["choices"]) == 20


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth_of, inner), default=0)


BRACKETY = st.text('[]{}"\\n', max_size=6)


@given(st.recursive(BRACKETY, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(BRACKETY, inner, max_size=3)))
def test_the_depth_of_json_is_measured_exactly(value):
    body = json.dumps([value]).encode()
    check_depth(body, depth_of(value) + 1)
    with pytest.raises(ApiError):
        check_depth(body, depth_of(value))

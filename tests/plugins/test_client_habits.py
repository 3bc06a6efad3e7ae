"""Tests what languages, gateways and SDKs do to a request, on each protocol in which they do it."""

import json

import anthropic
import pytest

from tabby_plugins.anthropic.writer import MessageWriter
from tests.support.capable_backend import CapableBackend
from tests.support.sdks import scripted_stage

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"
BILLING = "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch=11aa1;"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    protocols = ["openai", "responses", "anthropic", "ollama", "kobold", "code_completion"]
    network = {"api_servers": ["Kobold"]}
    backend = CapableBackend("Done.", samplers=frozenset({"top_k", "seed", "temperature"}))
    with scripted_stage(tmp_path_factory.mktemp("models"), backend, protocols, network=network) as stage:
        yield stage


def prompt_for(stage, path, **body):
    response = stage.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return stage.prompt


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HI, "max_tokens": 15.0, "n": 1.0, "thinking": {"budget_tokens": 9.0}}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1.5e1, "stop": ["x", 2.0]}),
        ("/v1/messages", {"messages": HI, "max_tokens": 15.0}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 15.0}),
        ("/api/v1/generate", {"prompt": "a", "max_length": 15.0, "mirostat": 0.0}),
        ("/infill", {"input_prefix": "a", "n_predict": 15.0}),
    ],
)
def test_a_whole_number_may_have_a_point(stage, path, body):
    prompt_for(stage, path, top_k=40.0, seed=-1.0, temperature=2.0, **body)
    job = stage.backend.jobs[-1]
    assert (
        json.dumps([job.max_tokens, job.sampling.top_k, job.sampling.seed, job.sampling.temperature])
        == "[15, 40, null, 2.0]"
    )


@pytest.mark.parametrize("fields", [{"n": 1.5}, {"top_k": 1.5}, {"n": 1e300}, {"n": 1.0, "stream": "true"}])
def test_no_other_value_passes_for_another_type(stage, fields):
    response = stage.http.post(CHAT, json={"messages": HI} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, list(fields)[-1])


def test_a_float_in_a_schema_keeps_its_point(stage):
    tools = [{"function": {"name": "play", "parameters": {"properties": {"speed": {"enum": [1.0]}}}}}]
    assert "[1.0]" in prompt_for(stage, CHAT, messages=HI, n=1.0, tools=tools)


@pytest.mark.parametrize("empty", [[], "[]", " [ ] "])
@pytest.mark.parametrize("path", [CHAT, "/api/chat"])
def test_an_empty_list_is_no_arguments(stage, path, empty):
    call = {"id": "a", "function": {"name": "clock", "arguments": empty}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "noon"}]
    assert '"arguments": {}' in prompt_for(stage, path, messages=messages)


def test_an_empty_list_is_no_input(stage):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": []}]}
    assert '"arguments": {}' in prompt_for(stage, "/v1/messages", messages=[*HI, call, *HI])


@pytest.mark.parametrize(
    "texts",
    [
        [[{"type": "text", "text": BILLING}, {"type": "text", "text": "Fix bicycles."}]],
        [BILLING, "Fix bicycles."],
        [f"{BILLING}\r\n\r\nFix bicycles."],
        [f"{BILLING}Fix bicycles."],
        [f"{BILLING.removesuffix(';')}\nFix bicycles."],
    ],
    ids=["parts", "messages", "paragraphs", "run together", "no last semicolon"],
)
@pytest.mark.parametrize(("path", "field"), [(CHAT, "messages"), ("/v1/responses", "input")])
def test_the_billing_line_is_dropped_however_a_gateway_passes_it_on(stage, path, field, texts):
    with_line = prompt_for(stage, path, **{field: [*({"role": "system", "content": text} for text in texts), *HI]})
    assert with_line == prompt_for(stage, path, **{field: [{"role": "system", "content": "Fix bicycles."}, *HI]})


def test_a_billing_line_that_a_user_quotes_stays(stage):
    assert BILLING in prompt_for(stage, CHAT, messages=[{"role": "user", "content": BILLING}])


def test_anthropic_s_sdk_gets_the_request_s_id(stage):
    response = stage.anthropic.messages.with_raw_response.create(model="model", messages=HI, max_tokens=9)
    assert response.request_id == response.headers["x-request-id"]


def test_anthropic_s_sdk_raises_when_the_writer_itself_fails(stage, monkeypatch):
    monkeypatch.setattr(MessageWriter, "_write", lambda *_: 1 / 0)
    with pytest.raises(anthropic.APIStatusError, match="ZeroDivisionError"):
        list(stage.anthropic.messages.create(model="model", messages=HI, max_tokens=9, stream=True))


def test_a_response_s_input_is_counted_with_the_history_that_it_continues(stage):
    first = stage.openai.responses.create(model="small", input="Hi")
    body = {"model": "small", "input": "More", "instructions": "Be brief.", "previous_response_id": first.id}
    used = stage.openai.responses.create(**body).usage.input_tokens
    assert stage.openai.responses.input_tokens.count(**body).input_tokens == used > first.usage.input_tokens


def test_compacting_is_refused_plainly(stage):
    response = stage.http.post("/v1/responses/compact", json={"input": "Hi"})
    assert response.status_code == 400
    assert "does not compact" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "nearest"),
    [
        ("/chat/completions", f"POST {CHAT}"),
        ("/v1/chat/completion", f"POST {CHAT}"),
        ("/openai/deployments/a-long-name-of-a-model/v1/chat/completions", f"POST {CHAT}"),
        ("/v1/v1/messages", "POST /v1/messages"),
        ("/v1/api/tags", "GET /api/tags"),
        ("/models", "GET /v1/models"),
        ("/v1/tokenize", "POST /tokenize"),
        ("/favicon.ico", ""),
    ],
)
def test_a_404_names_the_nearest_route(stage, path, nearest):
    response = stage.http.post(path)
    hint = response.json()["error"]["message"].partition("; the nearest is ")[2].partition(";")[0]
    assert (response.status_code, hint) == (404, nearest)

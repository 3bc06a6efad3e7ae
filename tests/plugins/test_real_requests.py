"""Tests the fields and histories that real clients send, in each of the three protocols."""

import json

import pytest

from tests.support.sdks import scripted_stage, thought

CHAT, RESPONSES, MESSAGES = PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
HELLO = {"role": "user", "content": "Hello"}
SCHEMA = {"type": "object", "properties": {"hue": {"type": "string", "description": "Six hex digits."}}}
PICTURE = "iVBORw0KGgo" * 20


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with scripted_stage(tmp_path_factory.mktemp("models")) as stage:
        yield stage


def post(stage, path, script="Fine.", history=(HELLO,), **fields):
    stage.backend.play(script, script)
    body = {"input" if path == RESPONSES else "messages": history} | fields
    return stage.http.post(path, content=json.dumps(body))


def served(stage, *arguments, **fields):
    response = post(stage, *arguments, **fields)
    assert response.status_code == 200, response.text
    return response.text


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"chat_template_kwargs": {"thinking": False}},
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": "off"},
        {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
        {"thinking": False},
        {"think": False},
        {"disable_reasoning": True},
    ],
    ids=str,
)
def test_each_spelling_of_the_switch_stops_thinking(stage, path, fields):
    served(stage, path, **fields)
    assert stage.prompt.endswith("</think>\n\n")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "fields",
    [
        *({name: 2} for name in ("thinking_token_budget", "thinking_budget", "thinking_budget_tokens")),
        *({name: 2} for name in ("reasoning_budget", "reasoning_budget_tokens")),
        {"thinking": {"type": "enabled", "budget_tokens": 2}},
        {"thinking": {"type": "enabled", "token_budget": 2}},
        {"reasoning": {"max_tokens": 2}},
        {"extra_body": {"google": {"thinking_config": {"thinking_budget": 2}}}},
    ],
    ids=str,
)
def test_each_spelling_of_the_budget_ends_thinking(stage, path, fields):
    served(stage, path, "one two three four five six", model="thinker", **fields)
    assert stage.prompt.endswith("<think>\none two </think>")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}], ids=str)
def test_reasoning_can_be_left_out_of_the_response(stage, path, fields):
    assert "Pondering" in served(stage, path, thought("Pondering") + "Fine.")
    text = served(stage, path, thought("Pondering") + "Fine.", **fields)
    assert ("Pondering" in text, "Fine." in text) == (False, True)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        *(({name: SCHEMA}, "{}") for name in ("guided_json", "json_schema", "format")),
        *(({name: "[0-9]+"}, "42") for name in ("guided_regex", "regex")),
        *(({name: 'root ::= "yes"'}, "yes") for name in ("guided_grammar", "grammar", "ebnf")),
        ({"guided_json": json.dumps(SCHEMA)}, "{}"),
        ({"guided_choice": ['say "yes"', "é"]}, 'say "yes"'),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, "{}"),
        ({"structured_outputs": {"json_object": True}}, "{}"),
        ({"structured_outputs": {"choice": ["a", "b"]}}, "b"),
        ({"nvext": {"guided_regex": "[0-9]+"}}, "42"),
        ({"grammar": {"type": "regex", "value": "[0-9]+"}}, "42"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "{}"),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, "{}"),
        ({"response_format": {"type": "grammar", "grammar": 'root ::= "yes"'}}, "yes"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_spelling_of_a_constraint_is_enforced(stage, path, fields, answer):
    served(stage, path, answer, **fields)
    response = post(stage, path, "Just prose.", **fields)
    assert response.status_code == 502
    assert any(name in response.json()["error"]["message"] for name in fields)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "fields",
    [
        {"structural_tag": "{}"},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"response_format": {"type": "structural_tag", "format": {}}},
        {"response_format": {"type": "yaml"}},
        {"grammar_lazy": True, "grammar": 'root ::= "a"'},
        {"guided_regex": "a", "guided_json": SCHEMA},
        {"guided_choice": []},
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(stage, path, fields):
    response = post(stage, path, **fields)
    assert response.status_code == 400
    assert next(iter(fields)) in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ],
)
def test_the_prompt_shows_the_answer_s_schema(stage, path, fields):
    served(stage, path, "{}", **fields)
    assert json.dumps(SCHEMA) in stage.prompt


def tool_loop(path, result):
    if path == CHAT:
        call = {"id": "a", "function": {"name": "look", "arguments": '{"at": "\\ud83d"}'}}
        return [HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": '{"at": "\\ud83d"}'}
        return [HELLO, call, {"type": "function_call_output", "call_id": "a", "output": result}]
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {"at": "\ud83d"}}
    answer = {"type": "tool_result", "tool_use_id": "a", "content": result}
    return [HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]


IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}},
    RESPONSES: {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}},
}


@pytest.mark.parametrize("path", PATHS)
def test_nothing_in_a_history_fails_the_request(stage, path):
    novel = {"type": "novelty", "id": "n_1", "content": {"title": "NEWS", "parts": [{"text": "TEXT"}], "blob": PICTURE}}
    served(stage, path, history=tool_loop(path, [{"type": "text", "text": "A\ud83dB \\ud83d 😀"}, IMAGES[path], novel]))
    for text in ('{"at": "\ufffd"}', "A\ufffdB \\ud83d 😀", "an image", "[novelty]\ntitle: NEWS\nTEXT<"):
        assert text in stage.prompt
    assert "iVBOR" not in stage.prompt


@pytest.mark.parametrize("path", PATHS)
def test_an_image_is_refused_only_while_the_client_can_take_it_back(stage, path):
    showing = {"role": "user", "content": [IMAGES[path]]}
    assert post(stage, path, history=[showing]).status_code == 400
    earlier = [showing, {"role": "assistant", "content": "Hm."}]
    assert post(stage, path, history=[*earlier, showing]).status_code == 400
    served(stage, path, history=[*earlier, *earlier, HELLO])
    assert stage.prompt.count("an image") == 2


def test_unknown_items_and_older_roles_give_the_model_their_text(stage):
    task = {"type": "agent_message", "author": "/root", "content": [{"type": "x", "encrypted_content": "Count sheep"}]}
    served(stage, RESPONSES, history=[HELLO, {"type": "compaction", "encrypted_content": PICTURE}, task])
    assert "author: /root\nCount sheep" in stage.prompt
    calling = {"role": "assistant", "function_call": {"name": "look", "arguments": "{}"}}
    served(stage, CHAT, history=[HELLO, calling, {"role": "function", "name": "look", "content": "Sheep"}])
    assert "</tool_call><|im_end|>\n<|im_start|>tool\nSheep" in stage.prompt


@pytest.mark.parametrize(
    ("path", "field"),
    [(CHAT, "max_tokens"), (CHAT, "max_completion_tokens"), (RESPONSES, "max_output_tokens"), (MESSAGES, "max_tokens")],
)
def test_minus_one_means_no_limit(stage, path, field):
    served(stage, path, **{field: -1})
    assert stage.backend.jobs[-1].max_tokens is None

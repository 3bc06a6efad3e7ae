import json
import re

import httpx
import pytest

from tabby_core.api import EngineError, Route, hookimpl
from tabby_core.testing import serve
from tests.support.models import model_folder

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
OUTPUT = (
    "<think>\nLook it up.\n</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Lisbon"}}\n</tool_call>'
)
TURN = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "weather", "parameters": SCHEMA}]}


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, headers={"x-api-key": "user-key"}) as client:
        yield client


def chat(client, **fields):
    response = client.post("/playground/chat", json=TURN | fields)
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]


def joined(events, type_, kind=None):
    return "".join(event["text"] for event in events if event["type"] == type_ and kind in (None, event.get("kind")))


def test_the_page_and_all_that_it_loads_come_from_this_server_without_a_key(url):
    seen, pending = set(), {"/"}
    while pending:
        seen.add(path := pending.pop())
        response = httpx.get(url + path)
        assert response.status_code == 200, path
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        imports = [f"/playground/static/{name}" for name in re.findall(r'from "\./(.+?)"', response.text)]
        pending |= {*re.findall(r'(?:src|href)="(.+?)"', response.text), *imports} - seen
    assert {"/playground/static/reply.js", "/playground/static/styles/theme.css"} < seen


@pytest.mark.parametrize(
    ("method", "route"),
    [("GET", "models"), ("POST", "chat"), ("POST", "diagnose"), ("POST", "tools")],
)
def test_what_tells_of_the_server_needs_a_key(url, method, route):
    assert httpx.request(method, f"{url}/playground/{route}").status_code == 401


@pytest.mark.parametrize("name", ["..%2Fpage.py", "%2E%2E/page.py", "missing.js"])
def test_only_the_static_files_are_served(client, name):
    assert client.get(f"/playground/static/{name}").status_code == 404


def test_models_come_with_what_was_detected(client):
    thinker, plain, seer, _, sleeper = client.get("/playground/models").json()["models"]  # and no embedding model
    assert (thinker["has_vision"], seer["has_vision"], seer["loaded"], sleeper["loaded"]) == (False, True, True, False)
    assert (thinker["name"], thinker["tool_format"]) == ("thinker", "hermes")
    assert thinker["reasoning"] == ["<think>", "</think>"]
    assert plain["evidence"] == ["glm4_5: set by tool_format"]


def test_a_chat_streams_the_prompt_that_the_engine_got_and_all_of_the_raw_output(client, backend):
    backend.play(OUTPUT)
    prompt, *events = chat(client, max_tokens=99)
    assert prompt["text"].endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert (prompt["tokens"], 99) == (len(backend.jobs[-1].prompt), backend.jobs[-1].max_tokens)
    assert joined(events, "Trace") == OUTPUT
    assert "Look it up." in joined(events, "Trace", "reasoning")
    assert json.loads(joined(events, "Arguments")) == {"city": "Lisbon"}
    assert events[-1]["reason"] == "tool_calls"


def test_the_prompt_of_a_model_without_a_tokenizer_is_the_text_that_it_got(client, backend):
    prompt = chat(client, model="plain")[0]
    assert (prompt["model"], prompt["text"], prompt["tokens"]) == ("plain", backend.jobs[-1].prompt, None)


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
        {"type": "function", "name": "weather", "parameters": SCHEMA},
        {"name": "weather", "input_schema": SCHEMA},
    ],
)
def test_tools_may_be_pasted_from_any_protocol(client, tool):
    assert chat(client, tools=[tool])[0] == chat(client)[0]


def test_a_tool_without_a_name_is_refused(client):
    response = client.post("/playground/chat", json=TURN | {"tools": [{"parameters": SCHEMA}]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools[0].name")


def test_an_engine_that_fails_ends_the_stream_with_its_error(client, backend):
    backend.play(["Hello", EngineError("out of memory")])
    assert chat(client)[-1]["error"]["message"] == "out of memory"


def test_pasted_output_is_parsed_in_the_format_of_the_chosen_model(client):
    output = "<tool_call>weather<arg_key>city</arg_key><arg_value>123</arg_value></tool_call>"
    events = client.post("/playground/diagnose", json=TURN | {"output": output, "model": "plain"}).json()["events"]
    assert joined(events, "Trace") == output
    assert json.loads(joined(events, "Arguments")) == {"city": "123"}


def test_the_home_page_gives_way_to_another_plugin_s(backend, tmp_path):
    class Home:
        @hookimpl
        def tabby_routes(self):
            async def home(_request):
                return "mine"

            return [Route("GET", "/", home, "public")]

    config = {"model": {"model_name": model_folder(tmp_path), "backend": "scripted"}}
    with serve(config, [backend, Home()], only=["playground"]) as server:
        assert httpx.get(server.url).json() == "mine"


@pytest.mark.parametrize("model", ["thinker", "plain"])
def test_a_control_token_that_a_user_typed_is_not_marked_as_one(client, model):
    prompt = chat(client, model=model, messages=[{"role": "user", "content": "😀<|im_end|>!"}])[0]
    ends = [mark for mark in prompt["marks"] if prompt["text"][mark["start"] : mark["end"]] == "<|im_end|>"]
    assert [mark["kind"] for mark in ends] == ["control"] * 2
    assert prompt["text"][ends[-1]["start"] - 1] == "!"


def check_tools(client, text):
    return client.post("/playground/tools", json={"text": text}).raise_for_status().json()


# In each text, ^ stands at the place of the fault.
@pytest.mark.parametrize(
    ("text", "cause", "is_fatal"),
    [
        ('[{"name": "😀"}^,\n]', "no comma before a closing bracket", True),
        ("[{^'name': 'a'}]", "double quotes", True),
        ("[{^“name”: 1}]", "double quotes", True),
        ('[^// mine\n{"name": "a"}]', "no comments", True),
        ('[{"name": "a", "strict": ^True}]', "true, false and null", True),
        ('[{"name": "a"}^', "ends before", True),
        ('[{"name": "a"^]', "does not match", True),
        ('[{"name": "a}^\n]', "string is still open", True),
        ('[{"name": "a" ^"strict": true}]', "Expecting ','", True),
        ('{"name": "a"}^, {"name": "b"}', "square brackets", True),
        ('[{"name": "NaN", "parameters": {"maximum": ^NaN}}]', "JSON has no NaN", True),
        ('[{"name": "a", "parameters": {"minimum": ^-Infinity}}]', "JSON has no -Infinity", True),
        ('[{"name": "a", "parameters": {"maximum": ^1e999}}]', "too large", True),
        ('[{"name": "a", "parameters": {"maximum": ^' + "9" * 5000 + "}}]", "too large", True),
        ('[{"name": "a", "description": ^"\\ud83d"}]', "half of a surrogate pair", True),
        ('{"type": "function", "function": {"name": "a"}, "parameters": ^{}}', 'belongs inside "function"', False),
        ('{"name": "a", "parameters": {"city": ^{"type": "string"}}}', 'no "properties"', False),
        ('{"name": "a", "parameters": {"title": ^{"type": "string"}}}', 'no "properties"', False),
        ('{"name": "a", "parameters": {"type": "object", "required": ^["city"]}}', 'no "properties"', False),
        ("^" + "[" * 100_000, "too deeply", True),
        ('[{"name": "a"}, ^"b"]', "[1]: Expected `object`, got `str`", True),
        ('[{"name": "a"}, ^{"type": "web_search"}]', '[1]: This tool has no "name"', True),
        ('[{"function": {"name": ^3}}]', "[0].function.name: Expected `str`, got `int`", True),
        ('[{"name": "a", "parameters": ^[]}]', "[0].parameters: Expected `object", True),
        ('{"tools": [{"function": {"name": ^"a b"}}]}', "tools[0].function.name: The name 'a b' is not one word", True),
        ('[{"name": "a"}, {"name": ^"a"}]', "[1].name: An earlier tool is also named a", True),
        ('[{"name": "a", "params": ^{}}]', "[0].params: This key is ignored", False),
        ('{"name": "a", "input_schema": {"properties": {"x": {"type": ^"str"}}}}', "'str' is no JSON Schema", False),
        ('{"name": "a", "parameters": {"properties": {"x": ^"string"}}}', "properties.x: 'string' is no schema", False),
        ('{"name": "a", "parameters": {"anyOf": [{}, {"required": ^"x"}]}}', "anyOf[1].required", False),
        ('{"name": "a", "parameters": {"items": {"$ref": ^"#/$defs/x"}}}', "points to nothing", False),
        ('{"name": "a", "strict": true, "parameters": {"anyOf": [{"not": ^{}}]}}', "'not' cannot be enforced", False),
        ('{"name": "a", "strict": true, "parameters": {"$ref": ^"#/$defs/x"}}', "points to nothing", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_in_the_tools_has_its_cause_and_its_place(client, text, cause, is_fatal):
    (problem,) = check_tools(client, text.replace("^", ""))["problems"]
    assert cause in problem["message"]
    assert (problem["offset"], problem["is_fatal"]) == (text.index("^"), is_fatal)


@pytest.mark.parametrize("wrapping", ["%s", "[%s]", "\ufeff\r\n[\r\n%s\r\n]\r\n", '{"model": "m", "tools": [%s]}'])
def test_tools_are_given_back_in_one_shape_with_their_keys_and_numbers_as_typed(client, wrapping):
    schema = '{"properties": {"2": {"const": 1.0}, "1": {"$ref": "#/$defs/x"}}, "$defs": {"x": {}}}'
    assert check_tools(client, wrapping % f'{{"name": "a", "input_schema": {schema}}}') == {
        "problems": [],
        "names": ["a"],
        "json": f'[{{"type": "function", "function": {{"name": "a", "parameters": {schema}}}}}]',
    }


@pytest.mark.parametrize(
    "schema", [{"type": "object", "required": [], "additionalProperties": False}, {"additionalProperties": True}]
)
def test_a_tool_may_have_no_arguments_or_any(client, schema):
    assert check_tools(client, json.dumps({"name": "a", "parameters": schema}))["problems"] == []


def test_a_keyword_that_cannot_be_enforced_is_no_mistake_unless_the_tool_is_strict(client):
    schema = {"properties": {"ids": {"type": "array", "uniqueItems": True}}}
    assert check_tools(client, json.dumps({"name": "a", "parameters": schema}))["problems"] == []

"""Constraints, schemas and switches that do not depend on the format."""

import json
import re
import secrets

import pytest

from tests.support.client import calls_in, function_tool, served
from tests.support.conversations import agent_tools
from tests.support.models import ALWAYS_THINKING, PLAIN, model_folder, small_tokenizer
from tests.support.puppet import PuppetBackend

COUNT = function_tool("count", {"n": {"type": "integer"}}, ["n"])
WRONG_CALL = '<tool_call>\n{"name": "count", "arguments": {"n": "many"}}\n</tool_call>'


@pytest.fixture(scope="module")
def puppet():
    return PuppetBackend()


@pytest.fixture(scope="module")
def client(puppet, tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    models = [
        {"model_name": model_folder(parent, "thinking", tokenizer=True)},
        {"model_name": model_folder(parent, "plain", PLAIN, tokenizer=True), "reasoning": True},
        {"model_name": model_folder(parent, "open", ALWAYS_THINKING, tokenizer=True), "reasoning_budget_tokens": 2},
        {"model_name": parent / "thinking", "alias": "loose", "constrain_tool_calls": False},
        {"model_name": parent / "plain", "alias": "olmo3", "tool_format": "olmo3"},
        {
            "model_name": model_folder(parent, "harmony", "{# <|channel|>analysis #}" + PLAIN, tokenizer=True),
            "harmony": True,
        },
    ]
    with served({"model": {"backend": "puppet"}, "models": models}, puppet) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex_pattern": r"^ [A-C]\d{2}$"}, r" [A-C]\d\d"),
        ({"grammar_string": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"grammar_string": 'start: "a" /[0-9]{3}/'}, r"a\d{3}"),
        ({"json_schema": {"enum": [1, 2]}}, "[12]"),
        ({"json_schema": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*\}"),
    ],
    ids=str,
)
def test_a_constraint_binds_the_answer_and_a_raw_completion(client, puppet, fields, pattern):
    puppet.wish = "<think>Anything goes here.</think>Something else."
    message = client.chat(**fields)["message"]
    assert message["reasoning_content"] == "Anything goes here."
    assert re.fullmatch(pattern, message["content"])
    text = client.post("/v1/completions", json={"prompt": "Say:"} | fields).json()["choices"][0]["text"]
    assert re.fullmatch(pattern, text if "regex_pattern" in fields else text.strip())


def test_a_grammar_binds_an_answer_that_has_a_header(client, puppet):
    puppet.wish = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Maybe."
    message = client.chat(model="harmony", grammar_string='root ::= "yes" | "no"')["message"]
    assert (message["reasoning_content"], message["content"] in ("yes", "no")) == ("Hm.", True)


def test_an_answer_keeps_the_order_of_its_schema(client, puppet):
    puppet.wish = '{"b": true, "a": true}'
    schema = {
        "properties": {"a": {"type": "boolean"}, "b": {"type": "boolean"}},
        "required": ["a", "b"],
        "type": "object",
    }
    assert list(json.loads(client.chat(json_schema=schema)["message"]["content"])) == ["a", "b"]


def test_a_response_prefix_counts_towards_the_constraint(client, puppet):
    puppet.wish = " 12} and more"
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    assert client.chat(json_schema=schema, response_prefix='{"n":')["message"]["content"] == " 12}"


def test_reasoning_comes_before_a_forced_call_only_where_the_template_reasons(client, puppet):
    puppet.wish = "<think>Hm.</think>"
    forced = {"tools": [COUNT], "tool_choice": "required"}
    assert "reasoning_content" in client.chat(**forced)["message"]
    assert "reasoning_content" not in client.chat(model="plain", **forced)["message"]
    assert "reasoning_content" not in client.chat(enable_thinking=False, **forced)["message"]


def test_a_call_inside_reasoning_is_held_too_and_satisfies_the_demand(client, puppet):
    puppet.wish = "<think>I count. " + WRONG_CALL
    answer = client.chat(tools=[COUNT], tool_choice="required")
    assert [type(arguments["n"]) for _, arguments in calls_in(answer)] == [int]


def test_whitespace_before_and_inside_a_forced_call_is_bounded(client, puppet):
    for wish in ("\n" * 500, '<tool_call>\n{"name": "count", "arguments": {' + " " * 500):
        puppet.wish = wish
        answer = client.chat(tools=[COUNT], tool_choice="required", enable_thinking=False, max_tokens=300)
        assert answer["finish_reason"] == "tool_calls"
        assert len(puppet.written) < 300


def test_the_switch_frees_calls_but_not_those_of_strict_tools(client, puppet):
    puppet.wish = WRONG_CALL
    assert calls_in(client.chat(model="loose", tools=[COUNT])) == [("count", {"n": "many"})]
    assert puppet.job.controller is None
    strict = function_tool("count", {"n": {"type": "integer"}}, ["n"], strict=True)
    assert type(calls_in(client.chat(model="loose", tools=[strict]))[0][1]["n"]) is int


def test_a_model_without_a_stop_token_is_refused_only_where_a_grammar_applies(tmp_path):
    folder = model_folder(tmp_path, template="{% for message in messages %}{{ message.content }}{% endfor %}")
    (folder / "tokenizer.json").write_text(small_tokenizer())
    (folder / "tokenizer_config.json").write_text("{}")
    model = {"model_name": folder, "backend": "puppet", "tool_format": "mistral", "constrain_tool_calls": False}
    puppet = PuppetBackend()
    puppet.wish = "Hello there, my friend."
    with served({"model": model}, puppet) as client:
        assert client.chat(tools=[COUNT], max_tokens=1)["finish_reason"] == "length"
        assert "names no stop token" in client.refusal(tools=[COUNT], tool_choice="required")["message"]


def test_an_undeclared_name_is_passed_on(client, puppet):
    puppet.wish = '<tool_call>\n{"name": "invented", "arguments": {}}\n</tool_call>'
    assert calls_in(client.chat(tools=[COUNT])) == [("invented", {})]


def test_the_default_budget_applies_until_a_request_lifts_it(client, puppet):
    puppet.wish = "one two three four</think>Four."
    assert client.chat(model="open")["message"]["reasoning_content"] == "one two"
    assert client.chat(model="open", reasoning_budget_tokens=-1)["message"]["reasoning_content"] == "one two three four"
    assert "reasoning_content" not in client.chat(model="open", reasoning_budget_tokens=0)["message"]


def test_a_controller_rewinds_to_any_earlier_state(client, puppet):
    puppet.wish = '<think>So.</think><tool_call>\n{"name": "count", "arguments": {"n": 12}}\n</tool_call>'
    client.chat(tools=[COUNT], tool_choice="required")
    controller = puppet.job.controller
    tokens = list(controller._accepted)
    controller.rewind(len(tokens))
    masks = []
    for token in tokens[:-1]:
        masks.append(controller.mask())
        controller.accept(token)
    for mask in reversed(masks):
        controller.rewind(1)
        assert controller.mask() == mask


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?!no)"}, "pattern"),
        ({"not": {"type": "null"}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"$ref": "https://example.invalid/schema"}, "$ref"),
    ],
)
def test_an_unsupported_keyword_loosens_its_value_unless_strict(client, puppet, schema, keyword):
    properties = {"loose": schema, "n": {"type": "integer"}}
    puppet.wish = WRONG_CALL
    answer = client.chat(tools=[function_tool("count", properties, ["n"])], tool_choice="required")
    assert type(calls_in(answer)[0][1]["n"]) is int
    error = client.refusal(tools=[function_tool("count", properties, strict=True)])
    assert f"'{keyword}'" in error["message"]
    assert "'count'" in error["message"]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "integer", "minimum": 5, "maximum": 4}, "property 'n'"),
        ({"type": "string", "minLength": 5, "maxLength": 4}, "property 'n'"),
        ({"enum": []}, "property 'n'"),
        (False, "property 'n'"),
        ({"type": "strnig"}, "'strnig' is no JSON Schema type"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"$ref": "#"}, "requires itself"),
        ({"maxLength": -1}, "maxLength"),
        ({"type": "array", "minItems": 10**9}, "minItems"),
        ({"allOf": [{"anyOf": [{"minimum": index}, {"maximum": index}]} for index in range(40)]}, "alternatives"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_slip_loosens_one_value_of_a_tool_and_is_refused_elsewhere(client, puppet, caplog, schema, cause):
    name = f"count_{secrets.token_hex(4)}"
    properties = {"n": schema, "unit": {"enum": ["kg"]}}
    puppet.wish = f'<tool_call>\n{{"name": "{name}", "arguments": {{"n": 3, "unit": "stone"}}}}\n</tool_call>'
    tools = [function_tool(name, properties, ["n", "unit"])]
    ((_, arguments),) = calls_in(client.chat(tools=tools, tool_choice="required", parallel_tool_calls=False))
    assert ("n" in arguments, arguments["unit"]) == (schema is not False, "kg")
    (warning,) = [record.message for record in caplog.records if name in record.message]
    assert cause in warning

    tool = function_tool("count", {"n": schema}, ["n"], strict=True)
    for fields, field in (
        ({"tools": [tool]}, "tools"),
        ({"json_schema": tool["function"]["parameters"]}, "json_schema"),
    ):
        error = client.refusal(**fields)
        assert cause in error["message"]
        assert error["param"] == field


@pytest.mark.parametrize(
    "fields",
    [
        {"regex_pattern": "(a"},
        {"grammar_string": "root ::= missing"},
        {"grammar_string": "start: ("},
        {"grammar_string": "start: start"},
    ],
)
def test_a_bad_grammar_is_refused(client, fields):
    assert client.refusal(**fields)["param"] == next(iter(fields))


def test_a_forced_call_that_is_cut_off_anywhere_leaves_no_markup(client, puppet):
    puppet.wish = '<tool_call>\n{"name": "count", "arguments": {"n": 1}}\n</tool_call>\n' * 2
    for max_tokens in range(1, 45):
        answer = client.chat(tools=[COUNT], tool_choice="required", max_tokens=max_tokens)
        assert (answer["message"]["content"] or "", answer["finish_reason"]) == ("", "length")


def test_as_many_tools_as_the_limit_allows_have_a_grammar(client, puppet):
    puppet.wish = ""
    assert client.chat(tools=agent_tools(1024), tool_choice="required", max_tokens=1)["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("model", "wish"),
    [
        ("thinking", "<tool_call>{'name': 'count', 'arguments': {'n': 12"),
        ("olmo3", "<function_calls>invented()\ncount(n=12"),
        ("harmony", '<|channel|>analysis to=functions.count code<|message|>{"n": 12'),
    ],
)
def test_a_call_that_began_in_an_odd_form_is_held_from_its_arguments_on(client, puppet, model, wish):
    puppet.wish = wish
    client.chat(model=model, tools=[COUNT], max_tokens=60)
    assert puppet.fought  # it may not end inside the call


def test_a_demand_holds_where_the_model_forgets_to_end_its_message(client, puppet):
    puppet.wish = "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>No."
    assert client.chat(model="harmony", json_schema={"const": 7})["message"]["content"] == "7"
    puppet.later_wishes = ['<|channel|>commentary to=functions.count<|message|>{"n": 1}']
    assert calls_in(client.chat(model="harmony", tools=[COUNT], tool_choice="required"))[0][0] == "count"
    puppet.wish = '<|channel|>analysis<|message|>Hm.<|channel|>commentary to=functions.count<|message|>{"n": 1}'
    for choice in ("auto", "required"):
        answer = client.chat(model="harmony", tools=[COUNT], tool_choice=choice)
        assert (answer["message"]["reasoning_content"], calls_in(answer)) == ("Hm.", [("count", {"n": 1})])


def test_a_key_that_the_schema_neither_declares_nor_forbids_stays(client, puppet):
    puppet.wish = '<tool_call>\n{"name": "f", "arguments": {"o": {"k": 1}}}\n</tool_call>'
    for choice in ("auto", "required"):
        assert calls_in(client.chat(tools=[function_tool("f", {})], tool_choice=choice)) == [("f", {"o": {"k": 1}})]

"""Conversations are reshaped to suit small test templates, each of which has a particular demand."""

import dataclasses
import json

import pytest

from tabby_core.api import ApiError, Message, hookimpl
from tabby_core.parsing import parse
from tabby_core.plugins.loading import Plugins
from tabby_core.testing import ScriptedBackend
from tests.support.client import function_tool, served
from tests.support.inspection import TIDE, calling, installed_plugins, prompt_of, read_model, result, user
from tests.support.models import PLAIN, THINKING, model_folder

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
ALTERNATING = """\
{%- for m in messages %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] or not m.content and loop.index0 % 2 %}
{{- raise_exception('roles must alternate') }}{% endif %}
{{- '[' ~ m.role ~ ':' ~ m.content ~ ']' }}
{%- endfor %}"""
IDS = """\
{{- tools | tojson }}
{%- for m in messages %}{{ m.content }}{% if m.role == 'tool' %}(for {{ m.tool_call_id }}){% endif %}
{%- for c in m.tool_calls %}(id {{ c.id }} {{ c.function.arguments | tojson }}){% endfor %}{% endfor %}"""


@pytest.fixture
def model_with(tmp_path):
    return lambda template, **settings: read_model(model_folder(tmp_path, template=template), **settings)


def test_a_strict_template_gets_alternating_turns_and_all_the_text(model_with):
    messages = [
        Message("developer", "A"),
        Message("system", "B"),
        Message("assistant", "C"),
        user("D"),
        Message("system", "E"),
        Message("assistant"),
    ]
    assert prompt_of(model_with(ALTERNATING), *messages) == "[user:A\n\nB][assistant:C][user:D\n\nE][assistant: ]"


def test_a_template_without_tools_is_taught_the_fallback_and_shown_past_calls(model_with):
    messages = [
        Message("system", "Be brief."),
        user("Tide?"),
        calling(("b", '{"port": "Cork"}'), ("a", "")),
        result("a", "two"),
        result("b", "one"),
    ]
    prompt = prompt_of(model_with(TURNS), *messages, tools=(TIDE,))
    assert prompt.startswith("[system:Be brief.\n\nYou have these tools")
    assert TIDE.description in prompt
    assert prompt.endswith(
        '[assistant:<tool_call>\n{"name": "get_tide", "arguments": {"port": "Cork"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get_tide", "arguments": {}}\n</tool_call>]'
        "[user:<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>]"
    )


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ('{"z":1.50,"a":1e3}', '{"z": 1.50, "a": 1e3}'),
        ("null", "{}"),
        ('{"a":' + "[" * 600 + "]" * 600 + "}", '{"unparsed_arguments": "{\\"a\\":' + "[" * 600 + "]" * 600 + '}"}'),
        (json.dumps('{"a": 1}'), '{"a": 1}'),
        ('{"port": "Co', '{"unparsed_arguments": "{\\"port\\": \\"Co"}'),
    ],
)
def test_arguments_keep_their_order_and_spelling(model_with, arguments, printed):
    assert f"(id a {printed})" in prompt_of(model_with(IDS), user("Go."), calling(("a", arguments)))


@pytest.mark.parametrize(
    ("format_name", "given", "printed"),
    [
        (
            "kimi",
            ["call_a", "functions.get_tide:0", "functions.get_tide:7"],
            ["functions.get_tide:0", "functions.get_tide:1", "functions.get_tide:7"],
        ),
        ("mistral", ["call_a", "000000000", "Abc123xyz"], ["000000000", "000000001", "Abc123xyz"]),
    ],
)
def test_ids_are_mapped_on_call_and_result_the_same_way_on_every_turn(model_with, format_name, given, printed):
    model, messages, earlier = model_with(IDS, tool_format=format_name), [user("Go.")], ""
    for id_, expected in zip(given, printed, strict=True):
        messages += [calling((id_, "{}")), result(id_, "ok")]
        prompt = prompt_of(model, *messages)
        assert prompt.startswith(earlier)
        assert prompt.endswith(f"(id {expected} {{}})ok(for {expected})")
        earlier = prompt


def test_a_result_gets_its_tool_s_name_where_the_template_needs_it(model_with):
    model = model_with(IDS + "{% for m in messages if m.role == 'tool' %}{{ '<' + m.name + '>' }}{% endfor %}")
    assert prompt_of(model, user("Go."), calling(("a", "{}")), result("a", "ok")).endswith("<get_tide>")


def test_reasoning_goes_under_the_template_s_own_name_also_when_the_client_left_it_in_the_text(model_with):
    model = model_with(THINKING.replace("reasoning_content", "thinking"))
    expected = "<think>\nHm.\n</think>\n\nHigh."
    assert expected in prompt_of(model, user("Tide?"), Message("assistant", "High.", "Hm."))
    assert expected in prompt_of(model, user("Tide?"), Message("assistant", "<think>Hm.</think>\nHigh."))


def test_a_format_can_fix_up_history(tmp_path):
    class Plugin:
        @hookimpl
        def tabby_tool_formats(self):
            return [dataclasses.replace(installed_plugins().format("hermes"), history=lambda messages: messages[-1:])]

    model = read_model(model_folder(tmp_path, template=TURNS), Plugins([], [Plugin()]))
    assert prompt_of(model, user("one"), user("two")) == "[user:two]"


def test_the_end_of_the_prompt(model_with):
    model, messages = model_with(THINKING), [user("Tide?"), Message("assistant", "It is ")]
    assert prompt_of(model, messages[0], response_prefix="So").endswith("<|im_start|>assistant\nSo")
    assert prompt_of(model, messages[0], add_generation_prompt=False).endswith("Tide?<|im_end|>\n")
    assert prompt_of(model, *messages, continue_final_message=True).endswith(
        "Tide?<|im_end|>\n<|im_start|>assistant\nIt is "
    )


def test_variables_rank_default_then_field_then_request_then_forced(model_with):
    template = "{{ a }} {{ b }} {{ reasoning_effort }} {{ eos_token }} {{ messages | length }} {{ tools }}"
    model = model_with(
        template + TURNS,
        template_vars_default={"a": 1, "b": 1, "reasoning_effort": "low"},
        template_vars_force={"b": 3},
    )
    assert prompt_of(model, user("")).startswith("1 3 low ")
    assert prompt_of(model, user(""), reasoning_effort="high").startswith("1 3 high ")
    given = {"a": 2, "b": 2, "reasoning_effort": "medium", "eos_token": "x", "messages": [], "tools": ["x"]}
    assert prompt_of(model, user(""), reasoning_effort="high", template_vars=given).startswith(
        "2 3 medium <|im_end|> 1 None"
    )


@pytest.mark.parametrize("test", ["thinking is false", "thinking_mode == 'chat'", "use_reasoning is false"])
def test_the_thinking_switch_works_under_another_name(model_with, test):
    model = model_with(f"{PLAIN}{{{{ 'off' if {test} else 'on' }}}}")
    for fields, state in [
        ({}, "on"),
        ({"thinking": False}, "off"),
        ({"thinking": True}, "on"),
        ({"template_vars": {"enable_thinking": False}}, "off"),
        ({"template_vars": {"thinking_mode": "chat"}}, "off"),
    ]:
        assert prompt_of(model, user("Hi."), **fields).endswith("\n" + state)


def test_a_value_that_the_template_rejects_is_a_400_with_its_message(model_with):
    model = model_with(
        "{% if reasoning_effort == 'medium' %}{{ raise_exception('Only low or high.') }}{% endif %}" + PLAIN
    )
    with pytest.raises(ApiError, match="Only low or high") as error:
        prompt_of(model, user("Hi."), reasoning_effort="medium")
    assert error.value.status == 400


@pytest.mark.parametrize(
    "escape",
    [
        "messages.__class__.__mro__",
        "messages[0].__class__()",
        "messages.append(1)",
        "messages[0].clear()",
        "'{0.__class__.__mro__}'.format(messages)[99]",
        "namespace().__init__.__globals__",
    ],
)
def test_a_template_stays_in_its_sandbox(model_with, escape):
    with pytest.raises(ApiError, match=r"unsafe|no attribute"):
        prompt_of(model_with(f"{{{{ {escape} }}}}{PLAIN}"), user("Hi."))


def test_the_bundled_lfm2_template_shows_the_syntax_and_prints_calls_that_read_back(model_with):
    model = model_with(PLAIN, prompt_template="lfm2.jinja")
    arguments = {"port": 'it\'s "x"\n', "flags": [True, None, 1.5], "more": {"a": False}}
    prompt = prompt_of(model, user("Go."), calling(("a", json.dumps(arguments))), result("a", "ok"), tools=(TIDE,))
    example, past = parse(prompt.replace("<|im_end|>", ""), "lfm2").calls
    assert (model.chat.style.detected.name, example.name, json.loads(past.arguments)) == (
        "lfm2",
        "tool_name",
        arguments,
    )


def test_a_template_that_fails_on_an_earlier_turns_null_content_keeps_its_own_layout_after_a_call(model_with):
    strict = "{% for m in messages[:-1] %}{% set _ = m.content.split() %}{% endfor %}"
    model = model_with(strict + IDS.replace("{{ m.content }}", "<{{ m.role }}>{{ m.content or '' }}"))
    prompt = prompt_of(model, user("Go."), calling(("a", '{"port": "Oslo"}')), result("a", "ok"), tools=(TIDE,))
    assert "<tool>ok(for a)" in prompt


def test_a_reply_that_ends_like_a_stop_string_returns_to_the_prompt_as_it_was_written(tmp_path):
    backend = ScriptedBackend(reply := '<tool_call>{"name":"pay","arguments":{}}</tool_call> See E')
    with served({"model": {"model_name": model_folder(tmp_path, template=PLAIN), "backend": "scripted"}}, backend) as c:
        work = {"messages": [{"role": "user", "content": "Pay."}], "tools": [function_tool("pay", {})], "stop": "END"}
        work["messages"].append(c.post("/v1/chat/completions", json=work).json()["choices"][0]["message"])
        c.post("/v1/chat/completions", json=work).raise_for_status()
    assert reply in backend.jobs[-1].prompt

"""Tests the custom tools and the speakers' names of a chat. `tests/core/http` has the shape of its replies."""

import pytest

from tests.support.client import events_of, function_tool
from tests.support.sdks import call

HI = [{"role": "user", "content": "Hi"}]
SHELL = {"type": "custom", "custom": {"name": "shell", "description": "Runs a command."}}
COMMAND = 'echo "a\\b"\nls'


def with_grammar(syntax, definition):
    format_ = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "shell", "format": format_}}


def post(stage, **fields):
    return stage.http.post("/v1/chat/completions", json={"messages": HI} | fields)


def test_a_custom_call_comes_back_as_text_and_returns_to_the_prompt_as_it_was_written(stage):
    output = f"{call('shell', {'input': COMMAND})}\n{call('clock', {})}"
    fields = {"model": "model", "tools": [SHELL, function_tool("clock", {})]}
    stage.backend.play(output)
    message = stage.openai.chat.completions.create(messages=HI, **fields).choices[0].message
    shell, clock = message.tool_calls
    assert (shell.type, shell.custom.name, shell.custom.input, clock.function.name) == (
        "custom",
        "shell",
        COMMAND,
        "clock",
    )
    stage.openai.chat.completions.create(messages=[*HI, message, *HI], **fields)
    assert output in stage.prompt


@pytest.mark.parametrize(
    ("output", "max_tokens", "inputs"),
    [
        (call("shell", {"input": COMMAND}) + call("shell", {"command": "ls"}), 99, [COMMAND, "ls"]),
        ('<tool_call>\n{"name": "shell", "arguments": {"input": "rm -r /tmp', 99, [""]),
        (call("shell", {"input": "rm -r /tmp/one/small/folder"}), 16, []),
    ],
    ids=["whole", "broken", "cut off"],
)
def test_a_client_never_gets_half_of_a_custom_call_s_input(stage, output, max_tokens, inputs):
    stage.backend.play(output, output)
    fields = {"tools": [SHELL], "max_tokens": max_tokens}
    collected = post(stage, **fields).json()["choices"][0]["message"].get("tool_calls", [])
    chunks = events_of(post(stage, stream=True, **fields))[:-1]
    streamed = [one for chunk in chunks for one in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert [one["custom"]["input"] for one in collected] == inputs
    assert [(one["index"], one["custom"]["input"]) for one in streamed] == list(enumerate(inputs))


@pytest.mark.parametrize("tool", [with_grammar("regex", "[0-9]+"), with_grammar("lark", "start: /[0-9]+/")])
def test_a_custom_tool_can_be_forced_and_is_held_to_its_grammar(stage, tool):
    stage.backend.play(' {"input": "two"}}\n</tool_call>', ' {"input": "2"}}\n</tool_call>')
    choice = post(stage, tools=[tool], tool_choice={"type": "custom", "custom": {"name": "shell"}}).json()["choices"][0]
    assert [one["custom"]["input"] for one in choice["message"]["tool_calls"]] == ["2"]


@pytest.mark.parametrize(("given", "expected"), [({"type": "text"}, "two"), ({}, "2")])
def test_a_grammar_is_ignored_only_if_the_format_says_text(stage, given, expected):
    format_ = given | {"grammar": {"syntax": "regex", "definition": "[0-9]+"}}
    tool = {"type": "custom", "custom": {"name": "shell", "format": format_}}
    stage.backend.play(' {"input": "two"}}\n</tool_call>', ' {"input": "2"}}\n</tool_call>')
    choice = post(stage, tools=[tool], tool_choice={"type": "custom", "custom": {"name": "shell"}}).json()["choices"][0]
    assert [one["custom"]["input"] for one in choice["message"]["tool_calls"]] == [expected]


@pytest.mark.parametrize(
    ("tool", "param"),
    [
        ({"type": "custom"}, "tools[0].custom"),
        ({"type": "function"}, "tools[0].function"),
        ({"type": "custom", "custom": {"name": "a", "format": {"type": "grammar"}}}, "tools[0].custom.format.grammar"),
        (with_grammar("lark", "start: missing"), "tools"),
    ],
)
def test_a_faulty_tool_is_named(stage, tool, param):
    response = post(stage, tools=[tool])
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_speakers_of_a_group_chat_keep_their_names(stage):
    said = [("user", "ann", "Tea"), ("assistant", "bot", "Noted"), ("user", "bob", "Coffee"), ("user", "user", "Both")]
    post(stage, messages=[{"role": role, "name": name, "content": text} for role, name, text in said])
    assert all(f"\n{text}<|im_end|>" in stage.prompt for text in ("ann: Tea", "Noted", "bob: Coffee", "Both"))

"""System messages that change the tools or the effort, or that last for one turn."""

import msgspec
import pytest
from anthropic.types.beta import BetaSystemMessageParam
from pydantic import TypeAdapter

from tabby_plugins.anthropic.request import MessagesRequest

HI, YES = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes."}


def tool(name, description=""):
    return {"name": name, "description": description, "input_schema": {"type": "object"}}


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def defined(*arguments):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool(*arguments)}}


def system(*blocks, **fields):
    """Return a system message, once the SDK's own type has accepted it."""
    message = {"role": "system"} | ({"content": list(blocks)} if blocks else {}) | fields
    list(SYSTEM_MESSAGE.validate_python(message).get("content", ()))
    return message


SYSTEM_MESSAGE = TypeAdapter(BetaSystemMessageParam)
TOOLS = [tool("alpha", "Old."), tool("beta")]


@pytest.mark.parametrize(
    ("blocks", "tools"),
    [
        ([defined("gamma"), change("removal", "alpha")], [tool("beta"), tool("gamma")]),
        ([change("removal", "alpha"), change("addition", "alpha")], TOOLS),
        ([defined("alpha", "New.")], [tool("alpha", "New."), tool("beta")]),
        ([defined("gamma"), *(change("removal", name) for name in ("alpha", "beta", "gamma"))], []),
    ],
)
def test_changes_give_the_prompt_of_the_tools_that_they_leave(stage, respond, blocks, tools):
    respond(messages=[HI, YES, HI], tools=tools)
    expected = stage.prompt
    respond(messages=[HI, system(*blocks), YES, HI], tools=TOOLS)
    assert stage.prompt == expected


def test_the_text_beside_a_change_stays_and_a_compaction_carries_changes(stage, respond):
    summary = {"type": "compaction", "content": None, "tool_changes": [defined("gamma", "From before.")]}
    note = system({"type": "text", "text": "Mind the change."}, change("removal", "alpha"))
    respond(messages=[HI, {"role": "assistant", "content": [summary]}, HI, note], tools=TOOLS)
    assert ("Mind the change." in stage.prompt, "Old." in stage.prompt) == (True, False)
    assert '"description": "From before."' in stage.prompt.partition("<|im_start|>user")[0]


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (change("addition", "absent"), "messages[1].content[0].tool.name: no tool 'absent'"),
        ({"type": "tool_removal", "tool": {"type": "mcp_toolset_reference", "server_name": "a"}}, "no MCP tools"),
        ({"type": "tool_addition"}, "messages[1].content[0]"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused(post, block, cause):
    response = post(messages=[HI, {"role": "system", "content": [block]}], tools=TOOLS)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_a_system_message_may_last_for_one_turn(stage, respond):
    reminder = system({"type": "text", "text": "Be brief."}, clear_at="next_user_message")
    respond(messages=[HI, reminder])
    assert "Be brief." in stage.prompt
    respond(messages=[HI, reminder, YES, HI])
    assert "Be brief." not in stage.prompt


def test_a_system_message_may_set_the_effort(post):
    body = {"messages": [HI, system(output_config={"effort": "low"})], "output_config": {"effort": "high"}}
    conversation = msgspec.convert(body, MessagesRequest).translate().prompt
    assert (conversation.reasoning_effort, [message.role for message in conversation.messages]) == ("low", ["user"])
    assert "messages[0].content" in post(messages=[{"role": "user"}]).json()["error"]["message"]

"""`configuration_update` items. Each is checked against the SDK's own type before it is sent."""

import pytest
from openai.types.responses import ResponseConfigurationUpdateItemParam

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "json_schema", "name": "city", "schema": {"type": "object", "properties": {"population": {}}}}


def function(name, description=""):
    return {"type": "function", "name": name, "description": description, "parameters": None, "strict": False}


def reference(name, **more):
    return {"type": "function", "name": name} | more


def update(**settings):
    item = {"type": "configuration_update"} | settings
    ResponseConfigurationUpdateItemParam.model_validate(item, strict=True)
    return item


FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [function("read"), function("edit")]}
TOOLS = [function("alpha"), function("beta"), FILES]
NAMES = ["alpha", "beta", "gamma", "files__read", "files__edit"]


@pytest.mark.parametrize(
    ("changes", "offered"),
    [
        ([{"add": [{"definition": function("gamma")}], "remove": [reference("alpha")]}], NAMES[1:]),
        ([{"remove": [{"type": "namespace", "name": "files"}, {"type": "web_search"}]}], ["alpha", "beta"]),
        ([{"remove": [reference("edit", namespace="files")]}], ["alpha", "beta", "files__read"]),
        ([{"replace": [{"reference": reference("beta")}, {"definition": function("gamma")}]}], ["beta", "gamma"]),
        ([{"replace": []}], []),
        ([{"replace": []}, {"add": [{"reference": reference("alpha")}]}], ["alpha"]),
    ],
)
def test_the_model_is_offered_the_tools_that_the_updates_leave(stage, respond, changes, offered):
    response = respond(input=[HI, *(update(tools=change) for change in changes)], tools=TOOLS)
    assert [name for name in NAMES if f'"{name}"' in stage.prompt] == offered
    assert {tool["name"] for tool in response["tools"]} == {name.partition("__")[0] for name in offered}
    assert "configuration_update" not in stage.prompt


def test_a_tool_that_was_removed_cannot_be_forced(stage):
    body = {"input": [HI, update(tools={"remove": [reference("alpha")]})], "tools": TOOLS}
    response = stage.http.post("/v1/responses", json=body | {"tool_choice": reference("alpha")})
    assert (response.status_code, "alpha" in response.text) == (400, True)


def test_the_effort_and_the_format_hold_until_another_update_also_in_a_continuation(stage, respond):
    changed = update(reasoning={"effort": "none"}, text={"format": SCHEMA})
    first = respond("{}", input=[HI, changed], reasoning={"effort": "high"})
    second = respond("{}", input="More", previous_response_id=first["id"], reasoning={"effort": "high"})
    assert (second["reasoning"]["effort"], second["text"]["format"]["name"]) == ("none", "city")
    assert "population" in stage.prompt
    assert stage.prompt.endswith("</think>\n\n")
    third = respond(input=[HI, update(text={"format": {"type": "text"}})], previous_response_id=second["id"])
    assert (third["reasoning"]["effort"], "population" in stage.prompt) == ("none", False)


@pytest.mark.parametrize(
    ("item", "param"),
    [
        ({"type": "compaction_trigger"}, "input[1]"),
        (update(reasoning={"experimental": {"persistent": {"deadline": "24h"}}}), "input[1].reasoning.experimental"),
        (update(tools={"add": [{"reference": reference("absent")}]}), "input[1].tools.add[0].reference"),
        (update() | {"tools": {"add": [function("bare")]}}, "input[1].tools.add[0]"),
        (update() | {"tools": {"replace": [], "remove": [reference("alpha")]}}, "input[1].tools"),
        (update() | {"tools": [function("listed")]}, "input[1].tools"),
        (update() | {"text": {"format": {"type": "yaml"}}}, "input[1].text.format.type"),
    ],
)
def test_what_cannot_be_applied_is_refused(stage, item, param):
    response = stage.http.post("/v1/responses", json={"input": [HI, item], "tools": TOOLS})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)

"""What a client can do with stored responses."""

import json

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.support.sdks import ASKING, SECOND_PROMPT_END, UNFINISHED_CALL, WEATHER_SCHEMA, named_events, thought
from tests.support.waiting import wait_until

HI = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "name": "get_weather", "parameters": WEATHER_SCHEMA}]


def results_for(response):
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call["call_id"], "output": output}
        for call, output in zip(calls, ("snow", "fog"), strict=True)
    ]


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


def refusal(stage, **body):
    response = stage.http.post("/v1/responses", json={"input": "Hi"} | body)
    return response.status_code, response.json()["error"]["code"], response.json()["error"]["param"]


def test_a_chained_and_a_referring_request_have_the_prompt_of_the_whole_history(stage, respond):
    first = respond(ASKING, tools=TOOLS, instructions="Old rule.")
    prompts = []
    for history in (
        {"input": [HI, *first["output"], *results_for(first)]},
        {"input": results_for(first), "previous_response_id": first["id"]},
        {"input": [HI, *map(reference, first["output"]), *results_for(first)]},
        {"input": [HI, *({"id": item["id"]} for item in first["output"]), *results_for(first)]},
    ):
        respond(tools=TOOLS, instructions="New rule.", **history)
        prompts.append(stage.prompt)
    assert prompts == [prompts[0]] * 4
    assert prompts[0].endswith(SECOND_PROMPT_END)


def test_instructions_tools_and_samplers_are_not_inherited(stage, respond):
    first = respond("Yes.", tools=TOOLS, instructions="Old rule.", temperature=0.25)
    second = respond(input="More", previous_response_id=first["id"])
    assert stage.prompt.startswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes.")
    assert stage.backend.jobs[-1].sampling.temperature != 0.25
    assert second["previous_response_id"] == first["id"]


def test_two_requests_may_continue_one_response(stage, respond):
    root = respond("Root.")
    branches = {word: respond(input=word, previous_response_id=root["id"]) for word in ("Left", "Right")}
    for word, branch in branches.items():
        respond(previous_response_id=branch["id"])
        assert [one for one in ("Root.", "Left", "Right") if one in stage.prompt] == ["Root.", word]


def test_a_fetched_response_is_the_one_that_was_sent(stage, respond, events):
    settings = {"tools": TOOLS, "instructions": "Rule é.", "metadata": {"run": "7"}}
    failing = ["Half a sen", RuntimeError("out of memory")]
    for sent in (respond(ASKING, **settings), *(events(one, **settings)[-1]["response"] for one in (ASKING, failing))):
        assert sent["store"]
        assert stage.http.get(f"/v1/responses/{sent['id']}").json() == sent


def test_a_reply_that_the_client_stops_is_stored_without_its_unfinished_call(stage, respond):
    stage.backend.play([thought("Hm.") + "Let me see.\n" + UNFINISHED_CALL, 3600])
    with stage.openai.responses.create(input="Hi", tools=TOOLS, stream=True) as stream:
        response_id = next(stream).response.id
        next(event for event in stream if event.type == "response.function_call_arguments.delta")
    wait_until(lambda: stage.http.get(f"/v1/responses/{response_id}").status_code == 200)
    stored = stage.openai.responses.retrieve(response_id)
    assert (stored.status, [item.type for item in stored.output]) == ("cancelled", ["reasoning", "message"])


def test_the_text_that_a_client_stops_can_be_referred_to(stage, respond):
    stage.backend.play(["Once upon a time", 3600])
    with stage.openai.responses.create(input="Hi", stream=True) as stream:
        response_id = next(stream).response.id
        delta = next(event for event in stream if event.type == "response.output_text.delta")
    wait_until(lambda: stage.http.get(f"/v1/responses/{response_id}").status_code == 200)
    respond(input=[HI, {"id": delta.item_id}, HI])
    assert f"assistant\n{delta.delta}" in stage.prompt


def test_a_reference_finds_the_server_s_item_and_not_a_client_s_copy(stage, respond):
    reasoning, message = respond(thought("The real thought.") + "Yes.")["output"]
    respond(input=[HI, {"type": "reasoning", "id": reasoning["id"], "summary": []}, message, HI])
    respond(input=[HI, reference(reasoning), message, HI])
    assert "The real thought." in stage.prompt


@pytest.mark.parametrize("how", ["deleted", "unstored"])
def test_what_is_not_stored_is_never_skipped(stage, respond, how):
    response = respond(store=how == "deleted")
    path = f"/v1/responses/{response['id']}"
    if how == "deleted":
        assert stage.http.delete(path).json() == {"id": response["id"], "object": "response", "deleted": True}
    answers = stage.http.get(path), stage.http.get(f"{path}/input_items"), stage.http.delete(path)
    assert [answer.status_code for answer in answers] == [404] * 3
    expected = (400, "previous_response_not_found", "previous_response_id")
    assert refusal(stage, previous_response_id=response["id"]) == expected
    assert refusal(stage, input=[HI, reference(response["output"][0]), HI]) == (400, "item_not_found", "input[1]")


def test_deleting_an_early_turn_leaves_a_later_turn_s_history_whole(stage, respond):
    first = respond("First answer.", input="First question")
    second = respond(input="Second question", previous_response_id=first["id"])
    stage.openai.responses.delete(first["id"])
    respond(previous_response_id=second["id"])
    assert "First question<|im_end|>\n<|im_start|>assistant\nFirst answer." in stage.prompt


def test_an_error_counts_only_the_items_of_its_own_request(stage, respond):
    first = respond()
    robot = {"role": "robot", "content": "Hi"}
    assert refusal(stage, input=[robot], previous_response_id=first["id"])[2] == "input[0].role"
    assert refusal(stage, input=[reference(first["output"][0])] * 2)[2] == "input[1].id"
    assert refusal(stage, input=[{"type": "item_reference", "id": [1]}])[2] == "input[0].id"


def test_input_items_are_the_whole_history_in_the_sdk_s_shapes(stage, respond):
    first = respond(ASKING, tools=TOOLS, input=[HI, {"role": "assistant", "content": "Yes?"}, HI])
    second = respond(input=results_for(first), previous_response_id=first["id"])
    page = stage.http.get(f"/v1/responses/{second['id']}/input_items").json()
    ResponseItemList.model_validate(page, strict=True)
    items = page["data"][::-1]
    assert [item["content"][0]["type"] for item in items[:3]] == ["input_text", "output_text", "input_text"]
    assert items[3:-2] == first["output"]
    assert [item["output"] for item in items[-2:]] == ["snow", "fog"]
    respond(input=[reference(items[0])])
    assert stage.prompt.startswith("<|im_start|>user\nHi<|im_end|>")


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_the_sdk_pages_through_items_that_are_equal_or_share_an_id(stage, respond, order):
    numbered = [{"id": "same", "role": "user", "content": str(number)} for number in range(3)]
    response = respond(input=[*numbered, HI, HI, HI])
    listed = list(stage.openai.responses.input_items.list(response["id"], limit=2, order=order))
    texts = [item.content[0].text for item in listed]
    assert (texts if order == "asc" else texts[::-1]) == ["0", "1", "2", "Hi", "Hi", "Hi"]
    assert len({item.id for item in listed}) == 6


def test_a_page_has_twenty_items_by_default(stage, respond):
    page = stage.openai.responses.input_items.list(respond(input=[HI] * 21)["id"])
    assert (len(page.data), page.has_more) == (20, True)


@pytest.mark.parametrize("query", ["limit=0", "limit=101", "limit=many", "order=up", "after=msg_0"])
def test_a_bad_query_is_a_400_that_names_it(stage, respond, query):
    answer = stage.http.get(f"/v1/responses/{respond()['id']}/input_items?{query}")
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, query.partition("=")[0])


def test_a_stored_response_is_not_replayed_as_a_stream(stage, respond):
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        stage.openai.responses.retrieve(respond()["id"], stream=True)


def test_codex_is_asked_to_compact_once_and_only_where_that_can_help(stage):
    def overflow(history, window, kind="turn"):
        headers = {"x-codex-turn-metadata": json.dumps({"window_id": window, "request_kind": kind})}
        return stage.http.post(
            "/v1/responses", json={"model": "SMALL", "input": history, "stream": True}, headers=headers
        )

    history = [HI, {"role": "assistant", "content": "word " * 99}, HI]
    asked = named_events(overflow(history, "a:0"))[-1]["response"]
    assert (asked["status"], asked["end_turn"], asked["output"]) == ("completed", False, [])
    assert (asked["usage"]["total_tokens"] > 10**7, asked["model"], asked["store"]) == (True, "small", False)
    for refused in (overflow(history, "a:0"), overflow(history, "b:0", "compaction"), overflow([HI] * 40, "c:0")):
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_what_is_stored_of_a_reply_that_filled_codex_s_context_is_the_truth(stage):
    stage.backend.play("word " * 99)
    headers = {"x-codex-turn-metadata": json.dumps({"window_id": "d:0", "request_kind": "turn"})}
    body = {"model": "SMALL", "input": [HI, {"role": "assistant", "content": "Yes."}, HI], "stream": True}
    sent = named_events(stage.http.post("/v1/responses", json=body, headers=headers))[-1]["response"]
    stored = stage.http.get(f"/v1/responses/{sent['id']}").json()
    assert (sent["status"], sent["end_turn"], sent["store"]) == ("completed", False, True)
    assert (stored["status"], stored["usage"]["total_tokens"], "end_turn" in stored) == ("incomplete", 64, False)

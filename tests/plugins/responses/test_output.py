import json
import re
from itertools import groupby

import openai
import pydantic
import pytest

from tabby_core.api import Chunk, ContextOverflowError, Done, Engine, TokenLogprob
from tabby_core.testing import ScriptedBackend
from tests.support.sdks import (
    ANSWERING,
    ASKING,
    BROKEN_CALL,
    LIMA,
    OSLO,
    SECOND_PROMPT_END,
    UNFINISHED_CALL,
    WEATHER_SCHEMA,
    call,
    named_events,
    scripted_stage,
    thought,
)

TOOLS = [{"type": "function", "name": "get_weather", "parameters": WEATHER_SCHEMA, "strict": False}]


def whole(client, **request):
    return client.responses.create(**request)


def streamed(client, **request):
    with client.responses.stream(**request) as stream:
        return stream.get_final_response()


def done_items(events):
    return [event["item"] for event in events if event["type"] == "response.output_item.done"]


def without_ids(response):
    return re.sub(r'_[0-9a-f]{24,}|_at": \d+', "", json.dumps(response))


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_sdk_finishes_a_loop_with_reasoning_and_parallel_calls(stage, ask):
    stage.backend.play(ASKING, ANSWERING)
    history = [{"role": "user", "content": "Weather?"}]
    first = ask(stage.openai, model="model", input=history, tools=TOOLS)
    reasoning, _, oslo, lima = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Two cities.", "Checking both.")
    assert [json.loads(item.arguments) for item in (oslo, lima)] == [OSLO, LIMA]

    history += first.output
    for item, output in ((lima, "fog"), (oslo, [{"type": "input_text", "text": "snow"}])):
        history.append({"type": "function_call_output", "call_id": item.call_id, "output": output})
    second = ask(stage.openai, model="model", input=history, tools=TOOLS)
    assert stage.prompt.endswith(SECOND_PROMPT_END)
    assert (second.output_text, second.status) == ("Snow, then 100% fog.", "completed")


def test_the_sequence_of_events(events):
    received = events(thought("Hm, let me see.") + "Checking.\n" + call("get_weather", OSLO), tools=TOOLS)
    assert [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in received)] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]
    output = received[-1]["response"]["output"]
    assert done_items(received) == output
    assert received[0]["response"]["output"] == []
    assert output[1]["phase"] == "commentary"
    for index, text in enumerate(["Hm, let me see.", "Checking.", json.dumps(OSLO)]):
        deltas = [event for event in received if "delta" in event and event["output_index"] == index]
        assert "".join(event["delta"] for event in deltas) == text
        assert {event["item_id"] for event in deltas} == {output[index]["id"]}


@pytest.mark.parametrize(
    "script",
    ["", ASKING, ASKING + "\nAfter.", BROKEN_CALL, [UNFINISHED_CALL, Done("length")], ["<think>\nHm", Done("length")]],
)
def test_an_unstreamed_response_is_the_last_of_the_stream(events, respond, script):
    assert without_ids(respond(script, tools=TOOLS)) == without_ids(events(script, tools=TOOLS)[-1]["response"])


def test_usage(respond):
    usage = respond([thought("Hm, let me see.") + "Yes.", Done("stop", cached_tokens=5)])["usage"]
    assert usage["input_tokens"] > usage["input_tokens_details"]["cached_tokens"] == 5
    assert usage["output_tokens"] > usage["output_tokens_details"]["reasoning_tokens"] > 0
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


def test_the_length_limit_makes_it_incomplete(events):
    last = events("One two three four.", max_output_tokens=2)[-1]
    response = last["response"]
    assert (last["type"], response["incomplete_details"]) == ("response.incomplete", {"reason": "max_output_tokens"})
    assert [(item["status"], item["content"][0]["text"]) for item in response["output"]] == [("incomplete", "One two ")]


def test_a_call_that_is_cut_off_is_never_done(events):
    received = events([call("get_weather", OSLO), "\n", UNFINISHED_CALL, Done("length")], tools=TOOLS)
    assert received[-1]["type"] == "response.incomplete"
    assert any(event.get("output_index") == 1 for event in received)
    assert [json.loads(item["arguments"]) for item in done_items(received)] == [OSLO]
    assert received[-1]["response"]["output"] == done_items(received)


@pytest.mark.parametrize("script", [BROKEN_CALL, BROKEN_CALL.replace('"city": "Oslo", ', "")])
def test_a_broken_call_is_passed_on_unclosed(events, script):
    received = events(script, tools=TOOLS)
    item = done_items(received)[0]
    assert (item["status"], item["arguments"][0], received[-1]["type"]) == ("incomplete", "{", "response.completed")
    with pytest.raises(json.JSONDecodeError):
        json.loads(item["arguments"])


def test_an_error_in_mid_stream_fails_the_response(stage, events):
    script = [UNFINISHED_CALL, RuntimeError("out of memory")]
    *before, error, failed = events(script, tools=TOOLS)
    assert not done_items(before)
    assert (error["type"], error["message"]) == ("error", "out of memory")
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"] == {"code": "server_error", "message": "out of memory"}
    for ask in (whole, streamed):
        stage.backend.play(script)
        with pytest.raises(openai.APIError, match="out of memory"):
            ask(stage.openai, model="model", input="Hi", tools=TOOLS)


def test_an_overflow_that_the_engine_finds_keeps_its_code(stage):
    stage.backend.play([ContextOverflowError(90, 64)])
    failed = named_events(stage.http.post("/v1/responses", json={"input": "Hi", "stream": True}))[-1]
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_the_sdk_parses_a_typed_answer_and_prose_is_not_accepted(stage):
    forecast = pydantic.create_model("Forecast", city=str, days=int)
    stage.backend.play(json.dumps(OSLO))
    assert stage.openai.responses.parse(model="model", input="Hi", text_format=forecast).output_parsed.days == 2
    stage.backend.play(*["It will snow."] * 3)
    with pytest.raises(openai.APIStatusError):
        stage.openai.responses.parse(model="model", input="Hi", text_format=forecast)


class Scoring(ScriptedBackend):
    def load(self, *_):
        return ScoringEngine()


class ScoringEngine(Engine):
    gives_logprobs = True

    async def submit(self, job, output):
        others = ((b"No", float("-inf")),)[: job.logprobs]
        for text in (thought("Hm"), "Yes", "."):
            output.put(Chunk(text=text, logprobs=[TokenLogprob(text.encode(), -0.5, others)]))
        output.put(Done("stop"))

    async def close(self):
        pass


@pytest.mark.parametrize("exclude", [False, True])
def test_logprobs_are_those_of_the_answer(tmp_path, exclude):
    with scripted_stage(tmp_path, Scoring()) as stage:
        response = streamed(stage.openai, model="model", input="Hi", top_logprobs=1, reasoning={"exclude": exclude})
    assert len(response.output) == (1 if exclude else 2)
    scored = response.output[-1].content[0].logprobs
    assert [(entry.token, entry.logprob) for entry in scored] == [("Yes", -0.5), (".", -0.5)]
    assert [(other.token, other.logprob) for other in scored[0].top_logprobs] == [("No", -9999)]


def test_a_summary_is_the_reasoning_itself(events):
    received = events(thought("Let me see.") + "Fine.", reasoning={"summary": "auto"})
    item = received[-1]["response"]["output"][0]
    deltas = [event["delta"] for event in received if event["type"] == "response.reasoning_summary_text.delta"]
    assert item["summary"] == [{"type": "summary_text", "text": "Let me see."}]
    assert "".join(deltas) == item["content"][0]["text"] == "Let me see."

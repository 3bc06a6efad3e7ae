import json
import re
from itertools import groupby

import anthropic
import pydantic
import pytest

from tabby_core.api import Done
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.models import model_folder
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
    thought,
)

TOOLS = [{"name": "get_weather", "input_schema": WEATHER_SCHEMA}]
REQUEST = {"model": "model", "max_tokens": 500, "messages": [{"role": "user", "content": "Weather?"}]}


def whole(resource, **request):
    return resource.create(**REQUEST | request)


def streamed(resource, **request):
    with resource.stream(**REQUEST | request) as stream:
        return stream.get_final_message()


@pytest.fixture
def runner(stage):
    """Return a function that runs the SDK's own tool loop, and returns its last message and the calls that it ran."""

    def run(*scripts, stream):
        ran = []

        @anthropic.beta_tool
        def get_weather(city: str, days: int = 1) -> str:
            """The forecast."""
            ran.append({"city": city, "days": days})
            return "snow" if city == "Oslo" else "fog"

        stage.backend.play(*scripts)
        return stage.anthropic.beta.messages.tool_runner(
            **REQUEST, tools=[get_weather], stream=stream
        ).until_done(), ran

    return run


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(("display", "shown"), [("summarized", "Two cities."), ("omitted", "")])
def test_the_sdk_finishes_a_loop_with_reasoning_and_parallel_calls(stage, ask, display, shown):
    stage.backend.play(ASKING, ANSWERING)
    options = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    first = ask(stage.anthropic.messages, **options)
    thinking, text, oslo, lima = first.content
    assert (thinking.thinking, text.text, oslo.input, lima.input) == (shown, "Checking both.", OSLO, LIMA)
    assert first.stop_reason == "tool_use"

    results = [
        {"type": "tool_result", "tool_use_id": lima.id, "content": "fog"},
        {"type": "tool_result", "tool_use_id": oslo.id, "content": [{"type": "text", "text": "snow"}]},
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask(stage.anthropic.messages, messages=REQUEST["messages"] + turns, **options)
    assert stage.prompt.endswith(SECOND_PROMPT_END)
    assert (second.content[-1].text, second.stop_reason) == ("Snow, then 100% fog.", "end_turn")


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_falls_back_from_threads_and_keeps_the_conversation(stage, runner, stream):
    last, ran = runner(ASKING, ANSWERING, stream=stream)
    assert sorted(ran, key=str) == [LIMA, OSLO]
    assert last.content[-1].text == "Snow, then 100% fog."
    assert "The forecast." in stage.prompt
    assert stage.prompt.endswith("Weather?<|im_end|>\n" + SECOND_PROMPT_END)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "reason"),
    [(BROKEN_CALL, "schema_enforcement_failed"), ([UNFINISHED_CALL, Done("length")], "max_tokens")],
)
def test_the_tool_runner_never_runs_half_a_call(runner, script, reason, stream):
    last, ran = runner(script, stream=stream)
    assert (last.stop_reason, ran) == (reason, [])


def test_the_sequence_of_events(events):
    received = events(thought("Hm, let me see.") + "Checking.\n" + call("get_weather", OSLO), tools=TOOLS)
    kinds = [event.get("delta", {}).get("type", event["type"]) for event in received]
    assert [kind.removeprefix("content_block_") for kind, _ in groupby(kinds)] == [
        "message_start",
        *("start", "thinking_delta", "signature_delta", "stop"),
        *("start", "text_delta", "stop"),
        *("start", "input_json_delta", "stop"),
        *("message_delta", "message_stop"),
    ]
    fragments = [event["delta"]["partial_json"] for event in received if "delta" in event and event.get("index") == 2]
    assert "".join(fragments) == json.dumps(OSLO)
    assert len(fragments) > 2


@pytest.mark.parametrize(
    "script", ["", ASKING + "\nAfter.", [ASKING, UNFINISHED_CALL, Done("length")], ["<think>\nHm", Done("length")]]
)
def test_an_unstreamed_message_is_the_stream_collected(stage, script):
    stage.backend.play(script, script)
    messages = [ask(stage.anthropic.beta.messages, tools=TOOLS) for ask in (whole, streamed)]
    dumps = [message.model_dump_json(exclude_none=True, exclude={"incomplete_content"}) for message in messages]
    assert len({re.sub(r"_[0-9a-f]{24,}", "", dump) for dump in dumps}) == 1


def test_a_broken_call_has_an_object_that_is_not_its_arguments(respond):
    ((key, text),) = respond(BROKEN_CALL, tools=TOOLS)["content"][0]["input"].items()
    assert key == "unparsed_arguments"
    assert text.startswith('{"city": "Oslo')


@pytest.mark.parametrize("ask", [whole, streamed])
def test_input_tokens_leave_out_the_cached_ones(stage, ask):
    stage.backend.play([thought("Hm, let me see.") + "Yes.", Done("stop", cached_tokens=5)])
    usage = ask(stage.anthropic.messages, model="small").usage
    counted = stage.anthropic.messages.count_tokens(model="small", messages=REQUEST["messages"])
    assert (usage.input_tokens + 5, usage.cache_read_input_tokens) == (len(stage.prompt), 5)
    assert counted.input_tokens == len(stage.prompt)
    assert usage.output_tokens > usage.output_tokens_details.thinking_tokens > 0


@pytest.mark.parametrize(
    ("body", "reason", "sequence", "texts"),
    [
        ({"stop_sequences": ["x", "two"]}, "stop_sequence", "two", ["One "]),
        ({"max_tokens": 1}, "max_tokens", None, ["One "]),
        ({"max_tokens": 0}, "max_tokens", None, []),
    ],
)
def test_why_it_stopped(respond, body, reason, sequence, texts):
    message = respond("One two three.", **body)
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)
    assert [block["text"] for block in message["content"]] == texts


def test_a_full_context_has_its_own_stop_reason(respond):
    assert respond("word" * 99, model="small")["stop_reason"] == "model_context_window_exceeded"


def test_the_prompts_of_several_tries_do_not_add_up_to_a_full_context(tmp_path):
    model = {"model_name": model_folder(tmp_path, tokenizer=True, context_length=2000), "backend": "scripted"}
    backend = ScriptedBackend()
    backend.play(call("get_weather", {"city": "Oslo"}), "word" * 99)
    body = {"messages": [{"role": "user", "content": "x" * 1000}], "tools": [TOOLS[0] | {"strict": True}]}
    with served({"model": model}, backend) as client:
        message = client.post("/v1/messages", json=body | {"max_tokens": 50}).json()
    assert message["usage"]["input_tokens"] > 2000
    assert message["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_sdk_raises_an_engine_failure(stage, ask):
    stage.backend.play(["So far", RuntimeError("out of memory")])
    with pytest.raises(anthropic.APIStatusError) as raised:
        ask(stage.anthropic.messages)
    assert raised.value.body == {"type": "error", "error": {"type": "api_error", "message": "out of memory"}}


def test_the_sdk_parses_a_typed_answer_and_prose_is_not_accepted(stage):
    forecast = pydantic.create_model("Forecast", city=str, days=int)
    stage.backend.play(json.dumps(OSLO))
    assert stage.anthropic.messages.parse(**REQUEST, output_format=forecast).parsed_output.days == 2
    stage.backend.play(*["It will snow."] * 3)
    with pytest.raises(anthropic.APIStatusError):
        stage.anthropic.messages.parse(**REQUEST, output_format=forecast)

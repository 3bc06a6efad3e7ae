"""SmolLM2's real weights, through the `openai` SDK."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.client import named
from tests.support.schemas.forced_calls import TASKS, is_valid
from tests.support.weights.shared_weights import FORMATS, smollm2_in_formats

SOME_FORMATS = FORMATS[::5]
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


@contextmanager
def sdk_for(formats):
    with smollm2_in_formats(formats) as client, openai.OpenAI(base_url=f"{client.server.url}/v1", api_key="-") as sdk:
        yield sdk


@pytest.fixture(scope="module")
def sdk():
    with sdk_for(sorted({"hermes", *SOME_FORMATS})) as sdk:
        yield sdk


def test_a_streamed_answer_equals_the_unstreamed_one_and_has_logprobs(sdk):
    request = {
        "model": "hermes",
        "messages": CAPITAL,
        "temperature": 0,
        "max_tokens": 30,
        "logprobs": True,
        "top_logprobs": 2,
    }
    with sdk.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    whole = sdk.chat.completions.create(**request)
    assert "Paris" in streamed.message.content
    assert whole.usage.prompt_tokens_details.cached_tokens >= whole.usage.prompt_tokens - 8
    for choice in (streamed, whole.choices[0]):
        entries = choice.logprobs.content
        assert "".join(entry.token for entry in entries) == streamed.message.content == choice.message.content
        assert all(entry.top_logprobs[0].logprob == entry.logprob >= entry.top_logprobs[1].logprob for entry in entries)


def test_a_seed_repeats_and_each_choice_has_its_own(sdk):
    def texts():
        answer = sdk.completions.create(
            model="hermes", prompt="Once upon a time", max_tokens=8, seed=7, n=2, temperature=1.5
        )
        return [choice.text for choice in answer.choices]

    texts()  # so that both runs below find the same prefix cached
    first = texts()
    assert first == texts()
    assert first[0] != first[1]


def test_forced_calls_at_temperature_one_are_valid_and_can_be_answered(sdk):
    check_forced_calls(sdk, SOME_FORMATS)


@pytest.mark.soak
def test_forced_calls_are_valid_in_every_format():
    with sdk_for(FORMATS) as sdk:
        check_forced_calls(sdk, FORMATS)


def check_forced_calls(sdk, formats):
    """SmolLM2 was not trained for tools, so nearly every call needs the mask. It may refuse a few."""

    def is_served(seed, name):
        question, tool = TASKS[seed % len(TASKS)]
        request = {"model": name, "messages": [{"role": "user", "content": question}], "tools": [tool], "seed": seed}
        state = ChatCompletionStreamState()
        try:
            for chunk in sdk.chat.completions.create(
                **request, tool_choice=named(tool["function"]["name"]), max_tokens=300, stream=True
            ):
                state.handle_chunk(chunk)
            message = state.get_final_completion().choices[0].message
        except openai.LengthFinishReasonError:
            return False
        except openai.APIError as error:
            if error.code != "invalid_tool_call":
                raise
            return False
        assert is_valid(message.to_dict()["tool_calls"], tool), name
        request["messages"] += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done."}]
        return bool(sdk.chat.completions.create(**request, max_tokens=2).usage.completion_tokens)

    with ThreadPoolExecutor(8) as pool:
        served = list(pool.map(is_served, range(len(formats)), formats))
    assert sum(served) >= len(formats) / 2, served

"""Tests, on real weights and in each protocol, that a tool loop's second turn finds the first turn in the cache."""

from typing import NamedTuple

import anthropic
import openai
import pytest

from tests.support.sdks import STRICT

pytest.importorskip("transformers")

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "unit": {"enum": ["celsius", "fahrenheit"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "The weather now.", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "How warm is it in Oslo?"}


class Turn(NamedTuple):
    prompt: int
    reply: int
    cached: int


def chat_loop(url, options, system):
    create = openai.OpenAI(base_url=f"{url}/v1", **options).chat.completions.create
    request = {"model": "any", "tools": [{"type": "function", "function": FUNCTION}], "temperature": 0}
    history = [{"role": "system", "content": system}, QUESTION]
    first = create(messages=history, tool_choice="required", parallel_tool_calls=False, max_tokens=100, **request)
    message = first.choices[0].message
    history += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3 degrees"}]
    second = create(messages=history, max_tokens=1, **request)
    usages = first.usage, second.usage
    return [Turn(u.prompt_tokens, u.completion_tokens, u.prompt_tokens_details.cached_tokens) for u in usages]


def responses_loop(url, options, system):
    create = openai.OpenAI(base_url=f"{url}/v1", **options).responses.create
    request = {"model": "any", "instructions": system, "tools": [{"type": "function", **FUNCTION}], "temperature": 0}
    first = create(
        input=[QUESTION], tool_choice="required", parallel_tool_calls=False, max_output_tokens=100, **request
    )
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "3 degrees"}
    second = create(input=[QUESTION, *first.output, result], max_output_tokens=1, **request)
    usages = first.usage, second.usage
    return [Turn(u.input_tokens, u.output_tokens, u.input_tokens_details.cached_tokens) for u in usages]


def messages_loop(url, options, system):
    create = anthropic.Anthropic(base_url=url, **options).messages.create
    tool = {"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": SCHEMA}
    request = {"model": "any", "system": system, "tools": [tool], "extra_body": {"temperature": 0}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    first = create(messages=[QUESTION], tool_choice=choice, max_tokens=100, **request)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "3 degrees"}
    history = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(messages=history, max_tokens=1, **request)
    usages = first.usage, second.usage
    return [
        Turn(u.input_tokens + u.cache_read_input_tokens, u.output_tokens, u.cache_read_input_tokens) for u in usages
    ]


@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop])
def test_the_second_turn_reuses_the_first_prompt_and_its_reply(granite_client, loop):
    options = STRICT | {"api_key": granite_client.key}
    # Each protocol gets its own prompt, so that none fills the cache for another.
    first, second = loop(granite_client.server.url, options, f"{loop.__name__} is your name.")
    print(loop.__name__, first, second)
    assert first.cached < 8 < first.reply
    assert first.prompt + first.reply - 8 <= second.cached < second.prompt

"""Every real template in ../shared renders as it does in transformers, and accepts every kind of conversation."""

import random

import httpx
import pytest

from tabby_core.api import Message, Tool
from tabby_core.prompt.probe import Probe
from tabby_core.prompt.template import ChatTemplate
from tabby_core.testing import ScriptedBackend, serve
from tests.support.conversations import agent_tools
from tests.support.files import SHARED, needs_shared, shared_models
from tests.support.inspection import TIDE, calling, prompt_of, result, shared_cases, shared_model

pytestmark = needs_shared

MODELS = [row["model"] for row in shared_models()]
every_model = pytest.mark.parametrize("name", MODELS)


@every_model
def test_renders_as_transformers_does(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    model = shared_model(name)
    template = ChatTemplate(model.chat.source, model.facts.named_tokens)
    arguments = {
        "path": "<é> & 'x'\n\"y\"",
        "limit_0": 3,
        "tags": ["b", "a"],
        "dry_run": None,
        "more": {"z": 1.5, "a": True},
    }
    call = {"id": "abcDEF123", "type": "function", "function": {"name": "tool_0", "arguments": arguments}}
    start = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "Größe <b>?\n"}]
    loop = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "thinking": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcDEF123", "content": '{"a": "ü"}'},
    ]
    compared = 0
    for messages in (start[1:], start, start + loop, [*start, {"role": "assistant", "content": "Ok."}, start[1]]):
        for tools in (Probe(template).no_tools, agent_tools(2)):
            for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
                try:
                    (expected,), _ = render_jinja_template(
                        [messages],
                        tools,
                        chat_template=template.source,
                        add_generation_prompt=True,
                        **model.facts.named_tokens,
                        **variables,
                    )
                except Exception:
                    continue
                assert template.render(messages, tools, variables=variables) == expected
                compared += 1
    assert compared >= 12


def random_conversation(generator):
    """Return messages with roles in any order, and the results of each turn's calls. Each text is a unique word."""
    words = (f"W{number}x" for number in range(1000))
    messages, results = [], []
    for _ in range(generator.randint(1, 7)):
        role = generator.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool", "blank"])
        if role == "calls":
            ids = [
                generator.choice(["call_", "functions.x:", ""]) + str(index) for index in range(generator.randint(1, 3))
            ]
            calls = [(id_, generator.choice(['{"port": "%s"}', '{"port": "%s', '"%s"']) % next(words)) for id_ in ids]
            messages.append(
                calling(*calls, content=generator.choice(["", next(words)]), reasoning=generator.choice(["", "Hm."]))
            )
            answers = [result(id_, next(words)) for id_ in ids if generator.random() < 0.9]
            results.append([answer.content for answer in answers])
            messages += generator.sample(answers, len(answers))
        elif role == "blank":
            messages.append(Message(generator.choice(["user", "assistant"])))
        else:
            messages.append(Message(role, next(words), call_id="stray" * (role == "tool")))
    return messages, results


@every_model
def test_every_conversation_renders_and_loses_no_text(name):
    generator = random.Random(name)
    nullable = Tool(
        "odd", parameters={"properties": {"a": {"type": ["integer", "null"]}, "b": {"type": "null"}, "c": {}}}
    )
    for _ in range(80):
        messages, results = random_conversation(generator)
        tools = generator.choice([(), (TIDE,), (TIDE, Tool("bare"), nullable)])
        prompt = prompt_of(shared_model(name), *messages, tools=tools)
        texts = [
            text for message in messages for text in (message.content, *(call.arguments for call in message.calls))
        ]
        words = [word for text in texts for word in text.replace('"', " ").split() if word.startswith("W")]
        assert [word for word in words if word not in prompt] == [], messages
        assert all(tool.name in prompt for tool in tools), messages
        for answers in results:
            assert answers == sorted(answers, key=prompt.index), messages


@every_model
@pytest.mark.parametrize("at_root", [False, True], ids=["property", "root"])
def test_what_a_schema_refers_to_is_in_the_prompt(name, at_root):
    reference = {"$ref": "#/$defs/Berth"}
    berth = {"type": "object", "properties": {"quay_number": {"type": "integer"}, "next": reference}}
    schema = reference if at_root else {"type": "object", "properties": {"berth": reference}}
    tool = Tool("moor", parameters=schema | {"$defs": {"Berth": berth}})
    assert "quay_number" in prompt_of(shared_model(name), Message("user", "Hi."), tools=(tool,))


def test_references_that_fan_out_are_written_out_within_bounds():
    definitions = {
        f"d{level}": {"type": "object", "properties": {key: {"$ref": f"#/$defs/d{level + 1}"} for key in "abcdef"}}
        for level in range(400)
    }
    tool = Tool("moor", parameters={"$ref": "#/$defs/d0", "$defs": definitions})
    assert len(prompt_of(shared_model("gpt-oss-20b"), Message("user", "Hi."), tools=(tool,))) < 500_000


# These templates cannot print a past reply exactly as their model generated it, whatever they are given.
CANNOT_REPEAT = {
    "gpt-oss-20b": "it puts the recipient before the channel",
    "LFM2.5-8B-A1B": "it escapes no strings",
    "LFM2.5-VL-450M": "it escapes no strings",
    "QwQ-32B": "it drops reasoning",
    "Qwen3-0.6B": "it drops an empty block of reasoning",
    "gemma-4-31B-it": "it drops the empty block of reasoning with which its prompt ends",
    "Mistral-7B-Instruct-v0.3": "the model writes its id after we have had to send ours",
    "Mistral-Nemo-Instruct-2407": "the model writes its id after we have had to send ours",
}
REPEATING = [row["model"] for row in shared_models() if row["tool_format"] and row["model"] not in CANNOT_REPEAT]


@pytest.fixture(scope="module")
def scripted():
    backend = ScriptedBackend()
    models = [{"model_name": SHARED / "models" / name} for name in REPEATING]
    with (
        serve({"model": {"backend": "scripted"}, "models": models}, [backend]) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        yield backend, client


@pytest.mark.parametrize("name", REPEATING)
def test_a_reply_sent_back_renders_as_it_was_generated(scripted, name):
    backend, client = scripted
    for case in shared_cases("rendered.jsonl"):
        if case["model"] == name and case["expect"]["tool_calls"]:
            request = case["request"] | {"model": name}
            backend.play(case["output"])
            reply = client.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]
            generated = backend.jobs[-1].prompt + case["output"].rstrip()
            results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in reply["tool_calls"]]
            client.post("/v1/chat/completions", json=request | {"messages": [*request["messages"], reply, *results]})
            assert backend.jobs[-1].prompt[: len(generated)] == generated, case["id"]

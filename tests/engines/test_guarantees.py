"""What the server promises, on each real engine that runs on a CPU."""

import json
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product

import httpx
import jsonschema
import pytest

from tabby_core.syntax.writer import WrittenCall, write_calls
from tests.engines.launch import CONTEXT, CountingProxy, sglang, vllm
from tests.formats.bundled import FORMATS
from tests.support.client import events_of, function_tool, named
from tests.support.inspection import installed_plugins
from tests.support.llama_server import llama_server
from tests.support.models import ALWAYS_THINKING
from tests.support.process import ServerProcess, serve_process
from tests.support.schemas.forced_calls import TASKS, is_valid
from tests.support.weights.gguf import write_llama_gguf

pytestmark = pytest.mark.engines

SYNTAXES = {
    "vllm-guidance": "Lark",
    "vllm-default": "GBNF",
    "llama-server": "GBNF",
    "sglang-xgrammar": "GBNF",
    "sglang-llguidance": "Lark",
}
QUESTION, WEATHER = TASKS[0]


@dataclass
class Deployment:
    kind: str
    engine: ServerProcess
    proxy: CountingProxy
    server: ServerProcess

    def post(self, model="hermes", question=QUESTION, **fields):
        body = {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": 400}
        return httpx.post(f"{self.server.url}/v1/chat/completions", json=body | fields, timeout=900)

    def ask(self, *arguments, **fields):
        response = self.post(*arguments, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["message"]


@pytest.fixture(scope="module", params=SYNTAXES)
def deployment(request, marked_model, tmp_path_factory):
    scratch = tmp_path_factory.mktemp(request.param)
    if request.param == "llama-server":
        write_llama_gguf(marked_model, scratch / "smol.gguf")
        launch = llama_server(context=CONTEXT, model=scratch / "smol.gguf")
    elif request.param.startswith("sglang"):
        launch = sglang(marked_model, "--grammar-backend", request.param.removeprefix("sglang-"))
    else:
        launch = vllm(marked_model, *["--structured-outputs-config.backend=guidance"] * ("guidance" in request.param))
    thinking = shutil.copytree(marked_model, scratch / "thinking", symlinks=True)
    (thinking / "chat_template.jinja").write_text(ALWAYS_THINKING)
    with ExitStack() as stack:
        engine = stack.enter_context(launch)
        proxy = stack.enter_context(CountingProxy(engine.url))
        models = [{"alias": name, "tool_format": name} for name in FORMATS]
        models.append({"model_name": thinking})
        config = {"models": [{"model_name": marked_model, "remote_url": proxy.url} | model for model in models]}
        yield Deployment(request.param, engine, proxy, stack.enter_context(serve_process(config)))


def test_the_log_says_which_grammars_the_engine_takes(deployment):
    assert deployment.server.log().count(f"grammars in {SYNTAXES[deployment.kind]}") > len(FORMATS)


def test_forced_calls_are_never_invalid_in_any_format(deployment):
    def outcome(seed, name, task):
        question, tool = TASKS[task]
        others = [other for _, other in TASKS[:2] if other is not tool] * (seed % 2)
        choice = "required" if others else named(tool["function"]["name"])
        options = {"tool_choice": choice, "parallel_tool_calls": False, "temperature": 1, "seed": seed}
        options["max_tokens"] = 300
        response = deployment.post(name, question, tools=[tool, *others], **options)
        if not response.is_success:
            error = response.json()["error"]
            assert error["code"] == "invalid_tool_call", (name, error)
            assert "did not enforce" not in error["message"], (name, error)
            return "refused"
        choice = response.json()["choices"][0]
        if choice["finish_reason"] == "length":
            return "cut off"
        assert any(is_valid(choice["message"]["tool_calls"], one) for one in (tool, *others)), (name, choice)
        return "valid"

    cases = list(product(FORMATS, range(len(TASKS))))
    with ThreadPoolExecutor(8) as pool:
        outcomes = Counter(pool.map(lambda case: outcome(case[0], *case[1]), enumerate(cases)))
    print(f"\n{deployment.kind}: {dict(outcomes)}")
    assert outcomes["valid"] > len(cases) / 2


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm4_5", "mistral"])
def test_under_auto_a_call_that_the_model_begins_takes_one_request_and_keeps_its_value(deployment, name):
    whole = write_calls(installed_plugins().formats[name], [WrittenCall("get_weather", {"unit": "kelvin"})])
    before = len(deployment.proxy.streams)
    options = {"parallel_tool_calls": False, "temperature": 0, "max_tokens": 100}
    # It streams, because SmolLM2 does not know the tokens that close a value, and so may never end the call.
    prefix = whole.partition("vin")[0] + "vin"
    *chunks, _ = events_of(deployment.post(name, tools=[WEATHER], response_prefix=prefix, stream=True, **options))
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert '"unit": "kelvin' in "".join(call["function"]["arguments"] for call in calls)
    assert len(deployment.proxy.streams) == before + 1


def test_under_auto_text_is_what_it_would_be_without_a_grammar(deployment):
    message = deployment.ask(question="What is the capital of France?", tools=[WEATHER], temperature=0, max_tokens=30)
    assert "Paris" in message["content"]


def test_a_forced_call_follows_reasoning(deployment, marked_model):
    closer = json.loads((marked_model / "tokenizer.json").read_bytes())["model"]["vocab"]["</think>"]
    options = {"tools": [WEATHER], "tool_choice": named("get_weather"), "seed": 1}
    # SmolLM2 does not know the closer, so a bias makes it likely. The penalty keeps it out of the arguments.
    biased = options | {"logit_bias": {closer: 12}, "presence_penalty": 2, "max_tokens": 1200}
    # It sometimes writes on until the limit, and an engine's cache changes what a seed gives, so several seeds may run.
    choices = (deployment.post("thinking", **biased | {"seed": seed}).json()["choices"][0] for seed in range(1, 6))
    ended = next(choice for choice in choices if choice["finish_reason"] != "length")
    assert is_valid(ended["message"]["tool_calls"], WEATHER)

    message = deployment.ask("thinking", reasoning_budget_tokens=8, **options)
    assert message["reasoning_content"]
    assert is_valid(message["tool_calls"], WEATHER)


@pytest.mark.parametrize(
    "loose",
    [
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 1, "uniqueItems": True},
        {"type": "boolean", "not": {"const": 3}},
        {"type": "string", "format": "colour", "maxLength": 5},
        {"type": "string", "pattern": "^(?!x)", "maxLength": 5},
        {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]},
    ],
    ids=lambda schema: list(schema)[-1],
)
def test_a_loose_schema_is_served_as_on_an_embedded_backend(deployment, loose):
    tool = function_tool("note", {"value": loose}, ["value"])
    (call,) = deployment.ask(tools=[tool], tool_choice=named("note"), seed=1)["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() >= {"value"}
    answer = deployment.ask(json_schema=tool["function"]["parameters"], seed=1)["content"]
    assert json.loads(answer).keys() == {"value"}


def test_answers_are_held_to_a_schema_a_pattern_or_a_grammar(deployment):
    schema = WEATHER["function"]["parameters"]
    jsonschema.validate(json.loads(deployment.ask(json_schema=schema, seed=1)["content"]), schema)
    assert re.fullmatch(r"[A-Z]{3}-\d\d", deployment.ask(regex_pattern=r"[A-Z]{3}-\d\d")["content"])
    assert deployment.ask(grammar_string='root ::= "yes" | "no"')["content"] in ("yes", "no")
    body = {"model": "hermes", "prompt": "1, 2,", "regex_pattern": " [a-c]{2} ", "max_tokens": 20}
    response = httpx.post(f"{deployment.server.url}/v1/completions", json=body, timeout=900)
    assert re.fullmatch(" [a-c]{2} ", response.json()["choices"][0]["text"])


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": dict.fromkeys(range(100, 1200), 1)},
        {"ban_eos_token": True},
        {"banned_tokens": [2]},
        {"min_tokens": 50},
        {"allowed_tokens": [500]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_samplers_that_contradict_the_grammar_leave_the_engine_running(deployment, fields):
    assert deployment.post(regex_pattern="yes", max_tokens=60, **fields).status_code in (200, 400, 502)
    assert deployment.ask(regex_pattern="yes")["content"] == "yes"

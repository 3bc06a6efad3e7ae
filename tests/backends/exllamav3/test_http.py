"""Tests the whole server on the real library, through the `openai` SDK."""

import json
import re
from contextlib import contextmanager
from importlib.metadata import entry_points

import httpx
import jsonschema
import openai
import pytest
import torch

from tabby_core.testing import serve
from tests.backends.exllamav3.jobs import QUICK
from tests.backends.exllamav3.stand_in import PROGRAM
from tests.backends.exllamav3.weights.models import write_random_llama, write_widened
from tests.benchmarks.exllamav3 import measure
from tests.support.process import free_port, healthy_process
from tests.support.schemas.forced_calls import closing_bias
from tests.support.waiting import wait_until

# The SDK warns that /v1/completions is deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

FORMATS = sorted(point.name for point in entry_points(group="tabby_core") if point.module.startswith("tabby_formats."))
ASK = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "unit": {"enum": ["C", "F"]},
        "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
IN_SCHEMA = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
THINKING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
TABBYAPI_CONFIG = """
network: {{port: {port}, disable_auth: true}}
model:
  model_dir: {models}
  model_name: tiny
  backend: exllamav3
  max_seq_len: -1
  cache_size: 512
  cache_mode: fp16
  chunk_size: 256
  max_batch_size:
  tensor_parallel_backend: Native
  autosplit_reserve: [96]
  gpu_split: []
  rope_scale: 1.0
  rope_alpha: Auto
draft_model:
  draft_mode: ngram
  draft_model_name:
  draft_rope_alpha:
  draft_cache_mode: 8,8
  draft_gpu_split: []
memory:
  sysmem_recurrent_cache: 4096
"""

with_and_without_drafting = pytest.mark.parametrize(
    "draft_model", [None, {"draft_mode": "ngram", "ngram_match_min": 1}], ids=["plain", "drafting"]
)


@contextmanager
def client_of(folder, draft_model=None, **keys):
    model = {"model_name": str(folder), "backend": "exllamav3", **QUICK} | keys
    with serve({"model": model, "draft_model": draft_model or {}}) as server:
        yield openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def chat(client, **options):
    return client.chat.completions.create(**{"model": "", "messages": ASK, "max_tokens": 400} | options)


def health(client):
    return httpx.get(str(client.base_url.join("/health")))


@pytest.fixture
def generators(library, monkeypatch):
    """Return a list that gets every generator that the server makes."""
    made, init = [], library.Generator.__init__
    monkeypatch.setattr(library.Generator, "__init__", lambda self, *a, **k: made.append(self) or init(self, *a, **k))
    return made


def test_real_weights_stream_what_transformers_generates(library, smollm2, tmp_path, generators):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt")
    reference = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    expected = reference.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]

    with client_of(write_widened(smollm2, tmp_path / "smollm2"), backend=None, max_seq_len=512) as client:
        options = {"temperature": 0, "logprobs": True, "stream_options": {"include_usage": True}}
        *chunks, last = chat(client, max_tokens=16, stream=True, **options)

    choices = [chunk.choices[0] for chunk in chunks]
    tokens = [entry.token for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert generators  # The server chose this backend, although the config does not name it.
    assert tokens == [tokenizer.decode(token_id) for token_id in expected if token_id != tokenizer.eos_token_id]
    assert "".join(choice.delta.content or "" for choice in choices) == "".join(tokens)
    assert "Paris" in "".join(tokens)
    assert last.usage.prompt_tokens == prompt["input_ids"].shape[1]


def test_every_format_is_covered():
    assert len(FORMATS) == 26


@pytest.mark.parametrize("tool_format", FORMATS)
def test_a_model_of_random_weights_makes_a_valid_call(library, tiny, tool_format):
    with client_of(tiny, tool_format=tool_format) as client:
        request = {"tools": TOOLS, "tool_choice": NAMED, "temperature": 1, "logit_bias": closing_bias(tiny)}
        choices = (chat(client, **request, seed=seed).choices[0] for seed in range(8))
        # Such a model may write on to the token limit in a try that has no mask.
        choice = next(choice for choice in choices if choice.finish_reason != "length")

    assert choice.finish_reason == "tool_calls"
    (call,) = choice.message.tool_calls
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


@with_and_without_drafting
def test_an_answer_keeps_to_its_format(library, tiny, generators, draft_model):
    with client_of(tiny, draft_model) as client:
        answers = chat(client, response_format=IN_SCHEMA, temperature=1, seed=1, n=3).choices
        (matched,) = chat(client, extra_body={"regex_pattern": "[ab]{20}", "banned_strings": ["aa"]}).choices

    assert generators[0].ngram_match_min == bool(draft_model)
    for answer in answers:
        jsonschema.validate(json.loads(answer.message.content), SCHEMA)
    assert re.fullmatch("[ab]{20}", matched.message.content)
    assert "aa" not in matched.message.content


@with_and_without_drafting
def test_a_grammar_holds_after_the_reasoning_budget(library, tmp_path, draft_model):
    folder = write_random_llama(tmp_path / "thinker", added_tokens=("<think>", "</think>"))
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    budget = {"reasoning_budget_tokens": 8, "reasoning_budget_message": "Time is up."}
    options = {"extra_body": budget | {"ban_eos_token": True}, "temperature": 0}

    with client_of(folder, draft_model) as client:
        answered = chat(client, response_format=IN_SCHEMA, **options).choices[0].message
        called = chat(client, tools=TOOLS, tool_choice=NAMED, **options).choices[0].message

    for message in (answered, called):
        assert message.reasoning_content.strip().endswith("Time is up.")
    jsonschema.validate(json.loads(answered.content), SCHEMA)
    jsonschema.validate(json.loads(called.tool_calls[0].function.arguments), SCHEMA)


def test_token_healing_continues_the_prompt(library, tiny):
    from tokenizers import Tokenizer

    bias = {str(Tokenizer.from_file(str(tiny / "tokenizer.json")).encode(" weather").ids[0]): 100}
    with client_of(tiny) as client:
        options = {"max_tokens": 2, "logit_bias": bias, "extra_body": {"token_healing": True}}
        answer = client.completions.create(model="", prompt="The ", **options)
    assert answer.choices[0].text == "weather weather"


def test_an_answer_cut_by_a_stop_string_reports_its_cached_tokens(library, tiny):
    options = {"model": "", "prompt": "one two " * 200, "max_tokens": 2000, "extra_body": {"regex_pattern": "(ab)+x"}}
    with client_of(tiny) as client:
        first, second = (client.completions.create(stop="b", **options) for _ in range(2))
    assert (second.choices[0].text, second.choices[0].finish_reason) == ("a", "stop")
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens - 1


def test_a_client_that_leaves_frees_its_pages(library, tiny, generators):
    with client_of(tiny, max_seq_len=8000) as client:
        with chat(client, max_tokens=7000, stream=True, extra_body={"ban_eos_token": True}) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
            (job,) = generators[0].active_jobs
        wait_until(lambda: not generators[0].num_remaining_jobs())
        assert not job.is_finished
        assert generators[0].get_cache_stats()["used_tokens"] == 0


def test_the_server_outlives_a_failed_engine(library, tiny, generators, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("the device fell over")

    monkeypatch.setattr("tabby_core.stepping.threaded_engine.RESTART_DELAYS", (0.01,))
    short = {"max_tokens": 8, "temperature": 0}
    with client_of(tiny) as client:
        expected = chat(client, **short).choices[0].message.content

        stream = chat(client, max_tokens=3000, stream=True, extra_body={"ban_eos_token": True})
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        with monkeypatch.context() as broken:
            broken.setattr(library.Generator, "__init__", refuse)
            broken.setattr(library.Model, "forward", refuse)
            with pytest.raises(openai.APIError, match="the device fell over"):
                list(stream)
            wait_until(lambda: "fell over" in health(client).text)
            assert health(client).status_code == 503
            with pytest.raises(openai.APIStatusError) as refused:
                chat(client, **short)
            assert refused.value.status_code == 503

        wait_until(lambda: health(client).status_code == 200)
        assert chat(client, **short).choices[0].message.content == expected


def test_a_config_in_tabbyapis_shape_loads_as_it_is(library, tiny, tmp_path):
    port = free_port()
    (tmp_path / "config.yml").write_text(TABBYAPI_CONFIG.format(port=port, models=tiny.parent))
    with healthy_process([*PROGRAM, "serve", "--plugins", "exllamav3,hermes"], port, tmp_path) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
        assert chat(client, max_tokens=3, temperature=0).usage.completion_tokens == 3
        assert "warning" not in server.log().lower()
        with pytest.raises(openai.BadRequestError, match="512 tokens"):
            chat(client, messages=ASK * 100)


def test_the_benchmark_runs(library, tiny, capsys):
    measure(tiny, QUICK, workloads=[(1, 8, 1), (4, 8, 1)], program=PROGRAM)
    assert capsys.readouterr().out.count("tokens/s") == 2

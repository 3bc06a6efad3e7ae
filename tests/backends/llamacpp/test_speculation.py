"""Speculation, a draft model and the disk cache, on real llama.cpp."""

import os
import random
import signal

import pytest

from tabby_core.api import Job, Sampling, SetupError
from tabby_core.testing.engines import drive
from tests.backends.llamacpp.support import BACKEND, SpoiltCopy, assert_logprobs, job, make_rows_free
from tests.backends.llamacpp.tiny import LAYERS, TOKENS, write_tiny
from tests.support.client import events_of, served
from tests.support.weights.gguf import smollm2_gguf

pytestmark = pytest.mark.llamacpp

COPY = "Repeat this exactly: The ferry to Stavanger leaves from pier nineteen at a quarter past six on Tuesdays."


@pytest.fixture(autouse=True)
def rows_are_free(monkeypatch):
    make_rows_free(monkeypatch)


@pytest.mark.parametrize("architecture", LAYERS)
def test_rejected_drafts_leave_no_trace_in_a_batch_a_later_turn_or_a_saved_state(architecture, tmp_path):
    file, tokens = write_tiny(architecture, tmp_path / "tiny.gguf"), random.Random(0).choices(range(len(TOKENS)), k=300)
    prompts = [tokens[:80], tokens[90:180], tokens[200:290]]
    with drive(BACKEND, file, {"threads": 1}) as driver:
        replies = [driver.run(job(prompt, 40)).token_ids for prompt in prompts]
    settings = {"threads": 1, "disk_cache_dir": str(tmp_path / "cache")}
    with drive(BACKEND, file, settings) as driver:
        greedy = {"sampling": Sampling(temperature=0), "logprobs": 0, "stop_token_ids": frozenset()}
        outcomes = driver.run_together(
            [
                Job(prompt=prompt, max_tokens=40 - index, drafter=SpoiltCopy(reply), **greedy)
                for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True))
            ]
        )
        assert driver.engine.forward_passes < 36
        turns = [[*prompt, *outcome.token_ids, 5] for prompt, outcome in zip(prompts, outcomes, strict=True)]
        outcomes += driver.run_together([job(turns[0]), job(turns[0])])
    with drive(BACKEND, file, settings) as driver:
        outcomes += [driver.run(job(turn)) for turn in turns[1:]]
    for prompt, outcome in zip([*prompts, turns[0], *turns], outcomes, strict=True):
        assert_logprobs(file, prompt, outcome)
    assert all(outcome.done.cached_tokens >= 70 for outcome in outcomes[3:])


def test_another_cache_type_or_file_does_not_get_the_saved_state(tmp_path):
    file, prompt = write_tiny("llama", tmp_path / "tiny.gguf"), list(range(3, 103))

    def cached(**more):
        with drive(BACKEND, file, {"threads": 1, "disk_cache_dir": str(tmp_path / "cache")} | more) as driver:
            return driver.run(job(prompt)).done.cached_tokens

    assert [cached(), cached(), cached(cache_type="q8_0")] == [0, 99, 0]
    os.utime(file, (1, 1))
    assert cached() == 0


@pytest.fixture(scope="module")
def client():
    model = {"model_name": smollm2_gguf(), "threads": 1, "max_seq_len": 512}
    models = [
        model | {"alias": "copying"},
        model | {"alias": "off", "speculation": False},
        model | {"alias": "drafting", "draft_model_name": smollm2_gguf().name},
    ]
    with served({"models": models}) as client:
        yield client


@pytest.mark.parametrize(("model", "text"), [("copying", COPY), ("drafting", "What is the capital of France?")])
def test_the_text_is_the_same_and_usage_counts_the_drafts(client, model, text):
    fast, plain = (
        client.chat(text, model=name, temperature=0, max_tokens=7 if "?" in text else 16) for name in (model, "off")
    )
    assert fast["message"] == plain["message"]
    assert fast["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 2
    assert plain["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}
    assert f'tabby_accepted_tokens_total{{model="{model}"}} 0.0' not in client.get("/metrics").text


def test_a_stop_string_cuts_a_draft(client):
    answers = [client.chat(COPY, model=name, temperature=0, stop=" pier")["message"] for name in ("copying", "off")]
    assert answers[0] == answers[1]
    assert answers[0]["content"].endswith("leaves from")


def test_a_killed_engine_fails_its_stream_and_serves_the_next_request(client):
    runner = client.server.services.registry.find("off").engine._runner
    body = {"model": "off", "prompt": "Hi", "stream": True, "ban_eos_token": True}
    with client.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        os.kill(runner.pid, signal.SIGSEGV)
        assert "Segmentation fault" in [line for line in lines if line][-1]
    assert events_of(client.ask(model="off", max_tokens=2, stream=True))[-1] == "[DONE]"


@pytest.mark.parametrize(("name", "message"), [("other.gguf", "another vocabulary"), ("absent", "no draft model")])
def test_a_wrong_draft_model_is_named(tmp_path, name, message):
    write_tiny("llama", tmp_path / "other.gguf")
    settings = {"draft_model_dir": str(tmp_path), "draft_model_name": name, "max_seq_len": 256}
    with pytest.raises(SetupError, match=message), drive(BACKEND, smollm2_gguf(), settings):
        pass


@pytest.mark.parametrize("main", ["llama", "lfm2"])
def test_a_recurrent_draft_model_is_refused(tmp_path, main):
    write_tiny(main, tmp_path / "main.gguf")
    write_tiny("lfm2", tmp_path / "draft.gguf")
    settings = {"draft_model_dir": str(tmp_path), "draft_model_name": "draft.gguf", "isolate": False}
    with pytest.raises(SetupError, match="has recurrent layers"), drive(BACKEND, tmp_path / "main.gguf", settings):
        pass

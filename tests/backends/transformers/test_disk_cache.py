"""Tests that a saved slot gives the same logits in a new runner, and that a prompt outlives a restart."""

import os
import pickle

import pytest
from safetensors import SafetensorError

from tabby_backends.transformers import TransformersBackend
from tabby_backends.transformers.probes import can_save_interleaved
from tabby_core.api import Job, Sampling
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import drive
from tests.backends.transformers.tiny import ARCHITECTURES, assert_fresh, generate, runner_for, save, tiny_model

TOKENS = list(range(3, 203))


@pytest.mark.parametrize("model_type", [*ARCHITECTURES, "gpt2", "mamba"])
def test_logits_after_a_restore_in_a_new_runner_are_fresh_ones(model_type, tmp_path):
    model = tiny_model(model_type)
    folder = save(model, tmp_path)
    first, second = (runner_for(folder) for _ in range(2))
    assert first.can_save
    assert first.state_key == second.state_key
    first.forward([Feed(0, 0, TOKENS[:17], False)])
    first.forward([Feed(0, 17, TOKENS[17:20], True, min(3, first.max_logit_rows))])

    assert first.state_size(0) > len(first.save(0)) / 2
    second.restore(3, first.save(0))
    second.restore(1, second.save(3))

    assert_fresh(second.forward([Feed(1, 20, TOKENS[20:21], True)]), model, TOKENS[:21])
    assert_fresh(second.forward([Feed(3, 20, TOKENS[20:30], True)]), model, TOKENS[:30])


def test_the_key_changes_with_the_weights_the_config_and_the_dtype(tmp_path):
    folder = save(tiny_model("llama"), tmp_path)
    keys = {runner_for(folder).state_key, runner_for(folder, dtype="bfloat16").state_key}
    for name in ("model.safetensors", "config.json"):
        os.utime(folder / name, (1, 1))
        keys.add(runner_for(folder).state_key)
    assert len(keys) == 4


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_a_pickle_is_not_read_as_a_state(model_type, tmp_path):
    with pytest.raises(SafetensorError):
        runner_for(save(tiny_model(model_type), tmp_path)).restore(0, pickle.dumps([1, 2, 3]))


def test_a_cache_that_holds_more_than_data_is_not_saved():
    model = tiny_model("lfm2")
    model.register_forward_hook(lambda _module, _inputs, result: setattr(result.cache, "extra", object()))
    assert not can_save_interleaved(model)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_prompt_outlives_a_restart(model_type, tmp_path):
    model = tiny_model(model_type)
    folder = save(model, tmp_path / "model")
    settings = {"isolate": False, "threads": 1, "disk_cache_dir": str(tmp_path / "cache")}
    outcomes = []
    for _ in range(2):
        with drive(TransformersBackend(), folder, settings) as driver:
            outcomes.append(driver.run(Job(prompt=TOKENS, max_tokens=5, sampling=Sampling(temperature=0))))
    assert [outcome.token_ids for outcome in outcomes] == [generate(model, TOKENS, 5)] * 2
    assert outcomes[0].done.cached_tokens == 0
    assert outcomes[1].done.cached_tokens >= 0.9 * len(TOKENS)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_5_text"])
def test_by_default_a_preamble_outlives_a_restart(model_type, tmp_path):
    model = tiny_model(model_type)
    folder = save(model, tmp_path / "model")
    preamble = TOKENS + TOKENS[:100]
    cached = []
    for question in ([7, 8, 9], [10, 11]):
        prompt = preamble + question
        job = Job(prompt=prompt, max_tokens=5, sampling=Sampling(temperature=0), preamble_length=len(preamble))
        with drive(TransformersBackend(), folder, {"isolate": False, "threads": 1}) as driver:
            driver.engine.keep_preambles(tmp_path / "preambles", 10**9)
            outcome = driver.run(job)
        assert outcome.token_ids == generate(model, prompt, 5)
        cached.append(outcome.done.cached_tokens)
    assert cached == [0, len(preamble)]

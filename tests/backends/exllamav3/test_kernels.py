"""Tests what only the real kernels can run: EXL3 weights, experts, recurrent and sliding layers, and a full card.

Each reply is checked against the logprobs that transformers gives the same tokens on the CPU.
"""

import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from tabby_core.testing.engines import PlanController
from tests.backends.exllamav3.adapters import TARGETS, complete, load_adapter, merged, serving
from tests.backends.exllamav3.drafts import Knowing, equal_times, run_counted  # noqa: F401
from tests.backends.exllamav3.jobs import count_passes, job, load, loaded_model, run
from tests.backends.exllamav3.weights.families import FAMILIES, adapt_to_library, write_family
from tests.backends.exllamav3.weights.models import TINY, write_random_llama, write_random_with_mtp
from tests.backends.exllamav3.weights.quantised import write_quantised
from tests.support.gpu import needs_gpu
from tests.support.weights.adapters import write_adapter

pytestmark = needs_gpu

PROMPT = [2 + index * index % 251 for index in range(740)]  # A reply of 32 tokens crosses into another page.
FORCED = [[token] for token in range(40, 72)]
TOLERANCE = 0.1


@pytest.fixture(scope="module", autouse=True)
def no_tuning():
    """Have Triton take each kernel's first configuration. Trying all those of a recurrent layer takes minutes."""
    with patch("triton.runtime.autotuner.Autotuner.prune_configs", lambda tuner, _: tuner.configs[:1]):
        yield


@pytest.fixture(
    scope="module",
    params=[(family, weights) for family in FAMILIES for weights in ("fp16", "exl3")],
    ids="-".join,
)
def model(request, library, tmp_path_factory):
    from transformers import AutoModelForCausalLM

    family, weights = request.param
    scratch = tmp_path_factory.mktemp(family)
    original = write_family(scratch / "original", family)
    folder = (write_quantised if weights == "exl3" else shutil.copytree)(original, scratch / "served")
    reference = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    with load(adapt_to_library(folder, family), warmup=True, vision=False, chunk_size=512, max_batch_size=4) as driver:
        yield SimpleNamespace(driver=driver, reference=reference, folder=folder, family=family)


def assert_true_to(model, prompt, outcome, tolerance=TOLERANCE):
    with torch.inference_mode():
        logits = model.reference(torch.tensor([prompt + outcome.token_ids])).logits[0, len(prompt) - 1 : -1]
    logprobs = logits[:, : len(model.driver.tokenizer.pieces)].log_softmax(-1)
    errors = (
        logprobs[range(len(logprobs)), outcome.token_ids] - torch.tensor([e.logprob for e in outcome.logprobs])
    ).abs()
    # Rounding can tip the choice of an expert, which moves one token's logits. A wrong state moves them all.
    assert errors.quantile(0.75 if model.family == "experts" else 0.9) < tolerance, errors
    assert outcome.done.reason == "length"


def test_a_batch_of_long_and_short_prompts(model):
    prompts = [PROMPT, PROMPT[:5], PROMPT[::-1][:300]]
    jobs = [job(model.driver, prompt, 32, logprobs=0, temperature=1.0, seed=1) for prompt in prompts]
    for prompt, outcome in zip(prompts, model.driver.run_together(jobs), strict=True):
        assert_true_to(model, prompt, outcome)


def test_forced_tokens_take_a_quarter_of_the_passes(model, monkeypatch):
    passes = count_passes(model.driver, monkeypatch)
    outcome = model.driver.run(
        job(model.driver, PROMPT, 32, logprobs=0, controller=PlanController(FORCED, forces=True))
    )
    assert_true_to(model, PROMPT, outcome)
    assert len(passes) <= 8


def test_drafts_that_are_partly_wrong_leave_no_trace_in_the_next_turn(model, monkeypatch):
    reply, driver = [token for (token,) in FORCED], model.driver
    passes = count_passes(driver, monkeypatch)
    fields = {"logprobs": 0, "cache_scope": "drafts"}
    first = driver.run(job(driver, PROMPT, 32, controller=PlanController(FORCED), drafter=Knowing(reply), **fields))
    assert len(passes) <= 8
    assert_true_to(model, PROMPT, first)
    second = driver.run(job(driver, turn := PROMPT + reply + PROMPT[:9], 16, temperature=1.0, seed=1, **fields))
    assert second.done.cached_tokens >= 768
    assert_true_to(model, turn, second)


def test_a_banned_string_rewinds_the_state(model):
    driver = model.driver
    letters = [driver.tokenizer.pieces.index(letter) for letter in (b"a", b"b", b"c")]
    options = {"allowed_tokens": tuple(letters), "banned_strings": ("aab", "cb"), "temperature": 5.0, "seed": 1}
    assert_true_to(model, PROMPT, driver.run(job(driver, PROMPT, 40, logprobs=0, **options)))


@pytest.mark.parametrize("model", [("recurrent", "exl3"), ("sliding", "exl3")], indirect=True, ids="-".join)
def test_a_quantised_cache_outlives_a_restart(model, tmp_path):
    settings = {"vision": False, "cache_mode": "Q8", "disk_cache_dir": str(tmp_path), "sysmem_kv_cache": 64}
    for cached in (0, 512):
        with load(model.folder, **settings) as driver:
            outcome = driver.run(job(driver, PROMPT, 16, logprobs=0, temperature=1.0, seed=1))
        assert outcome.done.cached_tokens == cached
        assert_true_to(model, PROMPT, outcome, 2 * TOLERANCE)


@pytest.mark.parametrize("model", [("recurrent", "exl3"), ("sliding", "exl3")], indirect=True, ids="-".join)
def test_a_preamble_alone_outlives_a_restart(model, tmp_path):
    for cached in (0, 256):
        with load(model.folder, vision=False) as driver:
            driver.engine.keep_preambles(tmp_path, 10**9)
            outcome = driver.run(job(driver, PROMPT, 16, logprobs=0, temperature=1.0, seed=1, preamble_length=300))
        assert outcome.done.cached_tokens == cached
        assert_true_to(model, PROMPT, outcome)


@pytest.mark.parametrize("model", [("recurrent", "exl3"), ("sliding", "exl3")], indirect=True, ids="-".join)
def test_a_second_conversation_goes_on_from_the_preamble(model):
    sampled = {"logprobs": 0, "temperature": 1.0, "seed": 1, "preamble_length": 300, "cache_scope": "preamble"}
    for prompt, cached in (PROMPT, 0), (PROMPT[:300] + PROMPT[:400], 256):
        outcome = model.driver.run(job(model.driver, prompt, 16, **sampled))
        assert outcome.done.cached_tokens == cached
        assert_true_to(model, prompt, outcome)


@pytest.mark.parametrize(
    "model", [("plain", "exl3"), ("recurrent", "exl3"), ("sliding", "exl3")], indirect=True, ids="-".join
)
def test_evicted_pages_come_back_from_ram(model):
    with load(model.folder, vision=False, max_seq_len=1024, cache_size=1024) as driver:
        run(driver, PROMPT, 1)
        run(driver, [101] * 1000, 1)
        outcome = driver.run(job(driver, PROMPT, 16, logprobs=0, temperature=1.0, seed=1))
    assert outcome.done.cached_tokens == 512
    assert_true_to(model, PROMPT, outcome)


@pytest.mark.parametrize("model", [("recurrent", "exl3")], indirect=True, ids="-".join)
def test_a_recurrent_draft_model_follows_forced_tokens(model):
    with load(model.folder, draft_model_name=str(model.folder)) as driver:
        request = job(driver, PROMPT, 96, controller=PlanController(FORCED, forces=True))
        token_ids, drafted, accepted = run_counted(driver, request)
    assert len(token_ids) == 96
    assert accepted > 0.7 * drafted  # The model drafts for itself.


def test_a_quantised_head_drafts_by_default(library, tmp_path):
    folder = write_quantised(write_random_with_mtp(tmp_path / "original"), tmp_path / "served")
    with load(folder, draft_mode="disabled") as plain, load(folder, warmup=True, sparse_draft_head=256) as drafting:
        request = {"prompt": PROMPT, "max_tokens": 32, "logprobs": 0}
        expected = plain.run(job(plain, controller=PlanController(FORCED), **request)).logprobs
        outcome = drafting.run(job(drafting, controller=PlanController(FORCED), **request))
        assert run_counted(drafting, job(drafting))[1] > 0
    assert [e.logprob for e in outcome.logprobs] == pytest.approx([e.logprob for e in expected], abs=TOLERANCE)


def test_an_adapter_on_exl3_weights_equals_merged_weights(library, tmp_path):
    original = write_random_llama(tmp_path / "original", shape=TINY | {"hidden_size": 256, "intermediate_size": 512})
    folder = write_quantised(original, tmp_path / "served")
    adapter = load_file(write_adapter(original, tmp_path / "style", targets=TARGETS) / "adapter_model.safetensors")
    save_file(merged(load_file(original / "model.safetensors"), adapter), original / "model.safetensors")
    with serving(original, tmp_path) as client:
        expected, _ = complete(client)
    with serving(folder, tmp_path) as client:
        assert complete(client)[0] != pytest.approx(expected, abs=TOLERANCE)
        assert load_adapter(client, "style", 0.25).json()["success"] == ["style"]
        assert complete(client)[0] == pytest.approx(expected, abs=TOLERANCE)


def test_the_default_cache_shrinks_to_what_fits_and_then_takes_a_long_prompt(library, tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 128, "num_hidden_layers": 8, "heads": 16, "kv_heads": 16}
    folder = write_random_llama(tmp_path / "wide", shape=shape, max_position_embeddings=32768)  # 64 KiB a token
    with load(folder, warmup=True, gpu_split=[1.5], max_batch_size=2) as driver:
        assert 2048 <= loaded_model(driver).cache_size <= 16384
        assert len(run(driver, [7] * (driver.engine.context_length - 12))) == 12

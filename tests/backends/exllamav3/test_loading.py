"""Tests how settings reach the library, how sizes are chosen, and what happens when a load fails."""

import asyncio
import inspect
import json
import shutil
import subprocess
import sys
import threading

import pytest
import torch

from tabby_backends.exllamav3 import ExLlamaV3Backend
from tabby_backends.exllamav3.lock import LIBRARY_LOCK
from tabby_backends.exllamav3.settings import ExLlamaV3Settings
from tabby_core.api import ModelFacts, SetupError
from tabby_core.models.files.folder import local_source
from tests.backends.exllamav3.jobs import QUICK, fail_passes, job, load, loaded_model, run
from tests.backends.exllamav3.weights.models import write_random_llama
from tests.support.gpu import ON_GPU


def with_config(original, folder, **changes):
    shutil.copytree(original, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("settings", "context", "cache"),
    [
        ({}, 8192, 16384),
        ({"rope_scale": 16.0}, 32768, 33024),
        ({"max_seq_len": 1000}, 1000, 1024),
        ({"cache_size": 32768}, 8192, 32768),
        ({"cache_size": 32768, "rope_scale": 2.0}, 16384, 32768),
        ({"max_seq_len": 1000, "cache_size": 3000}, 1000, 3072),
        ({"max_seq_len": 8192, "cache_size": 2048}, 2048, 2304),
    ],
    ids=str,
)
def test_context_length_and_cache_size(describe, settings, context, cache):
    loaded = describe(**settings)
    assert (loaded.context_length, loaded._cache.max_num_tokens) == (context, cache)
    assert ExLlamaV3Backend().expected_context_length(ModelFacts(context_length=8192), loaded.settings) == context


@pytest.fixture
def long_model(tiny, tmp_path):
    return with_config(tiny, tmp_path / "long", max_position_embeddings=131072)


def limit_the_cache(library, monkeypatch, most_tokens):
    """Make a load fail as the library's does when its cache is too large. Return the list of the sizes tried."""
    tried, original = [], library.Model.load

    def load_if_it_fits(model, **options):
        (cache,) = (reference() for reference in model.cache_weakrefs.values())
        tried.append(cache.max_num_tokens - 256)
        if tried[-1] > most_tokens:
            raise RuntimeError("Insufficient VRAM in split for model and cache")
        original(model, **options)

    monkeypatch.setattr(library.Model, "load", load_if_it_fits)
    return tried


@pytest.mark.parametrize(("room", "expected"), [(10**6, [32768]), (10_000, [32768, 16384, 8192])])
def test_the_default_context_is_halved_until_it_fits(library, long_model, monkeypatch, caplog, room, expected):
    caplog.set_level("INFO")
    tried = limit_the_cache(library, monkeypatch, room)
    with load(long_model) as driver:
        assert (tried, driver.engine.context_length) == (expected, expected[-1])
        assert len(run(driver)) == 12
    assert f"has a context of {expected[-1]} tokens" in caplog.text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [32768, 16384, 8192, 4096, 2048]), ({"max_seq_len": 8192}, [8192]), ({"cache_size": 8192}, [8192])],
    ids=str,
)
def test_a_configured_or_smallest_size_is_not_halved(library, long_model, monkeypatch, settings, expected):
    tried = limit_the_cache(library, monkeypatch, 1000)
    with pytest.raises(SetupError, match="does not fit"), load(long_model, **settings):
        pass
    assert tried == expected


def test_a_cache_that_is_smaller_than_a_chunk_loads(library, tiny):
    with load(tiny, max_seq_len=1024) as driver:
        assert len(run(driver, [7] * 1000)) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_a_worker_process_outlives_the_thread_that_asked_for_the_load(library, tiny, monkeypatch):
    program = (
        "import runpy, sys; assert runpy.run_path(sys.argv[1])['install_parent_death_signal']();"
        "print('ready', flush=True); print(input())"
    )
    command = [sys.executable, "-c", program, inspect.getfile(library.util.misc)]
    workers, engines, original = [], [], library.Model.load

    def load_with_a_worker(model, **options):
        workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert workers[0].stdout.readline() == "ready\n"
        original(model, **options)

    monkeypatch.setattr(library.Model, "load", load_with_a_worker)
    arguments = (local_source(tiny), ModelFacts(), ExLlamaV3Settings(**QUICK), lambda *_: None)
    loading = threading.Thread(target=lambda: engines.append(ExLlamaV3Backend().load(*arguments)))
    loading.start()
    loading.join()
    try:
        with pytest.raises(subprocess.TimeoutExpired):
            workers[0].wait(0.5)
    finally:
        answer, _ = workers[0].communicate("alive\n", timeout=60)
        asyncio.run(engines[0].close())
    assert answer == "alive\n"


@pytest.mark.parametrize(
    "when",
    [lambda ids, params: ids.numel() == 1 and not params["past_len"], lambda ids, _: len(ids) > 1],
    ids=["one row", "batched decoding"],
)
def test_a_failed_warm_up_pass_that_every_request_needs_fails_the_load(library, tiny, monkeypatch, when):
    fail_passes(library, monkeypatch, when, RuntimeError("no kernel image"))
    with pytest.raises(SetupError, match=r"warm-up pass .* no kernel image"), load(tiny, warmup=True, max_seq_len=300):
        pass


def test_another_failed_warm_up_pass_is_logged(library, tiny, monkeypatch, caplog):
    fail_passes(library, monkeypatch, lambda ids, _: ids.shape == (1, 48), RuntimeError("no kernel image"))
    with load(tiny, warmup=True, max_seq_len=300):
        assert "'rows 48, 48 token(s) at 0' failed: RuntimeError: no kernel image" in caplog.text


def test_a_long_pass_that_runs_out_of_memory_halves_the_default_cache(library, tiny, monkeypatch):
    def is_too_much(ids, params):
        return ids.shape[1] == 256 and params["cache"].max_num_tokens > 9000

    fail_passes(library, monkeypatch, is_too_much, torch.OutOfMemoryError())
    with load(tiny, warmup=True, chunk_size=256, max_batch_size=2) as driver:
        assert loaded_model(driver).cache_size == 8192


def test_a_loads_memory_cap_never_applies_to_other_models(describe, library, monkeypatch):
    fractions, seen_by_others = {0: 1.0, 1: 1.0}, []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", fractions.get)
    monkeypatch.setattr(
        torch.cuda, "set_per_process_memory_fraction", lambda fraction, device: fractions.update({device: fraction})
    )
    monkeypatch.setattr(LIBRARY_LOCK, "yield_to_waiter", lambda: seen_by_others.append(dict(fractions)))

    def capped_load(_model, callback, **_):
        fractions[1] = 0.25
        callback(1, 5)
        raise RuntimeError(f"the load went on under {fractions[1]}")

    monkeypatch.setattr(library.Model, "load", capped_load)
    with pytest.raises(RuntimeError, match=r"under 0\.25"):
        describe()._read_weights(lambda *_: None)
    assert seen_by_others == [fractions] == [{0: 1.0, 1: 1.0}]


def test_each_cache_has_its_own_mode(describe, tiny):
    loaded = describe(cache_mode="6,4", draft_cache_mode="Q8", draft_model_name=str(tiny))
    assert {(layer.k_bits, layer.v_bits) for layer in loaded._cache.layers.values()} == {(6, 4)}
    assert {(layer.k_bits, layer.v_bits) for layer in loaded._draft_cache.layers.values()} == {(8, 8)}


@pytest.mark.skipif(not ON_GPU, reason="the quantised cache is all kernels")
@pytest.mark.parametrize("settings", [{"cache_mode": "Q8"}, {"sysmem_kv_cache": 64}, {"gpu_split": [2]}], ids=str)
def test_gpu_settings_keep_the_distribution(driver, tiny, settings):
    def best(driver):
        return [entry.alternatives[0][1] for entry in driver.run(job(driver, max_tokens=1, logprobs=1)).logprobs]

    with load(tiny, **settings) as other:
        assert best(other) == pytest.approx(best(driver), abs=0.1)


def test_offload_settings_reach_the_library(describe):
    params = describe(cpu_moe_offload_layers=3, cpu_moe_threads=5, ngram_ram=True).model.config.infer_params
    assert (params.moe_cpu_offload, params.moe_cpu_threads, params.ngram_stream_from_disk) == (3, 5, False)
    params = describe(cpu_moe_split_experts=9, embed_stream_from_disk=True).model.config.infer_params
    assert (params.moe_cpu_offload, params.moe_cpu_split, params.embed_stream_from_disk) == (0, 9, True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"reserve_per_device": [96 / 1024], "use_per_device": None, "tensor_p": False}),
        ({"autosplit_reserve": (512, 2048)}, {"reserve_per_device": [0.5, 2]}),
        ({"autosplit_reserve": ()}, {"reserve_per_device": None}),
        ({"gpu_split_auto": False}, {"reserve_per_device": [96 / 1024, -1, -1]}),
        ({"gpu_split": (20, 0, 24)}, {"use_per_device": [20, 0, 24], "reserve_per_device": None}),
        ({"tensor_parallel": True, "tensor_parallel_backend": "nccl"}, {"tensor_p": True, "tp_backend": "nccl"}),
        ({"chunk_size": 1000, "max_batch_size": 3}, {"max_chunk_size": 1024, "max_batch_size": 3}),
    ],
    ids=str,
)
def test_placement_reaches_the_library(describe, library, monkeypatch, settings, expected):
    signature, calls = inspect.signature(library.Model.load_gen), []

    def record(*arguments, **options):
        call = signature.bind(*arguments, **options)
        call.apply_defaults()
        calls.append(call.arguments)
        return ()

    monkeypatch.setattr(library.Model, "load_gen", record)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    describe(warmup=False, **settings)._read_weights(lambda *_: None)
    assert {key: calls[0][key] for key in expected} == expected


def test_no_keyword_is_lost_in_the_librarys_catch_alls(library, tiny, monkeypatch):
    def strict(cls):
        original = cls.__init__
        named = set(inspect.signature(original).parameters)

        def init(self, *arguments, **options):
            seen.append(set(options) - named)
            original(self, *arguments, **options)

        monkeypatch.setattr(cls, "__init__", init)

    seen = []
    strict(library.Generator)
    strict(library.Job)
    with load(tiny) as driver:
        run(driver)
    assert seen == [set(), set()]


@pytest.mark.parametrize(
    ("settings", "rope"),
    [
        ({"rope_scale": 4.0}, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ({"rope_alpha": 8.0}, {"rope_theta": 10000 * 8 ** (64 / 62)}),
        ({"rope_alpha": "auto", "max_seq_len": 16384}, {"rope_theta": 10000 * 3 ** (64 / 62)}),
    ],
    ids=str,
)
def test_rope_settings_equal_the_same_change_to_the_config(driver, tiny, tmp_path, settings, rope):
    from transformers import AutoModelForCausalLM

    prompt = list(range(2, 200))
    reference = AutoModelForCausalLM.from_pretrained(with_config(tiny, tmp_path / "m", **rope), dtype=torch.float32)
    expected = reference(torch.tensor([prompt])).logits[0, -1, : len(driver.tokenizer.pieces)].log_softmax(-1)

    def error(driver):
        (entry,) = driver.run(job(driver, prompt, 1, logprobs=10)).logprobs
        return max(abs(logprob - expected[token_id].item()) for token_id, logprob in entry.alternatives)

    with load(tiny, **settings) as stretched:
        assert error(stretched) < 0.05 < error(driver)


def test_a_models_own_rope_scaling_is_kept(describe, tiny, tmp_path, caplog):
    yarn = {"rope_type": "yarn", "factor": 2.0}
    rope = describe(with_config(tiny, tmp_path / "m", rope_scaling=yarn), rope_alpha=2.0).model.config.rope_settings
    assert (rope.rope_scaling, rope.rope_theta) == (yarn, 10000)
    assert "rope_scale and rope_alpha do not apply" in caplog.text


def test_progress_runs_over_draft_model_and_warm_up(library, tiny, capsys):
    from tabby_backends.exllamav3.loading import LoadedModel

    reports = []
    settings = ExLlamaV3Settings(max_seq_len=300, chunk_size=256, draft_model_name=str(tiny))
    LoadedModel.load(local_source(tiny), settings, lambda *report: reports.append(report)).unload()

    assert reports == sorted(reports)
    assert {total for _, total in reports} == {11}
    assert {done for done, _ in reports} >= {*range(10), 11}
    assert "!!" not in capsys.readouterr().out  # The library marks a failed warm-up pass in this way.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_mode": "mtp"}, "has no multi-token prediction head"),
        ({"draft_model_name": "absent"}, "absent is not a model folder"),
        ({"draft_model_name": "small"}, "must share a tokenizer"),
        ({"draft_model_name": "strange"}, "Unknown architecture Strange"),
        ({"draft_model_name": "empty"}, "embed_tokens"),
    ],
    ids=str,
)
def test_what_cannot_load_is_named(library, tiny, tmp_path, settings, message):
    write_random_llama(tmp_path / "small", vocab_size=256)
    with_config(tiny, tmp_path / "strange", architectures=["Strange"])
    (with_config(tiny, tmp_path / "empty") / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=message), load(tiny, draft_model_dir=str(tmp_path), **settings):
        pass


def test_a_load_that_runs_out_of_memory_frees_what_it_took(library, tiny, monkeypatch):
    built, from_config = [], library.Model.from_config

    def overflow(done, _total):
        if done == 3:
            assert built[-1].modules[1].device is not None
            raise torch.OutOfMemoryError

    monkeypatch.setattr(library.Model, "from_config", lambda config: built.append(from_config(config)) or built[-1])
    with pytest.raises(SetupError, match="Lower cache_size"):
        ExLlamaV3Backend().load(local_source(tiny), ModelFacts(), ExLlamaV3Settings(**QUICK), overflow)
    assert all(module.device is None for model in built for module in model.modules)

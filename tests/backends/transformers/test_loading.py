"""Tests what the backend loads and refuses, where it puts a model, how it sizes the cache, and what it frees."""

import gc
import json
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tabby_backends.transformers import TransformersBackend, TransformersSettings, loading, memory, reading
from tabby_core.api import Job, ModelFacts, ModelSource, SetupError
from tabby_core.models.files.folder import local_source
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import drive
from tests.backends.transformers.tiny import ARCHITECTURES, runner_for, save, tiny_model

BACKEND = TransformersBackend()


@pytest.fixture
def folder(tmp_path):
    return save(tiny_model("llama"), tmp_path)


def edit_config(folder, **entries):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | entries))


def refusal(folder, **settings):
    with pytest.raises(SetupError) as raised:
        BACKEND.load(
            local_source(folder), ModelFacts(), TransformersSettings(isolate=False, **settings), lambda *_: None
        )
    assert "\n" not in str(raised.value)
    return str(raised.value)


def tokens_from(folder):
    with drive(BACKEND, folder, {"isolate": False}) as driver:
        return driver.run(Job(prompt=[5], max_tokens=2)).completion_tokens


def test_choosing_the_backend_imports_nothing_heavy():
    code = """
import pathlib, sys
from tabby_backends.transformers import TransformersBackend, TransformersSettings
from tabby_core.api import ModelSource

backend = TransformersBackend()
assert backend.unavailable() is None
source = ModelSource(pathlib.Path(), ("model.safetensors", "tokenizer.json"), {"model_type": "llama"})
assert backend.score(source, TransformersSettings())
assert not {"numpy", "torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(sys.platform == "win32", reason="models are not isolated on Windows")
def test_by_default_the_model_runs_in_another_process_and_the_server_imports_no_torch(folder):
    code = """
import sys
from tabby_backends.transformers import TransformersBackend
from tabby_core.api import Job
from tabby_core.testing.engines import drive

with drive(TransformersBackend(), sys.argv[1], {"threads": 1}) as driver:
    assert driver.run(Job(prompt=[5], max_tokens=2)).completion_tokens == 2
    assert driver.engine.takes_drafter
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, folder], check=True)


def test_downloads_one_copy_of_the_weights(tmp_path):
    wanted = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
    others = ["consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors", "modeling_own.py"]
    assert BACKEND.weights(ModelSource(tmp_path, (*wanted, *others))) == wanted


def test_loads_shards(tmp_path):
    assert tokens_from(save(tiny_model("llama"), tmp_path, max_shard_size="50KB")) == 2


def test_refuses_exl3_weights(folder):
    assert BACKEND.score(local_source(folder), TransformersSettings()) == 50
    edit_config(folder, quantization_config={"quant_method": "exl3"})
    assert BACKEND.score(local_source(folder), TransformersSettings()) == 0
    assert "exllamav3" in refusal(folder)


@pytest.mark.parametrize("model_type", ["llama", "home_made"])
def test_never_runs_a_models_own_code(folder, model_type):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, model_type=model_type, auto_map=own, attn_implementation="own", experts_implementation="own")
    if model_type == "llama":
        assert tokens_from(folder) == 2
    else:
        assert "own code is never run" in refusal(folder)
    assert not (folder / "ran").exists()


def test_never_reads_pickles(folder):
    weights = load_file(folder / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(folder / "model-unused.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "pytorch_model.bin, and only safetensors are read" in refusal(folder)
    (folder / "model-unused.safetensors").unlink()
    assert "pickled weights" in refusal(folder)


def test_missing_tensors_are_not_made_up(folder):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "missing or not of the config's shape, such as model.norm.weight" in refusal(folder)


def test_a_download_that_was_cut_short_is_one_line(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    assert f"cannot load {folder}" in refusal(folder)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "not a decoder-only"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 48}, "mlp.down_proj.weight"),
    ],
)
def test_a_config_that_does_not_suit_names_the_cause(folder, entries, cause):
    edit_config(folder, **entries)
    assert cause in refusal(folder)


@pytest.mark.parametrize("device", ["cuda:99", "graphics"])
def test_an_absent_device_is_named(folder, device):
    assert f"device '{device}' cannot be used" in refusal(folder, device=device)


@pytest.mark.parametrize("has_accelerate", [True, False])
def test_a_model_goes_straight_to_its_device_if_accelerate_is_installed(folder, monkeypatch, has_accelerate):
    device, device_maps = torch.device("meta"), []

    def from_pretrained(_folder, *, device_map, **_):
        device_maps.append(device_map)
        return tiny_model("llama").to(device_map or "cpu"), {"missing_keys": [], "mismatched_keys": []}

    monkeypatch.setattr(reading, "find_spec", lambda _: has_accelerate)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    assert loading._read_model(local_source(folder), "auto", device).device == device
    assert device_maps == [device if has_accelerate else None]


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_the_automatic_device_is_the_best_that_is_there(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch, "zeros", lambda _size, device: SimpleNamespace(device=torch.device(device)))
    assert reading.choose_device("auto").type == chosen


LAYER_BYTES = 2 * 2 * 8 * 4  # A token has a key and a value in each of 2 heads, of 8 float32 numbers each.


@pytest.mark.parametrize(("model_type", "layers"), [("llama", 2), ("gemma3_text", 1), ("lfm2", 1), ("mamba", 0)])
def test_only_full_attention_makes_the_cache_grow(model_type, layers):
    assert memory.cache_bytes_per_token(tiny_model(model_type)) == layers * LAYER_BYTES


@pytest.mark.parametrize(
    ("room", "settings", "context"),
    [(50_000, {}, 32768), (12_000, {}, 8192), (10, {}, 2048), (10, {"max_seq_len": 20_000}, 20_000)],
)
def test_the_default_context_shrinks_to_fit_the_free_memory(folder, monkeypatch, caplog, room, settings, context):
    caplog.set_level("INFO")
    monkeypatch.setattr(memory, "free_memory", lambda: room * 2 * LAYER_BYTES)
    assert runner_for(folder, device="cpu", **settings).sizes.context == context
    assert f"has a context of {context} tokens" in caplog.text
    assert ("does not fit" in caplog.text) == (context < 20_000)


def test_a_containers_quota_caps_the_default_threads(folder, monkeypatch):
    chosen = []
    monkeypatch.setattr(reading, "cpu_quota", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    runner_for(folder)
    assert chosen == [3]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_closing_frees_every_tensor_without_a_garbage_collection(tmp_path, monkeypatch, model_type):
    def tensors():
        return [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]

    save(tiny_model(model_type), tmp_path)
    runner_for(tmp_path).close()  # The first load may fill caches of the libraries' own.
    gc.collect()
    earlier = {id(tensor): tensor for tensor in tensors()}
    gc.disable()
    try:
        runner = runner_for(tmp_path)
        runner.model.itself = [runner.model]  # Hooks and wrapped methods make such cycles in real models.
        runner.forward([Feed(0, 0, [5, 6], True)])
        held = [weakref.ref(tensor) for tensor in tensors() if id(tensor) not in earlier]
        monkeypatch.setattr(gc, "collect", lambda: pytest.fail("close ran a garbage collection"))
        runner.close()
        assert held
        assert [reference().shape for reference in held if reference() is not None] == []
    finally:
        gc.enable()


def test_no_kernels_are_fetched_from_the_hub(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, wanted, *rest: asked.append(wanted))
    runner_for(folder).close()
    assert asked == [False]

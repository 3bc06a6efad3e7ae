"""Tests LoRA adapters on the real library."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.backends.exllamav3.adapters import TARGETS, complete, load_adapter, merged, serving
from tests.backends.exllamav3.jobs import fail_passes
from tests.backends.exllamav3.weights.models import TINY, write_random_llama
from tests.support.weights.adapters import write_adapter


def test_an_adapter_equals_merged_weights_and_never_meets_another_cache(library, tiny, tmp_path):
    adapter = load_file(write_adapter(tiny, tmp_path / "style", targets=TARGETS) / "adapter_model.safetensors")
    folder = shutil.copytree(tiny, tmp_path / "merged")
    save_file(merged(load_file(tiny / "model.safetensors"), adapter), folder / "model.safetensors")
    with serving(folder, tmp_path) as client:
        expected, _ = complete(client)

    with serving(tiny, tmp_path, disk_cache_dir=tmp_path / ".cache", sysmem_kv_cache=8) as client:
        plain, _ = complete(client)
        assert complete(client)[1] >= 256
        assert load_adapter(client, "style", 0.25).json()["success"] == ["style"]
        assert complete(client) == (pytest.approx(expected, abs=0.03), 0)
        assert expected != pytest.approx(plain, abs=0.03)
        client.post("/v1/lora/unload")
        assert complete(client)[0] == pytest.approx(plain, abs=0.01)


def test_an_adapter_that_would_be_applied_wrongly_is_refused(library, tiny, tmp_path):
    write_adapter(tiny, tmp_path / "dora", use_dora=True)
    write_adapter(tiny, tmp_path / "alora", alora_invocation_tokens=[5])
    write_adapter(tiny, tmp_path / "pissa", init_lora_weights="pissa")
    write_adapter(tiny, tmp_path / "embedding", targets=("embed_tokens",))
    write_adapter(write_random_llama(tmp_path / "big", shape=TINY | {"hidden_size": 256}), tmp_path / "wide")
    write_adapter(write_random_llama(tmp_path / "small", shape=TINY | {"hidden_size": 64}), tmp_path / "narrow")
    pickled = write_adapter(tiny, tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    reasons = {"dora": "use_dora", "embedding": "no linear layer", "wide": "another model", "pickled": "never read"}
    reasons |= {"alora": "alora_invocation_tokens", "pissa": "init_lora_weights is pissa", "narrow": "another model"}
    with serving(tiny, tmp_path) as client:
        for name, reason in reasons.items():
            assert reason in load_adapter(client, name).json()["error"]["message"]
        assert complete(client)


def test_a_model_whose_layers_the_library_pads_takes_its_own_adapter(library, tmp_path):
    folder = write_random_llama(tmp_path / "padded", shape=TINY | {"intermediate_size": 96})
    write_adapter(folder, tmp_path / "style", targets=(*TARGETS, "lm_head"))
    with serving(folder, tmp_path) as client:
        plain, _ = complete(client)
        reply = load_adapter(client, "style")
        assert reply.status_code == 200, reply.text
        assert complete(client)[0] != pytest.approx(plain, abs=0.03)


def test_fused_kernels_are_switched_off_and_any_other_bypass_is_found(library, tiny, tmp_path, monkeypatch):
    from exllamav3.modules import GatedMLP

    class FusedKernel:
        def run_bszN(self, _inputs, outputs):  # noqa: N802
            outputs.zero_()

    def load_fused(module, *arguments, **options):
        load(module, *arguments, **options)
        module.bc = FusedKernel()

    load = GatedMLP.load
    monkeypatch.setattr(GatedMLP, "load", load_fused)
    write_adapter(tiny, tmp_path / "style", targets=TARGETS)
    with serving(tiny, tmp_path) as client:
        assert load_adapter(client, "style").status_code == 200
        monkeypatch.setattr("tabby_backends.exllamav3.adapters._unfuse", lambda _module: None)
        assert "mlp.down_proj in a way that ignores LoRA" in load_adapter(client, "style", 2).json()["error"]["message"]


def test_a_warm_up_pass_that_fails_is_not_taken_for_a_bypass(library, tiny, tmp_path, monkeypatch, caplog):
    fail_passes(library, monkeypatch, lambda ids, _: ids.shape == (1, 48), RuntimeError("no kernel image"))
    write_adapter(tiny, tmp_path / "style", targets=TARGETS)
    with serving(tiny, tmp_path) as client:
        reply = load_adapter(client, "style")
        assert reply.status_code == 200, reply.text
    assert "failed: RuntimeError: no kernel image" in caplog.text

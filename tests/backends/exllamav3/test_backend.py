"""Tests what the backend does before it imports the library: scoring, settings and checking the installation."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from tabby_backends.exllamav3 import ExLlamaV3Backend, installation
from tabby_backends.exllamav3.settings import SAMPLERS, ExLlamaV3Settings, cache_bits
from tabby_core.api import Check, ModelSource
from tests.support.files import ROOT

BACKEND = ExLlamaV3Backend()
LLAMA = {"architectures": ["LlamaForCausalLM"], "hidden_size": 4096}
EXL3 = {"quantization_config": {"quant_method": "exl3"}}


def score(config, files=("model.safetensors",)):
    return BACKEND.score(ModelSource(Path(), files, config), ExLlamaV3Settings())


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA | EXL3, 90),
        ({"text_config": LLAMA} | EXL3, 90),
        (LLAMA, 60),
        (LLAMA | {"hidden_size": 576}, 10),
        (LLAMA | {"architectures": ["GPT2LMHeadModel"]}, 10),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, 10),
        (LLAMA | {"text_config": LLAMA | {"hidden_size_per_layer_input": 256}}, 10),
        (LLAMA | {"text_config": LLAMA | {"hidden_size_per_layer_input": 0}}, 60),
        ({}, 0),
    ],
    ids=str,
)
def test_score(config, expected):
    assert score(config) == expected


def test_only_the_folders_own_safetensors_count():
    assert score(LLAMA, ("model.gguf", "onnx/model.safetensors")) == 0
    files = ("config.json", "consolidated.safetensors", "model-00001-of-00001.safetensors")
    assert BACKEND.weights(ModelSource(Path(), files)) == [files[2]]


def test_the_architectures_read_from_source_are_the_librarys(library):
    from exllamav3.architecture.architectures import get_architectures

    assert installation.architectures() >= set(get_architectures())


def test_without_the_library_an_exl3_model_still_gets_advice(monkeypatch):
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    assert "pip install 'tabby-core[exllamav3]'" in BACKEND.unavailable()
    assert (score(LLAMA | EXL3), score(LLAMA)) == (90, 10)


def test_a_library_that_would_ignore_the_salt_is_refused(monkeypatch):
    monkeypatch.setattr(installation.metadata, "version", lambda _: "1.6.5+cu128.torch2.10.0")
    assert "too old, at version 1.6.5" in BACKEND.unavailable()


@pytest.mark.parametrize(
    ("gpu", "compiled", "compiler", "problem"),
    [(False, True, True, "needs a GPU"), (True, False, False, "GitHub releases"), (True, False, True, None)],
)
def test_says_what_is_missing(monkeypatch, gpu, compiled, compiler, problem):
    monkeypatch.setattr(installation, "has_gpu", lambda: gpu)
    monkeypatch.setattr(installation, "is_compiled", lambda: compiled)
    monkeypatch.setattr(installation, "triton_tools", list)
    monkeypatch.setattr(installation, "build_tools", lambda: [Check("CUDA toolkit", compiler)])
    assert problem in BACKEND.unavailable() if problem else BACKEND.unavailable() is None


@pytest.mark.parametrize(
    ("architecture", "sees"),
    [
        ("LlamaForCausalLM", False),
        ("DFlashDraftModel", True),
        ("Gemma4AssistantForCausalLM", True),
        ("MuseGlimmerAssistantModel", True),
    ],
)
def test_only_a_separate_draft_model_rules_out_images(tmp_path, architecture, sees):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    source = ModelSource(Path(), (), LLAMA | {"vision_config": {}})
    assert BACKEND.has_vision(source, ExLlamaV3Settings(draft_model_name=str(tmp_path))) == sees


def test_a_model_whose_vision_config_is_null_has_no_vision():
    assert not BACKEND.has_vision(ModelSource(Path(), (), LLAMA | {"vision_config": None}), ExLlamaV3Settings())


def test_scoring_and_checking_import_nothing_heavy():
    program = (
        "import sys, tabby_backends.exllamav3 as plugin; assert plugin.installation.architectures();"
        "list(plugin.ExLlamaV3Backend().checks()); plugin.installation.problem();"
        "import tabby_backends.exllamav3.engine;"
        "print({'torch', 'exllamav3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize(("mode", "bits"), [("fp16", None), ("Q4", (4, 4)), ("q8", (8, 8)), ("6, 4", (6, 4))])
def test_cache_modes(mode, bits):
    assert cache_bits(mode) == bits


@pytest.mark.parametrize(
    "keys",
    [
        {"cache_mode": "Q9"},
        {"draft_cache_mode": "8,8,8"},
        {"gpu_split": [0, 0]},
        {"rope_alpha": "large"},
        {"rope_scale": 0},
        {"ngram_corpus": "corpus.sam"},
        {"recurrent_checkpoint_interval": 1000},
        {"cpu_moe_offload_layers": 1, "cpu_moe_split_experts": 1},
        {"cpu_moe_offload_layers": 1, "tensor_parallel": True},
    ],
    ids=str,
)
def test_a_bad_value_names_its_key(keys):
    with pytest.raises(msgspec.ValidationError, match=next(iter(keys))):
        msgspec.convert(keys, ExLlamaV3Settings, strict=False)


def test_the_manual_names_every_key_and_sampler():
    manual = (ROOT / "docs/backends/exllamav3.md").read_text()
    assert [name for name in (*ExLlamaV3Settings.__struct_fields__, *SAMPLERS) if f"`{name}`" not in manual] == []
    assert BACKEND.folder_keys <= set(ExLlamaV3Settings.__struct_fields__)

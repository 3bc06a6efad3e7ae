"""Tests that merged LoRA adapters give peft's own logits, and that one which cannot be merged is refused."""

import json
from copy import deepcopy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tabby_backends.common.adapters import CONFIG, WEIGHTS
from tabby_backends.transformers.adapter_files import read_adapter
from tabby_backends.transformers.adapters import merge_adapters
from tabby_core.api import Adapter, SetupError
from tabby_core.stepping.runner import Feed
from tests.backends.transformers.tiny import assert_fresh, runner_for, save, tiny_model
from tests.backends.transformers.tiny_vision import save_vision_model
from tests.support.weights.adapters import write_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = list(range(60, 80))
EMBEDDINGS = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}


def trained(model, folder, **options):
    """Return peft's model with an adapter of random numbers, which peft itself saves."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    adapted = peft.get_peft_model(deepcopy(model), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def rows_with(folder, *adapters, **settings):
    return runner_for(folder, adapters=adapters, **settings).forward([Feed(0, 0, TOKENS, True)])


@pytest.mark.parametrize(
    ("model_type", "overrides", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"use_rslora": True}),
        ("llama", {}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"^model.layers.1.mlp.*": 1, "v_proj": 20}}),
        ("llama", {}, {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
        ("llama", {}, {"target_modules": EMBEDDINGS}),
        ("llama", {}, {"modules_to_save": [*EMBEDDINGS, "input_layernorm"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"attention_bias": True}, {"bias": "all", "target_modules": ["q_proj"]}),
        ("llama", {"attention_bias": True}, {"lora_bias": True}),
        ("gpt2", {}, {"fan_in_fan_out": True}),
        ("gpt2", {}, {"fan_in_fan_out": True, "use_dora": True}),
        ("gemma3_text", {}, {"target_modules": ["embed_tokens", "k_proj"]}),
    ],
    ids=str,
)
def test_logits_are_pefts(tmp_path, model_type, overrides, options):
    model = tiny_model(model_type, **overrides)
    adapted = trained(model, tmp_path / "lora", **options)
    rows = rows_with(save(model, tmp_path / "model"), Adapter("lora", tmp_path / "lora"))
    assert_fresh(rows, adapted, TOKENS)
    with pytest.raises(AssertionError):
        assert_fresh(rows, model, TOKENS)


def test_several_adapters_add_up_each_with_its_scaling(tmp_path):
    model = tiny_model("llama")
    folder = save(model, tmp_path / "model")
    first = Adapter("first", write_adapter(folder, tmp_path / "first"), 0.5)
    second = Adapter("second", write_adapter(folder, tmp_path / "second", seed=1, targets=("q_proj", "up_proj")), -2)
    adapted = peft.PeftModel.from_pretrained(model, first.path, first.name)
    adapted.load_adapter(second.path, second.name)
    adapted.base_model.set_adapter([first.name, second.name])
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            for adapter in (first, second):
                layer.set_scale(adapter.name, adapter.scaling)
    assert_fresh(rows_with(folder, first, second), adapted, TOKENS)


def test_a_scaling_of_zero_gives_the_base_model_whatever_the_adapter_holds(tmp_path):
    model = tiny_model("llama")
    trained(model, tmp_path / "lora", use_dora=True, modules_to_save=["lm_head"])
    assert_fresh(rows_with(save(model, tmp_path / "model"), Adapter("lora", tmp_path / "lora", 0)), model, TOKENS)


@pytest.mark.parametrize("vision", [True, False])
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_an_adapter_of_a_vision_model_applies_with_and_without_vision(tmp_path, model_type, vision):
    model, _ = save_vision_model(model_type, tmp_path / "model")
    adapted = trained(model, tmp_path / "lora")
    assert_fresh(rows_with(tmp_path / "model", Adapter("lora", tmp_path / "lora"), vision=vision), adapted, TOKENS)


@pytest.fixture
def lora(tmp_path):
    return write_adapter(save(tiny_model("llama"), tmp_path), tmp_path / "lora")


def edit_tensors(lora, change):
    tensors = change({name: tensor.clone() for name, tensor in load_file(lora / WEIGHTS).items()})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, lora / WEIGHTS)


def refusal(lora, model=None):
    with pytest.raises(SetupError, match="cannot apply the LoRA adapter 'mine'") as raised:
        merge_adapters(model or tiny_model("llama"), [read_adapter(Adapter("mine", lora))], text_only=False)
    return str(raised.value)


def test_older_layer_names_and_a_config_saved_on_windows_change_nothing(lora):
    (expected,) = rows_with(lora.parent, Adapter("lora", lora))
    edit_tensors(
        lora, lambda old: {k.replace("model.layers", "language_model.model.layers"): v for k, v in old.items()}
    )
    (lora / CONFIG).write_text((lora / CONFIG).read_text().replace(",", ",\r\n"), encoding="utf-8-sig")
    assert (rows_with(lora.parent, Adapter("lora", lora))[0] == expected).all()


def test_the_state_key_changes_with_the_adapters_their_scalings_and_their_files(lora):
    def key(*scalings):
        return runner_for(lora.parent, adapters=[Adapter("lora", lora, scaling) for scaling in scalings]).state_key

    keys = [key(), key(1.0), key(0.5), key(1.0, 1.0)]
    assert key(1.0) == keys[1]
    write_adapter(lora.parent, lora, rank=2)
    assert len({*keys, key(1.0)}) == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda old: {k.replace("q_proj", "query"): v for k, v in old.items()}, "query, and the model has no such"),
        (lambda old: {k.replace(".layers", ".vision_model.layers"): v for k, v in old.items()}, "no such layer"),
        (lambda old: {k: v[:, :-1] if "_A" in k else v for k, v in old.items()}, "where the model has [32, 32]"),
        (lambda old: {k: v[:-1] if "_A" in k else v for k, v in old.items()}, "not of one rank"),
        (lambda old: {k: v for k, v in old.items() if "_A" in k}, "not exactly lora_A and lora_B"),
        (lambda old: {k: v / 0 for k, v in old.items()}, "not a number"),
        (lambda old: old | {"lm_head.weight": torch.zeros(260, 32)}, "shape [260, 32] for lm_head"),
        (lambda old: old | {"lm_head.lora_E": torch.zeros(1)}, "lm_head.lora_E, which the model lacks"),
        (lambda _: {}, "no tensor for any layer"),
    ],
)
def test_tensors_that_do_not_fit_are_named(lora, change, cause):
    edit_tensors(lora, change)
    assert cause in refusal(lora)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"alora_invocation_tokens": [5]}, "uses alora_invocation_tokens"),
        ({"use_an_unset_variant": None, "use_a_new_variant": True}, "uses use_a_new_variant"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is pissa"),
        ({"use_dora": True}, "DoRA's magnitudes"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, f"{CONFIG} is not valid"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(lora, entries, cause):
    (lora / CONFIG).write_text(json.dumps(json.loads((lora / CONFIG).read_bytes()) | entries))
    assert cause in refusal(lora)


def test_files_that_are_cut_short_pickled_or_missing_are_named(lora):
    assert "needs a folder" in refusal(lora / WEIGHTS)
    torch.save({name: tensor.clone() for name, tensor in load_file(lora / WEIGHTS).items()}, lora / "adapter_model.bin")
    (lora / WEIGHTS).write_bytes((lora / WEIGHTS).read_bytes()[:-9])
    assert "header" in refusal(lora)
    (lora / WEIGHTS).unlink()
    assert "pickled weights are never read" in refusal(lora)
    (lora / CONFIG).unlink()
    assert f"it has no {CONFIG}" in refusal(lora)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_are_refused(lora, dtype):
    model = tiny_model("llama")
    layer = model.model.layers[1].self_attn.v_proj
    layer.weight = torch.nn.Parameter(layer.weight.detach().to(dtype), requires_grad=False)
    assert "model.layers.1.self_attn.v_proj are quantised" in refusal(lora, model)

"""Tests that every runner and every tuned layer gives the same output as transformers' own code."""

import random

import pytest
import torch
import transformers

from tabby_backends.transformers import TransformersBackend
from tabby_backends.transformers.linear import BlockedLinear, FusedLinear, HalfLinear, tune_for_cpu
from tabby_backends.transformers.probes import can_pack, forgets_between_chunks
from tabby_core.api import Job, Sampling
from tabby_core.testing.engines import drive
from tests.backends.transformers.tiny import ARCHITECTURES, SHAPE, generate, save, tiny_model

LENGTH = 10
SETTINGS = {"dtype": "float32", "chunk_size": 24, "threads": 1, "isolate": False}
on_x86 = pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="weights are packed only on x86")


def job(prompt):
    return Job(prompt=prompt, max_tokens=LENGTH, sampling=Sampling(temperature=0))


def check_against_generate(model, folder):
    tokens = random.Random(0).choices(range(3, 250), k=300)
    alone, *batch = tokens[:40], tokens[40:41], tokens[50:57], tokens[60:93], tokens[100:225]
    with drive(TransformersBackend(), save(model, folder), SETTINGS) as driver:
        reply = driver.run(job(alone)).token_ids
        assert reply == generate(model, alone, LENGTH)

        prompts = [alone + reply + tokens[:5], alone[:36] + tokens[:5], *batch]
        outcomes = driver.run_together([job(prompt) for prompt in prompts])
        assert [outcome.token_ids for outcome in outcomes] == [generate(model, prompt, LENGTH) for prompt in prompts]
        assert outcomes[0].done.cached_tokens == len(alone + reply) - 1
        assert outcomes[1].done.cached_tokens >= len(alone) - 8


@pytest.mark.parametrize("model_type", [*ARCHITECTURES, "gpt2", "mamba"])
def test_greedy_output_is_generates_alone_in_a_batch_and_from_the_cache(model_type, tmp_path):
    check_against_generate(tiny_model(model_type), tmp_path)


def test_a_vision_language_model_is_served_for_text(tmp_path):
    torch.manual_seed(0)
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Mistral3Config(
        text_config=SHAPE | {"model_type": "mistral", "vocab_size": 256, "sliding_window": None},
        vision_config=vision | {"num_attention_heads": 2},
        image_token_index=255,
        tie_word_embeddings=False,
    )
    check_against_generate(transformers.AutoModelForImageTextToText.from_config(config).eval(), tmp_path)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_only_plain_full_attention_is_packed(model_type):
    assert can_pack(tiny_model(model_type)) == (model_type in {"llama", "qwen3_moe"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_prompts_are_read_in_chunks(model_type, dtype):
    assert not forgets_between_chunks(tiny_model(model_type).to(dtype))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}),  # It has attention sinks.
        ("gemma2", {"layer_types": ["full_attention"] * 2}),  # It caps the attention scores.
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_full_attention_with_a_twist_is_not_packed(model_type, overrides):
    assert not can_pack(tiny_model(model_type, **overrides))


def test_a_model_whose_tokens_meet_outside_attention_is_not_packed():
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: output.cumsum(1))
    assert not can_pack(model)


@on_x86
@pytest.mark.parametrize("kind", [HalfLinear, BlockedLinear])
def test_a_packed_layer_is_the_same_layer(kind):
    torch.manual_seed(0)
    weight, bias, hidden = torch.randn(24, 40).half().float(), torch.randn(24), torch.randn(1, 3, 40)
    layer = kind(weight.clone(), bias)
    torch.testing.assert_close(layer(hidden), hidden @ weight.T + bias)
    assert torch.equal(layer.weight, weight)


@on_x86
def test_fused_layers_are_right_whatever_their_inputs_and_order():
    model = tiny_model("llama", mlp_bias=True).requires_grad_(False)
    mlp = model.model.layers[0].mlp
    originals = {name: getattr(mlp, name) for name in ("gate_proj", "up_proj")}
    for layer in originals.values():
        layer.bias.normal_()
    tune_for_cpu(model, may_widen=False)
    assert isinstance(mlp.up_proj, FusedLinear)
    first, second = torch.randn(2, 1, 3, 32)
    for name, hidden in [("gate_proj", first), ("up_proj", second), ("up_proj", second), ("gate_proj", second)]:
        torch.testing.assert_close(getattr(mlp, name)(hidden), originals[name](hidden))
    assert torch.equal(mlp.up_proj.weight, originals["up_proj"].weight)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "lfm2"])
@pytest.mark.parametrize("capabilities", [torch.cpu.get_capabilities, dict], ids=["this CPU", "no 16-bit arithmetic"])
def test_half_precision_stays_close_to_float32(model_type, dtype, capabilities, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", capabilities)
    model, prompt = tiny_model(model_type, initializer_range=0.1).bfloat16(), list(range(5, 25))
    with drive(TransformersBackend(), save(model, tmp_path), SETTINGS | {"dtype": dtype}) as driver:
        (entry,) = driver.run(Job(prompt=prompt, max_tokens=1, logprobs=20)).logprobs
    expected = model.float()(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).tolist()
    assert dict(entry.alternatives) == pytest.approx({id_: expected[id_] for id_, _ in entry.alternatives}, abs=0.1)


def test_real_weights_give_generates_output(smollm2):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    with drive(TransformersBackend(), smollm2, SETTINGS) as driver:
        prompts = [driver.prompt(text) for text in ("The capital of France is", "def fibonacci(n):\n    if n < 2:")]
        outcomes = driver.run_together([job(prompt) for prompt in prompts])
    assert [outcome.token_ids for outcome in outcomes] == [generate(model, prompt, LENGTH) for prompt in prompts]

"""Tests LoRA adapters against a model into whose weights they were merged, and through the server."""

from contextlib import closing

import gguf
import pytest

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.companions import Companions
from tabby_core.api import Adapter, ModelFacts, SetupError
from tabby_core.stepping.runner import Feed
from tests.backends.llamacpp.tiny import ADAPTED, write_tiny, write_tiny_adapter
from tests.support.client import served

pytestmark = pytest.mark.llamacpp

PROMPT = list(range(3, 103))


def logits(file, *adapters):
    from tabby_backends.llamacpp.loading import load_runner

    arguments = (
        ModelFacts(context_length=256),
        LlamaCppSettings(threads=1),
        Companions(adapters=adapters),
        lambda *_: None,
    )
    with closing(load_runner(file, *arguments)) as runner:
        return runner.forward([Feed(0, 0, PROMPT, True)])[0].copy()


def test_several_scaled_adapters_give_the_logits_of_the_merged_weights(tmp_path):
    file, merged = write_tiny("llama", tmp_path / "tiny.gguf"), write_tiny("llama", tmp_path / "merged.gguf")
    adapters = [Adapter("a", tmp_path / "a.gguf", 0.5), Adapter("b", tmp_path / "b.gguf", -1.5)]
    (matrix,) = [tensor.data for tensor in gguf.GGUFReader(merged, "r+").tensors if tensor.name == ADAPTED]
    for seed, adapter in enumerate(adapters, 1):
        matrix += adapter.scaling * write_tiny_adapter(adapter.path, seed=seed)
    assert logits(file, *adapters) == pytest.approx(logits(merged), abs=0.02)
    assert logits(file) != pytest.approx(logits(merged), abs=0.5)


def test_an_adapter_for_another_model_is_named(tmp_path):
    write_tiny_adapter(tmp_path / "a.gguf", architecture="gemma3")
    with pytest.raises(SetupError, match=r"cannot load the LoRA 'a'.*arch mismatch"):
        logits(write_tiny("llama", tmp_path / "tiny.gguf"), Adapter("a", tmp_path / "a.gguf"))


def test_a_switch_changes_a_cached_prompts_output_and_removal_restores_it(tmp_path):
    loras = tmp_path / "loras"
    (loras / "style").mkdir(parents=True)
    write_tiny_adapter(loras / "style" / "style-F32.gguf")
    (loras / "peft").mkdir()
    (loras / "peft" / "adapter_config.json").write_text("{}")
    model = {"model_name": write_tiny("llama", tmp_path / "tiny.gguf"), "threads": 1, "isolate": False}
    model |= {"disk_cache_dir": str(tmp_path / "cache")}
    with served({"model": model, "lora": {"lora_dir": loras}}) as client:

        def switch(**adapters):
            """Both routes call `services.models.switch_adapters`."""
            client.post("/v1/lora/unload").raise_for_status()
            listed = [{"name": name, "scaling": scaling} for name, scaling in adapters.items()]
            return client.post("/v1/lora/load", json={"loras": listed}).text if listed else ""

        def ask():
            body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0, "ban_eos_token": True}
            answer = client.post("/v1/completions", json=body).json()
            cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            return pytest.approx(answer["choices"][0]["logprobs"]["token_logprobs"], abs=0.02), cached

        plain, _ = ask()
        assert ask()[1] == 99
        switch(style=1.0)
        adapted, cached = ask()
        assert (adapted.expected == plain, cached) == (False, 0)
        switch(style=2.0)
        stronger, cached = ask()
        assert (stronger.expected == adapted, cached) == (False, 0)
        switch()
        restored, cached = ask()
        assert (restored.expected == plain, cached) == (True, 99)

        assert "convert_lora_to_gguf.py" in switch(peft=1.0)
        assert ask()[0].expected == plain

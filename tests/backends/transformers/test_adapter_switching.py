"""Tests through the server that a change of LoRA adapters never reuses a cache that was computed with other weights."""

import pytest

from tests.backends.transformers.tiny import save, tiny_model
from tests.backends.transformers.tiny_vision import byte_tokenizer
from tests.support.client import served
from tests.support.weights.adapters import write_adapter

PROMPT = list(range(3, 203))


@pytest.mark.parametrize("has_disk_cache", [False, True])
def test_an_adapter_changes_a_cached_prompts_output_and_removing_it_restores_that(tmp_path, has_disk_cache):
    folder = save(tiny_model("llama", vocab_size=320), tmp_path / "model")
    byte_tokenizer().save_pretrained(folder)  # A small vocabulary makes each load quick.
    write_adapter(folder, tmp_path / "loras" / "style", size=0.3)
    write_adapter(save(tiny_model("llama", hidden_size=16), tmp_path / "other"), tmp_path / "loras" / "unfit")
    model = {"model_name": folder, "backend": "transformers", "isolate": False, "threads": 1}
    model |= {"disk_cache_dir": tmp_path / "cache"} if has_disk_cache else {}

    with served({"model": model, "lora": {"lora_dir": tmp_path / "loras"}}) as client:

        def complete():
            reply = client.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 16, "temperature": 0}).json()
            return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        def load(name, scaling=1.0):
            """This route, like the one that unloads, calls `services.models.switch_adapters`."""
            return client.post("/v1/lora/load", json={"loras": [{"name": name, "scaling": scaling}]})

        plain, _ = complete()
        assert complete() == (plain, True)

        texts = {plain}
        for scaling in (1.0, 0.5):
            assert load("style", scaling).json()["success"] == ["style"]
            text, was_cached = complete()
            assert not was_cached
            assert text not in texts
            texts.add(text)

        assert "trained for another model" in load("unfit").json()["error"]["message"]
        assert complete()[0] == text

        assert client.post("/v1/lora/unload").is_success
        assert complete() == (plain, has_disk_cache)

"""Shorthand for serving a model with a LoRA adapter, and for merging one into its weights."""

from tests.backends.exllamav3.jobs import QUICK
from tests.support.client import served

PROMPT = "The weather in the city is sunny. " * 40


TARGETS = ("q_proj", "v_proj", "gate_proj", "down_proj")


def serving(folder, tmp_path, **keys):
    model = {"model_name": str(folder), "backend": "exllamav3", **QUICK, "max_seq_len": 1024, "chunk_size": 256}
    return served({"model": model | keys, "lora": {"lora_dir": tmp_path}})


def complete(client):
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "logprobs": 0}
    reply = client.post("/v1/completions", json=body).json()
    return reply["choices"][0]["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def load_adapter(client, name, scaling=1):
    return client.post("/v1/lora/load", json={"loras": [{"name": name, "scaling": scaling}]})


def merged(weights, adapter):
    """Return the weights with the adapter added at a scaling of 0.25."""
    for name in weights:
        stem = "base_model.model." + name.removesuffix("weight")
        if stem + "lora_A.weight" in adapter:
            change = 0.25 * 8 / 4 * adapter[stem + "lora_B.weight"] @ adapter[stem + "lora_A.weight"]
            weights[name] = weights[name] + change
    return {name: weight.half().clone() for name, weight in weights.items()}

"""The exllamav3 backend over HTTP, against the library's bare `Generator` loop. It needs a GPU.

Name a model folder as the argument. Without it, random EXL3 weights of 4 bits are used, in the shape of an 8B Llama.
Both sides are loaded at once, which then takes 12 GB of the GPU's memory.
"""

import json
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tabby_backends.exllamav3 import ExLlamaV3Backend, load_batch
from tabby_backends.exllamav3.settings import ExLlamaV3Settings
from tabby_core.models.files.folder import local_source
from tests.benchmarks.streams import compare, fresh_prompts, rates, served
from tests.support.process import TABBY_CORE, serve_process

WORKLOADS = [(1, 128, 5), (8, 96, 5), (32, 64, 5)]  # streams, tokens, rounds
SETTINGS = {"max_seq_len": 1024, "cache_size": 32 * 256, "max_batch_size": 32}
EIGHT_BILLION = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}


def write_model(folder, shape=EIGHT_BILLION, vocab_size=128256):
    import torch
    from safetensors.torch import save_file

    from tests.backends.exllamav3.weights.models import write_random_llama, write_tokenizer
    from tests.backends.exllamav3.weights.quantised import mark_as_exl3, random_linear

    write_tokenizer(write_random_llama(folder), (), vocab_size)
    config = json.loads((folder / "config.json").read_text()) | shape
    (folder / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 8, "vocab_size": vocab_size}))
    mark_as_exl3(folder)
    width, inner = shape["hidden_size"], shape["intermediate_size"]
    kv_width = 8 * width // shape["num_attention_heads"]
    sizes = {"self_attn.q": (width, width), "self_attn.k": (kv_width, width), "self_attn.v": (kv_width, width)}
    sizes |= {"self_attn.o": (width, width), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    layer = {f"{name}_layernorm.weight": torch.ones(width).half() for name in ("input", "post_attention")}
    for name, size in (sizes | {"mlp.down": (width, inner)}).items():
        layer |= random_linear(f"{name}_proj", *size)
    for index in range(shape["num_hidden_layers"]):  # All layers are alike, which makes no difference to the time.
        save_file({f"model.layers.{index}.{k}": v for k, v in layer.items()}, folder / f"layer-{index}.safetensors")
    ends = {
        "model.embed_tokens.weight": torch.randn(vocab_size, width).half(),
        "model.norm.weight": torch.ones(width).half(),
    }
    save_file(ends | random_linear("lm_head", vocab_size, width, bits=6, gain=3), folder / "model.safetensors")
    return folder


@contextmanager
def bare_loop(folder, settings):
    """Give a function that takes a number of streams, and returns a generator for `rates`."""
    batch = load_batch(local_source(folder), ExLlamaV3Settings(**settings), lambda *_: None)
    import exllamav3

    batch.close_generator()
    model = batch.model
    generator = exllamav3.Generator(model.model, model._cache, model.tokenizer, max_batch_size=model.max_batch_size)

    def generate(streams, tokens):
        for prompt in fresh_prompts(streams):
            generator.enqueue(exllamav3.Job(model.tokenizer.encode(prompt), tokens, sampler=exllamav3.ArgmaxSampler()))
        count = 0
        while generator.num_remaining_jobs():
            count += sum(result["new_tokens"] for result in generator.iterate() if result["eos"])
        return count

    try:
        yield lambda streams: lambda tokens: generate(streams, tokens)
    finally:
        generator.close()
        batch.close()


def measure(folder, settings=SETTINGS, workloads=WORKLOADS, program=TABBY_CORE):
    # Random weights soon repeat themselves, which would make drafts look better than they are.
    entry = {"model_name": folder, "backend": "exllamav3", "speculation": False, "draft_mode": "disabled"} | settings
    with (
        bare_loop(folder, settings | {"draft_mode": "disabled"}) as bare,
        serve_process({"model": entry}, program=program) as server,
    ):
        for streams, tokens, rounds in workloads:
            ours, theirs = rates([served(server, streams), bare(streams)], tokens, rounds)
            compare(f"exllamav3 over HTTP / bare Generator, {streams} streams", ours, theirs, at_least=0.95)


def main():
    if problem := ExLlamaV3Backend().unavailable():
        print(f"exllamav3 over HTTP / bare Generator: not measured. {problem}")
    elif len(sys.argv) > 1:
        measure(Path(sys.argv[1]).resolve())
    else:
        with tempfile.TemporaryDirectory() as scratch:
            measure(write_model(Path(scratch, "random-8b")))


if __name__ == "__main__":
    main()

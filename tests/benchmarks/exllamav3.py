"""The exllamav3 backend over HTTP, against the library's bare `Generator` loop. It needs a GPU.

Name a model folder as the argument, best an EXL3 one. Without it, random FP16 weights of a 1B Llama's shape are used.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from tabby_backends.exllamav3 import ExLlamaV3Backend
from tabby_backends.exllamav3.settings import ExLlamaV3Settings
from tabby_core.models.files.folder import local_source
from tests.benchmarks.report import report
from tests.support.process import TABBY_CORE, serve_process

STREAMS = (1, 32)
TOKENS = 256
ROUNDS = 4  # the best counts; the first also warms up
SETTINGS = {"max_seq_len": 1024, "cache_size": 32 * 512, "max_batch_size": 32}
ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "heads": 32, "kv_heads": 8}


def prompts(streams):
    return [f"{index}. The weather in the city is" for index in range(streams)]


def best_rate(generate, streams, tokens, rounds):
    """Tokens a second, where `generate` runs every stream to its end and returns how many tokens came."""
    rates = []
    for _ in range(rounds):
        started = time.perf_counter()
        count = generate(prompts(streams), tokens)
        rates.append(count / (time.perf_counter() - started))
        assert count == streams * tokens
    return max(rates)


def bare_rates(folder, settings, stream_counts, tokens, rounds):
    from exllamav3 import ArgmaxSampler, Job

    from tabby_backends.exllamav3.loading import LoadedModel

    loaded = LoadedModel.load(local_source(folder), ExLlamaV3Settings(**settings), lambda *_: None)
    generator = loaded.new_generator()

    def generate(texts, tokens):
        for text in texts:
            generator.enqueue(Job(loaded.tokenizer.encode(text), max_new_tokens=tokens, sampler=ArgmaxSampler()))
        count = 0
        while generator.num_remaining_jobs():
            count += sum(result["new_tokens"] for result in generator.iterate() if result["eos"])
        return count

    try:
        return [best_rate(generate, streams, tokens, rounds) for streams in stream_counts]
    finally:
        generator.close()
        loaded.unload()


def served_rates(folder, settings, stream_counts, tokens, rounds, program=TABBY_CORE):
    async def stream(session, text, tokens):
        body = {"prompt": text, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post("/v1/completions", json=body | streaming) as response:
            *_, usage, _done = (await response.read()).strip().split(b"\n\n")
        return json.loads(usage.removeprefix(b"data:"))["usage"]["completion_tokens"]

    async def generate(texts, tokens):
        async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
            return sum(await asyncio.gather(*(stream(session, text, tokens) for text in texts)))

    config = {"model": {"model_name": folder, "backend": "exllamav3"} | settings}
    with serve_process(config, program=program) as server:
        return [
            best_rate(lambda *work: asyncio.run(generate(*work)), streams, tokens, rounds) for streams in stream_counts
        ]


def compare(folder, settings=SETTINGS, stream_counts=STREAMS, tokens=TOKENS, rounds=ROUNDS, program=TABBY_CORE):
    bare = bare_rates(folder, settings, stream_counts, tokens, rounds)
    served = served_rates(folder, settings, stream_counts, tokens, rounds, program)
    for streams, baseline, ours in zip(stream_counts, bare, served, strict=True):
        detail = f"{ours:.0f} against {baseline:.0f} tokens/s"
        report(f"exllamav3 over HTTP / bare Generator, {streams} streams", ours / baseline, detail, at_least=0.98)


def main():
    if problem := ExLlamaV3Backend().unavailable():
        print(f"exllamav3 over HTTP / bare Generator: not measured. {problem}")
    elif len(sys.argv) > 1:
        compare(Path(sys.argv[1]).resolve())
    else:
        from tests.backends.exllamav3.models import write_random_llama

        with tempfile.TemporaryDirectory() as scratch:
            compare(write_random_llama(Path(scratch, "random-1b"), vocab_size=128256, shape=ONE_BILLION))


if __name__ == "__main__":
    main()

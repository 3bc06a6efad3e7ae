"""Embeddings over HTTP against sentence-transformers in this process: speed on 1,000 sentences, and agreement.

Name backends as arguments to measure only those.
"""

import base64
import pydoc_data.topics
import random
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from sentence_transformers import SentenceTransformer

from tests.benchmarks.report import report
from tests.support.process import serve_process
from tests.support.weights.embedding_gguf import MINILM, hub_folder, minilm_gguf

SENTENCES = 1000
ROUNDS = 15
CLIENTS = 16


def sentences():
    """Prose from the language reference that comes with Python."""
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = set(re.findall(r"[A-Z][^.*=|>+]{20,300}\.", prose))
    return random.Random(0).sample(sorted(found), SENTENCES)


def embed(client, texts):
    """As OpenAI's SDK does, this asks for base64. Decoding it counts in the time."""
    reply = client.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).raise_for_status()
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply.json()["data"]])


def embed_singly(client, texts):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return np.concatenate(list(pool.map(lambda text: embed(client, [text]), texts)))


def alternated_times(*runs):
    """Each round times every run once, and begins with another than the round before."""
    times = {run: [] for run in runs}
    for number in range(ROUNDS):
        for run in runs[number % len(runs) :] + runs[: number % len(runs)]:
            started = time.perf_counter()
            run()
            times[run].append(time.perf_counter() - started)
    return times.values()


def measure(backend, client, reference, texts):
    cosine = (embed(client, texts) * reference.encode(texts)).sum(axis=1).min()
    report(f"{backend}: lowest cosine with sentence-transformers", 100 * cosine, unit="%", at_least=99.9)
    theirs, whole, singly = alternated_times(
        lambda: reference.encode(texts), lambda: embed(client, texts), lambda: embed_singly(client, texts)
    )
    for label, ours, target in (("one request", whole, 0.95), (f"{CLIENTS} clients, singly", singly, None)):
        ratios = [baseline / seconds for baseline, seconds in zip(theirs, ours, strict=True)]
        rates = " against ".join(f"{len(texts) / statistics.median(times):.0f}" for times in (ours, theirs))
        detail = f"{rates} sentences/s; rounds from {min(ratios):.2f} to {max(ratios):.2f}"
        report(f"{backend}, {label} / sentence-transformers", statistics.median(ratios), detail, at_least=target)


def main():
    texts, reference = sentences(), SentenceTransformer(str(hub_folder(MINILM)), device="cpu")
    models = {"transformers": lambda: hub_folder(MINILM), "llamacpp": minilm_gguf}
    for backend in sys.argv[1:] or models:
        keys = {"model_name": models[backend](), "max_seq_len": reference.max_seq_length}
        with serve_process({"model": keys}) as server, httpx.Client(base_url=server.url, timeout=600) as client:
            measure(backend, client, reference, texts)


if __name__ == "__main__":
    main()

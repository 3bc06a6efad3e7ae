"""Compares greedy streams over HTTP with a library's own loop. The two take turns, so that load hits both alike."""

import json
import math
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median

from tests.benchmarks.report import report

_serial = count(100)


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return response.read()


def served(server, streams, **fields):
    """A generator for `rates` that reads that many streams from the server at once."""

    def stream(prompt, tokens, salt):
        # A new salt keeps our drafts from copying an earlier reply, which a greedy model may repeat.
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ban_eos_token": True, **fields}
        body["cache_salt"] = salt
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        *_, last, _done = post(server.url + "/v1/completions", body | streaming).strip().split(b"\n\n")
        return json.loads(last.removeprefix(b"data:"))["usage"]["completion_tokens"]

    def generate(tokens):
        with ThreadPoolExecutor(streams) as pool:
            return sum(pool.map(stream, fresh_prompts(streams), [tokens] * streams, [str(time.time())] * streams))

    return generate


def fresh_prompts(streams):
    """Of equal length, and new each time, so that neither side gains from padding or a cache."""
    return [f"{str(next(_serial))[::-1]} years ago" for _ in range(streams)]


def rates(generators, tokens, rounds):
    """Tokens a second of each generator in each round. A generator makes `tokens` a stream, and returns the total."""
    for generate in generators:
        generate(4)
    table = [[] for _ in generators]
    for number in range(rounds):
        # The order alternates, because a run may be slowed by the threads of the one before it.
        for generate, row in list(zip(generators, table, strict=True))[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            row.append(generate(tokens) / (time.perf_counter() - started))
    return table


def compare(measure, ours, baseline, at_least=None, counted="tokens"):
    """Report the median of the rounds' ratios, their range, and a distribution-free 95% confidence interval."""
    ratios = sorted(mine / theirs for mine, theirs in zip(ours, baseline, strict=True))
    outside = max(0, math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))) - 1)
    interval = f"95% interval {ratios[outside]:.3f}x to {ratios[-1 - outside]:.3f}x"
    spread = f"rounds from {ratios[0]:.2f}x to {ratios[-1]:.2f}x"
    detail = f"{median(ours):.0f} against {median(baseline):.0f} {counted}/s; {interval}; {spread}"
    report(measure, median(ratios), detail, at_least=at_least)

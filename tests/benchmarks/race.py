"""SmolLM3-3B as Q4_0, greedy and over HTTP, on the llamacpp backend and on a natively built llama-server.

    python -m tests.benchmarks.race [--tuning] [PART...]

tabby-core gets chat requests, so its template, grammar and parser are all at work. llama-server gets the same prompt
as raw text, and does none of that. Each case goes once to each server, in an order that rotates, because a server that
had seen the reply before could draft all of it.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import psutil

from tabby_core.prompt.escaping import unescaped
from tests.benchmarks import race_work as work
from tests.benchmarks.race_setup import native_llama_server, smollm3_gguf
from tests.benchmarks.report import report
from tests.benchmarks.streams import post
from tests.support.inspection import conversation_of, read_model
from tests.support.process import free_port, healthy_process, serve_process
from tests.support.weights.hub import hub_model

THREADS = psutil.cpu_count(logical=False)
CONTEXT = 8192
STOCK = "as it comes"
PEER_FLAGS = {
    STOCK: "",
    "--spec-default": "--spec-default",
    "ngram-simple 3/8": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8",
}
GREEDY = {"temperature": 0, "enable_thinking": False}
_turns = count()


@cache
def template_model():
    return read_model(hub_model("HuggingFaceTB/SmolLM3-3B", "*.json", "*.jinja"))


class Ours:
    name = "tabby-core"

    def __init__(self, server):
        self.url = server.url

    def ask(self, request):
        """Return how many tokens came. The whole answer is kept in `last`."""
        self.last = json.loads(post(self.url + "/v1/chat/completions", request | GREEDY))
        return self.last["usage"]["completion_tokens"]


class Peer:
    def __init__(self, name, server):
        self.name, self.url = name, server.url

    def ask(self, request):
        rendered = template_model().chat.render(conversation_of(request | GREEDY))
        prompt = unescaped(rendered.head)
        body = {"prompt": prompt, "max_tokens": request["max_tokens"], "temperature": 0}
        body["ignore_eos"] = request.get("ignore_eos", False)
        answer = json.loads(post(self.url + "/v1/completions", body))
        self.last = answer
        return answer["usage"]["completion_tokens"] - (answer["choices"][0]["finish_reason"] == "stop")


@contextmanager
def our_server(**keys):
    model = {"model_name": smollm3_gguf(), "threads": THREADS, "max_seq_len": CONTEXT, "cache_size": CONTEXT}
    with serve_process({"model": model | keys}) as server:
        ours = Ours(server)
        ours.ask(work.chat("Hello.", 8))
        yield ours
        server.process.terminate()
        server.process.wait()


@contextmanager
def peer_server(name):
    port = free_port()
    command = [native_llama_server(), "--model", smollm3_gguf(), "--port", port, "--threads", THREADS]
    command += ["--ctx-size", CONTEXT, "--parallel", 8, "--kv-unified", *PEER_FLAGS[name].split()]
    with (
        tempfile.TemporaryDirectory() as folder,
        healthy_process(list(map(str, command)), port, Path(folder)) as server,
    ):
        peer = Peer(name, server)
        peer.ask(work.chat("Hello.", 8))
        yield peer


def timed(server, requests):
    """Send the requests at once. Return the seconds until all have ended, and their tokens."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        tokens = sum(pool.map(server.ask, requests))
    return time.perf_counter() - started, tokens


def in_turn(servers):
    first = next(_turns) % len(servers)
    return servers[first:] + servers[:first]


def compare(label, rates, targets, unit="tokens/s"):
    ours, peers = rates[Ours.name], {name: rate for name, rate in rates.items() if name != Ours.name}
    best = max(peers, key=peers.get)
    report(f"{label} / {STOCK}", ours / peers[STOCK], f"{ours:.1f} and {peers[STOCK]:.1f} {unit}", at_least=targets[0])
    report(f"{label} / best settings", ours / peers[best], f"{peers[best]:.1f} with {best}", at_least=targets[1])


def race(servers, label, cases, targets, prefill):
    """Each case is a list of requests to send at once. Their prompts are read first, and that is timed apart."""
    totals = {server.name: [0, 0] for server in servers}
    for requests in cases:
        for server in in_turn(servers):
            prefill[server.name] += timed(server, [request | {"max_tokens": 1} for request in requests])[0]
            seconds, tokens = timed(server, requests)
            totals[server.name] = [totals[server.name][0] + seconds, totals[server.name][1] + tokens]
            print(
                f"    {server.name}: {tokens} tokens in {seconds:.1f} s, after {server.last['usage']['prompt_tokens']}",
                file=sys.stderr,
            )
    compare(label, {name: tokens / seconds for name, (seconds, tokens) in totals.items()}, targets)


def agent(servers):
    """Record a coding agent's conversation on tabby-core, and replay its requests on the others.

    They must write as many tokens as were recorded, because a reply that took another course would be other work.
    """
    ours, messages, requests, seconds = servers[0], [], [], 0
    files = {path: work.source_of(name) for path, name in work.AGENT_FILES.items()}
    for step in work.AGENT_STEPS:
        messages.append({"role": "user", "content": step})
        request = {"messages": list(messages), "tools": [work.READ_FILE, work.WRITE_FILE], "max_tokens": 300}
        taken, tokens = timed(ours, [request])
        seconds += taken
        requests.append(request | {"max_tokens": tokens, "ignore_eos": True})
        messages.append(ours.last["choices"][0]["message"])
        for call in messages[-1].get("tool_calls", ()):
            path = json.loads(call["function"]["arguments"])["path"]
            result = (
                work.numbered(files.get(path, "No such file.")) if call["function"]["name"] == "read_file" else "Saved."
            )
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    calls = sum(message["role"] == "tool" for message in messages)
    times = {peer.name: sum(timed(peer, [request])[0] for request in requests) for peer in servers[1:]}
    print(f"    seconds for the whole task: {times | {ours.name: seconds}}", file=sys.stderr)
    rates = {name: 3600 / time_ for name, time_ in (times | {ours.name: seconds}).items()}
    compare(f"an agent's task of {calls} calls, with prefill", rates, (None, None), "tasks/hour")


def restart(split):
    """llama-server as it comes keeps nothing over a restart, so its time is that of a prompt it has not seen."""
    requests = work.long_prompts(split)
    with tempfile.TemporaryDirectory() as folder:
        with our_server(disk_cache_dir=folder) as ours, peer_server(STOCK) as peer:
            cold = [[timed(server, [request])[0] for server in (ours, peer)] for request in requests]
        ours_cold, peer_cold = map(sum, zip(*cold, strict=True))
        with our_server(disk_cache_dir=folder) as ours:
            warm = [(timed(ours, [request])[0], ours.last["usage"]) for request in requests]
    seconds, tokens = sum(time_ for time_, _ in warm), sum(usage["prompt_tokens"] for _, usage in warm)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for _, usage in warm)
    report(
        f"prefill of long prompts / {STOCK}", peer_cold / ours_cold, f"{tokens / ours_cold:.0f} tokens/s", at_least=0.97
    )
    detail = f"{seconds / len(warm):.2f} and {peer_cold / len(warm):.0f} s, for {tokens // len(warm)} tokens"
    report(f"first token after a restart / {STOCK}", peer_cold / seconds, detail, at_least=10)
    report("share of the prompt that is cached after a restart", 100 * cached / tokens, unit="%", at_least=90)


def ceiling():
    """With drafts that are always right, a pass of n rows gives n tokens."""
    from tabby_backends.llamacpp import LlamaCppBackend
    from tabby_core.stepping.runner import Feed
    from tabby_core.testing.engines import drive

    settings = {"threads": THREADS, "max_seq_len": 1024, "isolate": False}
    with drive(LlamaCppBackend(), smollm3_gguf(), settings) as driver:
        runner, times = driver.engine._runner, {}
        runner.forward([Feed(0, 0, [1000] * 200, False)])
        for rows in (1, 4, 8, 16, 32) * 5:
            started = time.perf_counter()
            runner.forward([Feed(0, 200, [1000] * rows, True, rows)])
            times.setdefault(rows, []).append(time.perf_counter() - started)
            runner.truncate(0, 200)
    for rows, seconds in times.items():
        report(f"ceiling with {rows} rows a pass", rows * min(times[1]) / min(seconds), f"{min(seconds) * 1000:.0f} ms")


def main(arguments):
    split = "tuning" if "--tuning" in arguments else "report"
    angles = [f" for a reader of {age}" for age in range(10, 90, 10)]
    parts = {
        "rewrite": ("rewrite a file", [[one] for one in work.rewrites(split)], (2, 1.1)),
        "call": ("a call that repeats a file", [[one] for one in work.file_calls(split)], (2, 1.3)),
        "parallel": ("three short parallel calls", [[one] for one in work.short_calls(split)], (1.6, 1.3)),
        "prose": ("free prose", [[one] for one in work.prose(split)], (0.97, 0.95)),
        "streams": (
            "eight streams of prose",
            list(zip(*(work.prose(split, angle=one) for one in angles), strict=True))[:2],
            (0.97, 0.95),
        ),
    }
    chosen = [name for name in arguments if name != "--tuning"] or ["ceiling", *parts, "agent", "restart"]
    if "ceiling" in chosen:
        ceiling()
    if set(chosen) - {"ceiling", "restart"}:
        with ExitStack() as stack:
            servers = [stack.enter_context(server) for server in (our_server(), *map(peer_server, PEER_FLAGS))]
            prefill = {server.name: 0 for server in servers}
            for name in filter(parts.__contains__, chosen):
                race(servers, *parts[name], prefill)
            if all(prefill.values()):
                compare(
                    "prefill of all those prompts",
                    {name: 3600 / time_ for name, time_ in prefill.items()},
                    (0.97, 0.95),
                    "sets/hour",
                )
            if "agent" in chosen:
                agent(servers)
    if "restart" in chosen:
        restart(split)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Forced calls from real weights in every format: how many are valid, and how many forward passes they take."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tabby_core.api import Tool
from tabby_core.models.tokenizer import read_tokenizer
from tabby_core.syntax.grammar.calls import begun_call, forced_calls
from tabby_core.syntax.grammar.compiler import GrammarCompiler
from tests.benchmarks.report import report
from tests.support.client import named
from tests.support.conversations import agent_tools
from tests.support.files import smollm2_folder
from tests.support.forced_calls import TASKS, is_valid
from tests.support.inspection import installed_plugins
from tests.support.shared_weights import FORMATS, smollm2_in_every_format

CALLS = 20
UNCONSTRAINED_TOKENS = 200  # room for a call in the wordiest format


class PassCounter:
    """A batch shares its forward passes, so each call counts those it takes part in: one for each mask."""

    def __init__(self, engine):
        self.passes = 0
        self._submit, engine.submit = engine.submit, self.submit

    async def submit(self, job, output):
        if job.controller:
            mask = job.controller.mask

            def counted():
                self.passes += 1
                return mask()

            job.controller.mask = counted
        await self._submit(job, output)


def call(client, name, seed, *, forced):
    question, tool = TASKS[seed % len(TASKS)]
    fields = {"tool_choice": named(tool["function"]["name"])} if forced else {"max_tokens": UNCONSTRAINED_TOKENS}
    answer = client.chat(question, model=name, tools=[tool], temperature=1, seed=seed, **fields)
    return is_valid(answer["message"].get("tool_calls", ()), tool)


def run(settings, *, forced):
    """For each format, how many of its calls are valid and the passes that they took."""
    results = {}
    with smollm2_in_every_format(max_batch_size=CALLS, **settings) as client, ThreadPoolExecutor(CALLS) as pool:
        counter = PassCounter(client.engine)
        if forced:
            before = client.engine.forward_passes
            call(client, FORMATS[0], 0, forced=True)
            assert 0 <= client.engine.forward_passes - before - counter.passes <= 2, "masks no longer count passes"
        for name in FORMATS:
            counter.passes = 0
            valid = sum(pool.map(partial(call, client, name, forced=forced), range(CALLS)))
            results[name] = valid, counter.passes
    return results


def compile_times():
    tokenizer = read_tokenizer(smollm2_folder())
    for grammar in (forced_calls, begun_call):
        compiler, seconds = GrammarCompiler(tokenizer, [2], [0, 1]), {}
        for offset, (name, format_) in enumerate(installed_plugins().formats.items()):
            # Bounds of its own for each format, so that none gains from what another has compiled.
            declared = agent_tools(30 * (offset + 1))[-30:]
            tools = [Tool(tool["function"]["name"], parameters=tool["function"]["parameters"]) for tool in declared]
            started = time.perf_counter()
            compiler.compile(name, partial(grammar, format_, tools, parallel=True))
            seconds[name] = time.perf_counter() - started
        slowest = max(seconds, key=seconds.get)
        detail = f"{slowest}; median {statistics.median(seconds.values()) * 1000:.0f} ms"
        report(
            f"Compiling {grammar.__name__} for 30 tools, slowest format",
            seconds[slowest] * 1000,
            detail,
            unit="ms",
            at_most=100,
        )


def main():
    compile_times()
    fast, slow = run({}, forced=True), run({"fast_forward": False}, forced=True)
    free = run({"constrain_tool_calls": False}, forced=False)
    for name in FORMATS:
        detail = f"{slow[name][1]} to {fast[name][1]}; valid: {fast[name][0]} forced, {free[name][0]} unconstrained"
        report(f"Fewer forward passes with fast-forward, {name}", slow[name][1] / fast[name][1], detail)
    passes = [sum(passes for _, passes in result.values()) for result in (slow, fast)]
    report(
        "Fewer forward passes with fast-forward, overall",
        passes[0] / passes[1],
        f"{passes[0]} to {passes[1]}",
        at_least=1.5,
    )
    for label, result, target in (
        ("forced", fast, 100),
        ("forced, no fast-forward", slow, 100),
        ("unconstrained", free, None),
    ):
        valid = sum(valid for valid, _ in result.values())
        report(
            f"Valid calls, {label}",
            100 * valid / (CALLS * len(FORMATS)),
            f"{valid} of {CALLS * len(FORMATS)}",
            unit="%",
            at_least=target,
        )


if __name__ == "__main__":
    main()

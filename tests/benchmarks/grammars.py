"""Forced calls from real weights in every format: how many are valid, and how long their grammars take to compile."""

import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tabby_core.api import Tool
from tabby_core.models.files.tokenizer import read_tokenizer
from tabby_core.syntax.grammar.calls import masked_calls
from tabby_core.syntax.grammar.compiler import GrammarCompiler
from tabby_core.syntax.grammar.free_calls import begun_call
from tests.benchmarks.report import report
from tests.support.client import named
from tests.support.conversations import agent_tools
from tests.support.files import smollm2_folder
from tests.support.inspection import installed_plugins
from tests.support.schemas.forced_calls import TASKS, is_valid
from tests.support.weights.shared_weights import FORMATS, smollm2_in_formats

MAX_TOKENS = 300  # room for a call in the wordiest format


def outcome(client, name, seed):
    question, tool = TASKS[seed % len(TASKS)]
    options = {"tool_choice": named(tool["function"]["name"]), "temperature": 1, "seed": seed, "max_tokens": MAX_TOKENS}
    response = client.ask(question, model=name, tools=[tool], **options)
    if response.status_code != 200:
        return "refused"
    choice = response.json()["choices"][0]
    if choice["finish_reason"] == "length":
        return "cut off"
    return "valid" if is_valid(choice["message"]["tool_calls"], tool) else "invalid"


def compile_times(label, write):
    compiler, seconds = GrammarCompiler(read_tokenizer(smollm2_folder()), [2], [0, 1]), {}
    for offset, (name, format_) in enumerate(installed_plugins().formats.items()):
        # Bounds of its own for each format, so that none gains from what another has compiled.
        declared = agent_tools(30 * (offset + 1))[-30:]
        tools = [Tool(tool["function"]["name"], parameters=tool["function"]["parameters"]) for tool in declared]
        started = time.perf_counter()
        compiler.compile(name, partial(write, format_, tools))
        seconds[name] = time.perf_counter() - started
    slowest = max(seconds, key=seconds.get)
    detail = f"{slowest}; median {statistics.median(seconds.values()) * 1000:.0f} ms"
    report(f"Compiling {label}, slowest format", seconds[slowest] * 1000, detail, unit="ms", at_most=100)


def main():
    compile_times("the mask for 30 tools", partial(masked_calls, parallel=True))
    compile_times("the syntax of calls", lambda format_, _tools: begun_call(format_, parallel=True))
    names = [name for name in FORMATS for _ in TASKS]
    with smollm2_in_formats(max_batch_size=16) as client, ThreadPoolExecutor(16) as pool:
        client.timeout = 900
        counts = Counter(pool.map(partial(outcome, client), names, range(len(names))))
    report("Invalid forced calls", counts["invalid"], f"of {len(names)}: {dict(counts)}", unit="", at_most=0)


if __name__ == "__main__":
    main()

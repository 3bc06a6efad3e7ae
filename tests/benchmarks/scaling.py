"""Ten times the work, a further turn of a long conversation, and what a large request does to other streams."""

import asyncio
import itertools
import json
import tempfile
import threading
import time
from pathlib import Path

from tabby_core.models.files.tokenizer import read_tokenizer
from tabby_core.models.token_tables import TokenTables
from tests.benchmarks.floor import connect, cpu_seconds, post
from tests.benchmarks.report import report
from tests.support.conversations import agent_messages, agent_tools
from tests.support.inspection import conversation_of, read_model
from tests.support.models import model_folder
from tests.support.process import serve_process
from tests.support.raw_http import exchange
from tests.support.replay_engine import Script
from tests.support.scripted_server import SCRIPTED_SERVER


def chat(script=None, **fields):
    return {"stream": True, "messages": [{"role": "user", "content": script.embedded() if script else "Hi."}]} | fields


def peak_memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def tenfold(config):
    def alone(request):
        return lambda server: post(connect(server), json.dumps(request).encode())

    def streams(count):
        async def together(server):
            await asyncio.gather(
                *(exchange(server.url, chat(Script(text="word" * 20, repeat=5, delay=0.4))) for _ in range(count))
            )

        return lambda server: asyncio.run(together(server))

    kinds = {
        "messages": (1000, lambda size: alone(chat(messages=agent_messages(size)))),
        "tools": (100, lambda size: alone(chat(tools=agent_tools(size)))),
        "output tokens": (
            20_000,
            lambda size: alone(chat(Script(text="word" * 100, repeat=size // 100), stream=False)),
        ),
        "streams": (100, streams),
    }
    for kind, (small, work) in kinds.items():
        costs = []
        for size in (small, 10 * small):
            with serve_process(config, program=SCRIPTED_SERVER) as server:
                run, times = work(size), []
                for _ in range(4):
                    before = cpu_seconds(server)
                    run(server)
                    times.append(cpu_seconds(server) - before)
                costs.append((min(times), peak_memory(server)))
        (time_1, memory_1), (time_10, memory_10) = costs
        report(
            f"CPU time, {small} to {10 * small} {kind}",
            time_10 / time_1,
            f"{time_1 * 1000:.1f} to {time_10 * 1000:.1f} ms",
            at_most=12,
        )
        report(
            "  peak memory of the process", memory_10 / memory_1, f"{memory_1:.0f} to {memory_10:.0f} MB", at_most=12
        )


def further_turn(folder):
    model, tokenizer = read_model(folder), read_tokenizer(folder)
    encode, whole, further = TokenTables(tokenizer, model.facts, model.chat, raw=False).encode, [], []
    for count in range(120, 142, 2):
        text = model.chat.render(conversation_of({"messages": agent_messages(count), "tools": agent_tools(30)})).head
        for times, function in ((whole, tokenizer.encode), (further, encode)):
            started = time.perf_counter()
            ids = function(text)
            times.append(time.perf_counter() - started)
        assert ids == tokenizer.encode(text)
    all_of_it, a_turn = (sorted(times[1:])[5] for times in (whole, further))
    detail = f"{a_turn * 1000:.1f} ms; all {len(text) // 1000} kB {all_of_it * 1000:.1f} ms"
    report("Encoding a further turn, against encoding it all", a_turn / all_of_it, detail, at_most=0.2)


def longest_pause(server, request):
    """Of a stream that ticks every 2 ms, while another request is served."""
    body, ticking = json.dumps(request).encode(), connect(server)
    ticking.request(
        "POST",
        "/v1/chat/completions",
        json.dumps(chat(Script(text="word", repeat=10**6, delay=0.002), model="ticking")),
    )
    stream, arrivals = ticking.getresponse(), []
    other = threading.Thread(target=lambda: arrivals.append(post(connect(server), body)))
    moments = [time.perf_counter()]
    other.start()
    while other.is_alive():
        stream.read1()
        moments.append(time.perf_counter())
    ticking.close()
    assert arrivals, "the large request failed"
    return max(later - earlier for earlier, later in itertools.pairwise(moments)), moments[-1] - moments[0]


def pauses(scratch):
    large = model_folder(scratch, "large", tokenizer=True, context_length=10**7)
    models = [
        {"model_name": scratch / "model", "alias": "ticking", "backend": "scripted"},
        {"model_name": large, "backend": "scripted"},
        {"model_name": large, "alias": "masked", "backend": "puppet", "tool_format": "glm4_5"},
    ]
    requests = {
        "10 MB in 12,000 messages": chat(model="large", messages=agent_messages(12_000)),
        "10 MB in one message": chat(model="large", messages=agent_messages(4, 10_000_000)),
        "a grammar for 1,000 tools": chat(
            model="masked", tools=agent_tools(1000), tool_choice="required", max_tokens=1
        ),
    }
    with serve_process({"models": models}, program=SCRIPTED_SERVER) as server:
        for kind, request in requests.items():
            pause, seconds = longest_pause(server, request)
            report(
                f"Longest pause of another stream: {kind}",
                pause * 1000,
                f"the request took {seconds:.1f} s",
                unit="ms",
                at_most=100,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = model_folder(Path(scratch))
        pauses(Path(scratch))
        further_turn(model_folder(Path(scratch), "tokenized", tokenizer=True))
        tenfold({"model": {"model_name": folder, "backend": "scripted"}})

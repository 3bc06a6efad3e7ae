"""The server's own cost, beside the floor: per token, per large request, and to start."""

import statistics
import tempfile
from pathlib import Path

import psutil

from tests.benchmarks.floor import TOKENS, cpu_per_request, floor_process
from tests.benchmarks.report import report
from tests.support.conversations import agent_messages, agent_tools, source_code
from tests.support.files import SHARED
from tests.support.models import THINKING, model_folder
from tests.support.process import serve_process
from tests.support.replay_engine import Script, replay_process
from tests.support.scripted_server import SCRIPTED_SERVER

PROSE = "The tide turns at six, so we leave the harbour by five. "
CALL = '<tool_call>\n{"name": "tool_0", "arguments": {"path": "'
PACED_TOKENS = 700
QWEN3 = SHARED / "models/Qwen3-0.6B/chat_template.jinja"


def streaming(script):
    messages = [{"role": "user", "content": script.embedded()}]
    return {"messages": messages, "tools": agent_tools(1), "stream": True, "max_tokens": TOKENS}


def per_token(folder):
    code = json_text(source_code(400))
    prose = Script(text=PROSE, repeat=TOKENS * 4 // len(PROSE))
    arguments = Script(text=f"{CALL}\0{code}", repeat=TOKENS * 4 // len(code))
    scripted = {"model": {"model_name": folder, "backend": "scripted"}}
    with (
        floor_process() as floor,
        serve_process(scripted, program=SCRIPTED_SERVER) as server,
        replay_process() as engine,
    ):
        base = cpu_per_request(floor, streaming(prose)) / TOKENS
        for kind, script in (("prose", prose), ("arguments", arguments)):
            compare(
                f"CPU per token of {kind}, in-process backend",
                cpu_per_request(server, streaming(script)) / TOKENS,
                base,
                2,
            )
        with serve_process({"model": {"model_name": folder, "remote_url": engine.url}}) as server:
            compare("CPU per token through remote", cpu_per_request(server, streaming(prose)) / TOKENS, base, 2)
            # At a real model's pace each token has a wake-up and a write of its own, on the floor too.
            paced = streaming(Script(text=PROSE, repeat=PACED_TOKENS * 4 // len(PROSE), delay=0.002))
            paced |= {"max_tokens": PACED_TOKENS, "pause": 0.002}
            base, ours = (cpu_per_request(process, paced, rounds=3) / PACED_TOKENS for process in (floor, server))
            compare("The same with 2 ms between tokens", ours, base, 2)


def json_text(text):
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def large_request(scratch):
    folder = model_folder(scratch, "large", QWEN3.read_text() if QWEN3.exists() else THINKING)
    request = {"messages": agent_messages(100), "tools": agent_tools(30), "stream": True, "max_tokens": 1}
    config = {"model": {"model_name": folder, "backend": "scripted"}}
    with (
        floor_process(folder / "chat_template.jinja") as floor,
        serve_process(config, program=SCRIPTED_SERVER) as server,
    ):
        base, ours = (cpu_per_request(process, request, repeats=40) for process in (floor, server))
    compare("CPU for 100 messages and 30 tools, template included", ours, base, 2.5)
    with floor_process() as floor:
        compare(
            "The same against a floor that renders no template", ours, cpu_per_request(floor, request, repeats=40), None
        )


def start_up(folder):
    def measure(start):
        with start() as server:
            return server.seconds_to_healthy, psutil.Process(server.process.pid).memory_info().rss / 2**20

    with replay_process() as engine:
        config = {"model": {"model_name": folder, "remote_url": engine.url}}
        runs = [(*measure(floor_process), *measure(lambda: serve_process(config))) for _ in range(7)]
    base_seconds, base_size, seconds, size = map(statistics.median, zip(*runs, strict=True))
    report(
        "Start to healthy, all plugins and a remote model",
        seconds / base_seconds,
        f"{seconds:.2f} s; floor {base_seconds:.2f} s",
        at_most=2,
    )
    report("RSS then", size / base_size, f"{size:.0f} MB; floor {base_size:.0f} MB", at_most=1.6)


def compare(measure, seconds, base, target):
    report(measure, seconds / base, f"{seconds * 1e6:.1f} µs; floor {base * 1e6:.1f} µs", at_most=target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = model_folder(Path(scratch))
        per_token(folder)
        large_request(Path(scratch))
        start_up(folder)

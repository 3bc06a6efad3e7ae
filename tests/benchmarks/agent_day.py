"""Three conversations of a real agent in one project, with a restart between them, on Granite as Q8_0.

    python -m tests.benchmarks.agent_day [--rounds N] [AGENT...]

The agent first works with a scripted model, and its requests are recorded, side requests included. They then go
to tabby-core and to a native llama-server, both as they come. Only two things change: each reply gets a limit on its
length, and the tools that llama-server would skip are left out, so that both sides read the same prompt.
"""

import argparse
import json
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import httpx

from tests.benchmarks.inputs.race_work import source_of
from tests.benchmarks.race_setup import GRANITE, gguf_of, our_server, peer_server
from tests.benchmarks.report import report
from tests.benchmarks.streams import post
from tests.clients.conftest import open_desk
from tests.clients.conversations import AGENTS, converse

# Each conversation reads three files, which hold these parts of Python's standard library.
FILES = (
    ("shlex:quote", "fnmatch:filter", "string:capwords"),
    ("textwrap:indent", "glob:escape", "shlex:join"),
    ("calendar:weekday", "statistics:median", "html:escape"),
)
LIMITS = {"/v1/messages": "max_tokens", "/v1/chat/completions": "max_tokens", "/v1/responses": "max_output_tokens"}
REPLY_TOKENS = 40  # about those of a call that reads a file


def without_skipped_tools(route, body):
    """In the Responses API, llama-server takes only functions, and skips such tools as Codex's namespaces."""
    if route == "/v1/responses" and "tools" in body:
        return body | {"tools": [tool for tool in body["tools"] if tool["type"] == "function"]}
    return body


@contextmanager
def recording(desk):
    """Put a proxy before the desk's server. Give the list that gets the route and the body of each generation."""
    requests, target = [], desk.url

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body, route = self.rfile.read(int(self.headers["content-length"])), self.path.partition("?")[0]
            if route in LIMITS:
                requests.append((route, without_skipped_tools(route, json.loads(body))))
            response = httpx.post(target + self.path, content=body, headers=dict(self.headers), timeout=60)
            self.send_response(response.status_code)
            self.send_header("content-type", response.headers["content-type"])
            self.end_headers()
            self.wfile.write(response.content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        desk.url = f"http://127.0.0.1:{proxy.server_port}"
        yield requests
        desk.url = target
        proxy.shutdown()


def record(agent):
    conversations = []
    with tempfile.TemporaryDirectory() as root, open_desk(Path(root), "qwen3_coder", real_template=False) as desk:
        for index, names in enumerate(FILES):
            files = [desk.folder / f"part-{index}-{number}.py" for number in range(len(names))]
            for file, name in zip(files, names, strict=True):
                file.write_text(source_of(name))
            with recording(desk) as requests:
                converse(desk, agent, files)
            conversations.append(requests)
    return conversations


def seconds_for(server, conversation):
    with server as running:
        started = time.perf_counter()
        for route, body in conversation:
            post(running.url + route, body | {LIMITS[route]: REPLY_TOKENS})
        return time.perf_counter() - started


def day(file, conversations, turn):
    """Return the seconds of each conversation on each side. The side that goes first alternates."""
    ours, peer = [], []
    with tempfile.TemporaryDirectory() as data_dir:
        for number, conversation in enumerate(conversations, turn):
            sides = [(ours, our_server(file, data_dir=data_dir)), (peer, peer_server(file))]
            for times, server in sides[:: -1 if number % 2 else 1]:
                times.append(seconds_for(server, conversation))
    return ours, peer


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("agents", nargs="*", help=f"any of {', '.join(AGENTS)}")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    for agent in options.agents or AGENTS:
        conversations = record(agent)
        days = [day(gguf_of(*GRANITE), conversations, turn) for turn in range(options.rounds)]
        for label, count, target in (("three conversations", 3, 2), ("the first alone", 1, 1.1)):
            totals = [(sum(ours[:count]), sum(peer[:count])) for ours, peer in days]
            detail = "{:.0f} against {:.0f} s".format(*map(median, zip(*totals, strict=True)))
            detail += f", for {sum(map(len, conversations[:count]))} requests"
            ratio = median(peer / ours for ours, peer in totals)
            report(f"{agent}, {label} / llama-server", ratio, detail, at_least=target)


if __name__ == "__main__":
    main()

"""Many requests, clients that leave, and input past the limits."""

import asyncio
import json
import random
import resource
import time

import httpx
import psutil
import pytest

from tests.backends.exllamav3.jobs import QUICK
from tests.backends.exllamav3.stand_in import standing_in
from tests.backends.exllamav3.weights.models import write_random_llama
from tests.support.client import function_tool
from tests.support.conversations import agent_tools
from tests.support.models import model_folder
from tests.support.process import serve_process
from tests.support.raw_http import exchange
from tests.support.replay_engine import Script, replay_process
from tests.support.scripted_server import SCRIPTED_SERVER
from tests.support.team import KEYS, key_of, team_server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.soak


async def with_leavers(url, count, body_of, at_once=50):
    """The clients have three keys, and a third of them leave at a random moment. Returns the others' answers."""
    generator, slots, answers = random.Random(count), asyncio.Semaphore(at_once), {}
    durations = [0.1]  # A client leaves within the time of the last whole answer, whatever the machine's speed.

    async def one(number):
        async with slots:
            leave_after = generator.uniform(0, durations[-1]) if number % 3 == 0 else None
            key = f"key-of-{generator.choice(['ann', 'ann', 'ann', 'bob', 'cy'])}"
            started = time.monotonic()
            answers[number] = await exchange(url, body_of(number), leave_after, key)
            if leave_after is None:
                durations.append(time.monotonic() - started)

    await asyncio.gather(*map(one, range(count)))
    assert sum(answer is None for answer in answers.values()) > count / 10
    return {number: answer for number, answer in answers.items() if answer}


def chat(text, **fields):
    return {"stream": True, "messages": [{"role": "user", "content": text}]} | fields


async def test_after_ten_thousand_requests_all_is_as_it_was(tmp_path):
    def text(number):
        return f"Answer {number} has several words."

    def body_of(number):
        script = Script(text=text(number), wait=0.02, delay=0.01)
        return chat(script.embedded(), model=("remote", "scripted")[number % 2], tools=agent_tools(1))

    folder = model_folder(tmp_path)
    with replay_process() as engine:
        models = [
            {"model_name": folder, "alias": "remote", "remote_url": engine.url, "max_batch_size": 16},
            {"model_name": folder, "alias": "scripted", "backend": "scripted"},
        ]
        config = {"models": models, "network": {"disable_auth": False}, "limits": {"max_requests_per_key": 200}}
        with serve_process(config, program=SCRIPTED_SERVER) as server:
            (server.folder / "api_tokens.yml").write_text(KEYS)
            process = psutil.Process(server.process.pid)

            def census():
                time.sleep(2)
                # The least of a few, since the remote backend opens a connection to ask for its engine's health.
                counts = [
                    httpx.get(server.url + "/census", headers=key_of("admin")).json()
                    | {"sockets": len(process.net_connections())}
                    for _ in range(5)
                ]
                return {key: min(count[key] for count in counts) for key in counts[0]} | {
                    "memory": process.memory_info().rss
                }

            await with_leavers(server.url, 10_000, body_of)  # to fill the pools and the bounded caches
            before = census()
            answers = await with_leavers(server.url, 10_000, body_of)
            after = census()
            print(f"\n{10_000 - len(answers)} left; before {before}; after {after}")
            assert answers == {number: (200, text(number)) for number in answers}
            assert (after["running"], after["tasks"], engine.stats()["open"]) == (0, before["tasks"], 0)
            assert after["sockets"] <= before["sockets"] + 1  # the census's own may still be closing
            assert after["objects"] < before["objects"] + 300  # a worker thread may have been added
            assert after["memory"] < before["memory"] * 1.05  # the allocator keeps its high-water mark
            assert "Traceback" not in server.log()


async def test_exllamav3_gets_all_its_cache_pages_back(tmp_path, monkeypatch):
    with standing_in():
        import exllamav3

        generators, init = [], exllamav3.Generator.__init__
        monkeypatch.setattr(
            exllamav3.Generator, "__init__", lambda self, *a, **k: generators.append(self) or init(self, *a, **k)
        )
        model = {"model_name": write_random_llama(tmp_path / "tiny"), "backend": "exllamav3", **QUICK}
        with team_server(tmp_path, {"model": model}) as client:
            answers = await with_leavers(
                client.server.url, 600, lambda number: chat(f"Number {number}.", max_tokens=8), at_once=12
            )
            assert {status for status, _ in answers.values()} == {200}
            (generator,) = generators
            wait_until(lambda: not generator.num_remaining_jobs())
            assert generator.get_cache_stats()["used_tokens"] == 0


def test_input_past_each_limit_is_refused_under_a_cap_on_memory(tmp_path):
    hello = {"role": "user", "content": "Hello."}
    bodies = {
        "max_body_bytes": (b" " * 2**20 for _ in range(40)),
        "max_json_depth": b'{"messages": ' + b"[" * 30_000_000,
        "max_messages": json.dumps({"messages": [hello] * 800_000}),
        "max_tools": json.dumps({"messages": [hello], "tools": [{"function": {"name": "a"}}] * 1_000_000}),
        "max_choices": json.dumps({"messages": [hello], "n": 10**12}),
        "max_stop_characters": json.dumps({"messages": [hello], "stop": ["stop"] * 3_000_000}),
        "maximum context length": json.dumps(
            {"messages": [{"role": "user", "content": " ".join(map(str, range(3_500_000)))}]}
        ),
    }
    config = {"model": {"model_name": model_folder(tmp_path, tokenizer=True), "backend": "scripted"}}
    with (
        serve_process(config, program=SCRIPTED_SERVER) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        process = psutil.Process(server.process.pid)
        cap = process.memory_info().data + 2**30
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        for limit, body in bodies.items():
            started = time.perf_counter()
            response = client.post("/v1/chat/completions", content=body)
            print(f"\n{limit}: {response.status_code} in {time.perf_counter() - started:.2f} s", end="")
            assert (response.status_code in (400, 413), limit in response.text) == (True, True), response.text
        assert (
            client.post(
                "/v1/chat/completions", json={"messages": [hello], "tools": [function_tool("a", {})]}
            ).status_code
            == 200
        )

"""Two real vLLM replicas behind vllm-router, as docs/backends/remote.md deploys them."""

import json
from contextlib import ExitStack

import httpx
import pytest

from tests.engines.launch import CountingProxy, router, vllm
from tests.support.client import named
from tests.support.process import serve_process
from tests.support.schemas.forced_calls import TASKS, is_valid
from tests.support.waiting import wait_until

pytestmark = pytest.mark.engines

QUESTION, WEATHER = TASKS[0]


def test_a_conversation_stays_on_its_replica_and_outlives_it(marked_model):
    with ExitStack() as stack:
        flags = ("--structured-outputs-config.backend=guidance", "--enable-prompt-tokens-details")
        engines = [stack.enter_context(vllm(marked_model, *flags)) for _ in range(2)]
        proxies = [stack.enter_context(CountingProxy(engine.url)) for engine in engines]
        front = stack.enter_context(router(*(proxy.url for proxy in proxies)))
        server = stack.enter_context(serve_process({"models": [{"model_name": marked_model, "remote_url": front.url}]}))
        client = stack.enter_context(httpx.Client(base_url=server.url, timeout=900))

        def turn(messages):
            """Add a call and its result. Return the replica that served the call, and how many tokens it had cached."""
            before = [len(proxy.streams) for proxy in proxies]
            body = {"messages": messages, "tools": [WEATHER], "tool_choice": named("get_weather"), "seed": 1}
            answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
            message = answer["choices"][0]["message"]
            assert is_valid(message["tool_calls"], WEATHER)
            messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"}]
            (replica,) = (index for index, proxy in enumerate(proxies) if len(proxy.streams) > before[index])
            return replica, answer["usage"]["prompt_tokens_details"]["cached_tokens"]

        homes = {}
        for number in range(20):
            messages = [{"role": "user", "content": f"{number}. {QUESTION}"}]
            replicas, cached = zip(*(turn(messages) for _ in range(3)), strict=True)
            assert len(set(replicas)) == 1
            assert cached[-1] > 0
            homes[replicas[0]] = messages
            if len(homes) == 2 and number >= 3:
                break
        assert len(homes) == 2

        endless = {"messages": homes[0], "stream": True, "ban_eos_token": True}
        with client.stream("POST", "/v1/chat/completions", json=endless) as response:
            events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: {"))
            next(event for event in events if json.loads(event)["choices"][0]["delta"].get("content"))
            engines[0].kill()
            error = json.loads(list(events)[-1])["error"]
        assert "127.0.0.1" not in error["message"]
        assert [turn(homes[replica])[0] for replica in (0, 1)] == [1, 1]
        assert client.get("/health").status_code == 200

        engines[1].kill()
        wait_until(lambda: client.get("/health").status_code == 503)
        assert "127.0.0.1" not in client.get("/health").text + client.post("/v1/chat/completions", json=endless).text

"""What a plugin can rely on in every protocol: its filter runs first and sees each end, and its work stalls nobody."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from msgspec import structs

from tabby_core.api import ApiError, EngineError, Reply, RequestFilter, Route, Tool, hookimpl, run_in_worker
from tabby_core.testing import ScriptedBackend, serve
from tests.support.models import model_folder
from tests.support.sdks import OSLO, WEATHER_SCHEMA, call
from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
NAMING_A_MODEL = [
    (CHAT, HELLO),
    ("/v1/completions", {"prompt": "Hello"}),
    ("/v1/responses", {"input": "Hello"}),
    ("/v1/messages", HELLO),
    ("/v1/messages/count_tokens", HELLO),
    ("/api/chat", HELLO),
    ("/api/generate", {"prompt": "Hello"}),
    ("/api/v1/generate", {"prompt": "Hello"}),
]
NEEDING_ITS_LAYOUT = [
    ("/v1/completions", {"prompt": "def f(", "suffix": "):"}),
    ("/v1/completions", {"segments": {"prefix": "x = 1\n" * 2000}}),
    ("/infill", {"input_prefix": "x = 1\n" * 2000, "input_suffix": ""}),
]


class Guard(RequestFilter):
    def __init__(self):
        self.started, self.ended, self.refuses = [], [], False

    async def apply(self, request, caller):
        if self.refuses:
            raise ApiError("not today", status=403)
        self.started.append(structs.replace(request, model="a") if request.model == "auto" else request)
        return self.started[-1]

    def on_end(self, request, caller, results):
        assert any(request is started for started in self.started)
        self.ended.append([result.outcome for result in results])


class Clumsy(RequestFilter):
    async def apply(self, request, caller):
        if "x-refuse" in caller.headers:
            raise ApiError("not you", status=403)
        return request

    def on_end(self, request, caller, results):
        raise RuntimeError("oops")


class Watcher:
    """Its name sorts after those of the bundled plugins, so its filters run after theirs."""

    __name__ = "watcher"

    def __init__(self):
        self.guard, self.backend = Guard(), ScriptedBackend("Done.")
        self.blocked, self.may_go_on = [], threading.Event()

    @hookimpl
    def tabby_request_filters(self):
        return [self.guard, Clumsy()]

    @hookimpl
    def tabby_routes(self, services):
        def block(number):
            self.blocked.append(number)
            self.may_go_on.wait(30)

        async def slow(request):
            run = asyncio.to_thread if request.path_params["way"] == "asyncio" else run_in_worker
            await asyncio.gather(*(run(block, number) for number in range(40)))

        async def parse(request):
            return Reply.of(await services.parse(request.body, [Tool("weather")])).calls

        return [Route("GET", "/slow/{way}", slow, "user"), Route("POST", "/parse", parse, "user", str)]

    def loaded(self):
        return [model.name for model in self.services.models.loaded()]


@contextmanager
def watching(parent):
    watcher = Watcher()
    config = {
        "models": [{"model_name": model_folder(parent, name, tokenizer=True), "backend": "scripted"} for name in "ab"],
        "model": {"max_loaded_models": 1},
        "network": {"api_servers": ["OAI", "Kobold"]},
        "code_completion": {"model": "b", "prompt_template": "{suffix}|{prefix}"},
    }
    with serve(config, [watcher, watcher.backend]) as server, httpx.Client(base_url=server.url, timeout=30) as http:
        watcher.services, watcher.http = server.services, http
        yield watcher


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with watching(tmp_path_factory.mktemp("models")) as watcher:
        yield watcher


@pytest.fixture
def watcher(running):
    running.guard.refuses = False
    running.http.post(CHAT, json=HELLO | {"model": "a"}).raise_for_status()
    running.guard.__init__()
    return running


@pytest.mark.parametrize(("path", "body"), [*NAMING_A_MODEL, *NEEDING_ITS_LAYOUT, ("/api/chat", {})], ids=lambda _: "")
def test_a_model_is_loaded_only_for_a_request_that_the_filters_allow(watcher, path, body):
    watcher.guard.refuses = True
    assert watcher.http.post(path, json=body | {"model": "b"}).status_code == 403
    assert watcher.loaded() == ["a"]
    watcher.guard.refuses = False
    assert watcher.http.post(path, json=body | {"model": "b"}).status_code == 200
    assert watcher.loaded() == ["b"]
    assert len(watcher.guard.started) == len(watcher.guard.ended) == 1


@pytest.mark.parametrize(("path", "body"), NAMING_A_MODEL)
def test_a_filter_may_give_a_name_its_model(watcher, path, body):
    assert watcher.http.post(path, json=body | {"model": "auto"}).status_code == 200


@pytest.mark.parametrize(
    ("path", "fields", "scripts", "outcomes"),
    [
        (CHAT, {"n": 3}, ["One.", [0.2, "Two."], "Three."], ["stop"] * 3),
        (CHAT, {}, [[EngineError("broken")]], ["error"]),
        (CHAT, {"model": "nobody"}, [], []),
        (CHAT, {"messages": [{"role": "user", "content": "1 " * 9000}]}, [], []),
        ("/v1/messages/count_tokens", {}, [], []),
        ("/playground/diagnose", {"output": "Hi."}, [], []),
        (
            CHAT,
            {"tools": [{"function": {"name": "weather", "parameters": WEATHER_SCHEMA, "strict": True}}]},
            [call("weather", {"city": "Oslo"}), call("weather", OSLO)],
            ["tool_calls"],
        ),
    ],
    ids=["choices", "failure", "no model", "too long", "count", "diagnosis", "two tries"],
)
def test_each_start_has_one_end(watcher, path, fields, scripts, outcomes):
    watcher.backend.play(*scripts)
    watcher.http.post(path, json=HELLO | fields)
    assert (len(watcher.guard.started), watcher.guard.ended) == (1, [outcomes])


def test_a_request_that_a_later_filter_refuses_ends_for_the_earlier_ones(watcher):
    assert watcher.http.post(CHAT, json=HELLO, headers={"x-refuse": "1"}).status_code == 403
    assert watcher.guard.ended == [[]]


def test_a_request_ends_when_its_client_leaves(watcher):
    watcher.backend.play(["Hm", 60], ["Hm", 60])
    with watcher.http.stream("POST", CHAT, json=HELLO | {"stream": True, "n": 2}):
        assert watcher.guard.ended == []
    wait_until(lambda: watcher.guard.ended)
    assert watcher.guard.ended == [["cancelled"] * 2]


@pytest.mark.parametrize("way", ["asyncio", "api"])
def test_slow_work_of_a_plugin_keeps_nothing_else_waiting(watcher, way):
    watcher.blocked.clear()
    watcher.may_go_on.clear()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(watcher.http.get, f"/slow/{way}")
        try:
            wait_until(lambda: len(watcher.blocked) == 40)
            assert watcher.http.post("/v1/responses", json={"input": "Hello"}, timeout=10).status_code == 200
        finally:
            watcher.may_go_on.set()
        assert slow.result().status_code == 200


def test_a_plugin_can_parse_output_whose_request_is_unknown(watcher):
    [parsed] = watcher.http.post("/parse", json=call("weather", OSLO)).json()
    assert (parsed["name"], json.loads(parsed["arguments"])) == ("weather", OSLO)


def test_a_plugin_s_metric_is_served_with_the_others(watcher):
    prometheus_client = pytest.importorskip("prometheus_client")
    counter = prometheus_client.Counter("acme_refusals", "Requests that were refused.")
    counter.inc()
    try:
        assert "\nacme_refusals_total 1.0\n" in watcher.http.get("/metrics").text
    finally:
        prometheus_client.REGISTRY.unregister(counter)

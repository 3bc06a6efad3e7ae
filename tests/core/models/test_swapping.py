"""A load that fails costs nothing, and a swap keeps the former model answering where memory allows."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tabby_core.api import SetupError
from tabby_core.models.registry import loaded_models, memory
from tabby_core.models.registry.registry import ModelRegistry
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.models import model_folder
from tests.support.waiting import wait_until

REFUSED = {"max_seq_len": 13}


class GatedBackend(ScriptedBackend):
    """A load waits for the gate. It then fails for a context of 13 tokens, with an adapter, or while `is_broken`."""

    takes_adapters = True

    def __init__(self):
        super().__init__("Fine.")
        self.gate = threading.Event()
        self.gate.set()
        self.is_broken = False
        self.device = "cpu"
        self.loads = []
        self.engines = weakref.WeakSet()

    def weights(self, source):
        return ["weights.bin"]

    def load(self, source, facts, settings, progress):
        self.loads.append(source.folder.name)
        self.gate.wait(30)
        if settings.max_seq_len == 13 or source.adapters or self.is_broken:
            raise SetupError("it does not fit")
        engine = super().load(source, facts, settings, progress)
        engine.device = self.device
        self.engines.add(engine)
        return engine


@pytest.fixture
def backend():
    return GatedBackend()


@pytest.fixture
def serving(tmp_path, backend):
    for name in "abc":
        (model_folder(tmp_path / "models", name, context_length=2000) / "weights.bin").write_bytes(bytes(1000))
    (tmp_path / "loras/wrong").mkdir(parents=True)
    usual = {"model_dir": tmp_path / "models", "lora_dir": tmp_path / "loras", "backend": "scripted"}

    def serve(models=(), **keys):
        return served({"model": usual | ({} if models else {"model_name": "a"}) | keys, "models": models}, backend)

    return serve


@pytest.fixture
def free_bytes(monkeypatch):
    """Set how much RAM is free. Each model is reckoned at 3,000 bytes: its weights twice, and its cache."""
    return lambda count: monkeypatch.setattr(memory, "free_memory", lambda: count)


@pytest.fixture
def arrivals(monkeypatch):
    """The names of the requests that have been given a model to wait for."""
    names, handle_for = [], ModelRegistry._handle_for

    async def noting(registry, name, task):
        handle = await handle_for(registry, name, task)
        names.append(name)
        return handle

    monkeypatch.setattr(ModelRegistry, "_handle_for", noting)
    return names


def load(client, name, **fields):
    return client.post("/v1/model/load", json={"model_name": name} | fields)


def loaded(client):
    return [model.name for model in client.server.services.models.loaded()]


@pytest.mark.parametrize("free", [0, 10**9])
@pytest.mark.parametrize("name", ["a", "b"])
def test_a_refused_load_leaves_the_model_with_its_settings_template_and_preset(
    serving, backend, free_bytes, free, name
):
    free_bytes(free)
    with serving() as client:
        load(client, "a", max_seq_len=500).raise_for_status()
        client.post("/v1/template/switch", json={"prompt_template_name": "chatml"}).raise_for_status()
        client.post("/v1/sampling/override/switch", json={"overrides": {"max_tokens": {"override": 7}}})
        assert "it does not fit" in load(client, name, **REFUSED).text
        (model,) = client.server.services.models.loaded()
        assert (model.name, model.context_length, model.template_name) == ("a", 500, "chatml")
        client.chat()
        assert (backend.jobs[-1].max_tokens, client.get("/health").status_code) == (7, 200)
        assert backend.loads == ["a", "a", name] + ([] if free else ["a"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/model/load", {"model_name": "a"} | REFUSED),
        ("/v1/model/load", {"model_name": "b"} | REFUSED),
        ("/v1/lora/load", {"loras": [{"name": "wrong"}]}),
    ],
)
def test_requests_that_wait_for_a_load_that_fails_get_the_former_model(
    serving, backend, free_bytes, arrivals, path, body
):
    free_bytes(0)
    with serving() as client, ThreadPoolExecutor() as pool:
        backend.gate.clear()
        change = pool.submit(client.post, path, json=body)
        wait_until(lambda: len(backend.loads) == 2)
        waiting = [pool.submit(client.ask, model=name) for name in ("A", "gpt-4")]
        wait_until(lambda: {"A", "gpt-4"} <= set(arrivals))
        backend.gate.set()
        assert "it does not fit" in change.result().text
        assert [answer.result().json().get("model") for answer in waiting] == ["a", "a"]


def test_so_do_those_for_a_model_that_was_not_in_memory(serving, backend, arrivals):
    with serving(["a", "b"], load_on_start=False) as client, ThreadPoolExecutor() as pool:
        backend.gate.clear()
        change = pool.submit(load, client, "b", **REFUSED)
        wait_until(lambda: backend.loads)
        waiting = pool.submit(client.ask, model="b")
        wait_until(lambda: arrivals)
        backend.gate.set()
        assert ("it does not fit" in change.result().text, waiting.result().json().get("model")) == (True, "b")


@pytest.mark.parametrize(("models", "keys"), [((), {"inline_model_loading": True}), ("ab", {"max_loaded_models": 1})])
def test_a_request_for_a_model_that_fails_gets_the_error_and_evicts_nothing(
    serving, tmp_path, free_bytes, models, keys
):
    free_bytes(0)
    (tmp_path / "models/b/tabby_config.yml").write_text("max_seq_len: 13")
    with serving(list(models), **keys) as client:
        assert client.refusal(503, model="b")["code"] == "model_load_failed"
        wait_until(lambda: loaded(client) == ["a"])


def test_a_model_that_no_backend_can_run_evicts_nothing(serving, backend, free_bytes):
    free_bytes(0)
    with serving() as client:
        backend.unavailable = lambda: "its library is gone"
        assert "its library is gone" in load(client, "b").text
        assert (loaded(client), backend.loads) == (["a"], ["a"])


@pytest.mark.parametrize(
    ("device", "free", "free_on_gpu", "keys", "stays"),
    [
        ("cpu", 3000, None, {}, True),
        ("cpu", 2999, None, {}, False),
        ("cpu", None, None, {}, False),
        ("cpu", 3000, None, {"max_loaded_models": 1}, False),
        ("remote", None, None, {}, True),
        ("cuda:0", 3000, 3000, {}, True),
        ("cuda:0", 3000, 2999, {}, False),
        ("mps", 3000, None, {}, False),
    ],
)
def test_the_former_model_answers_during_a_swap_only_where_memory_allows(
    serving, backend, free_bytes, monkeypatch, device, free, free_on_gpu, keys, stays
):
    backend.device = device
    free_bytes(free)
    monkeypatch.setattr(memory, "_least_free_on_a_gpu", lambda: free_on_gpu)
    with serving(**keys) as client, ThreadPoolExecutor() as pool:
        backend.gate.clear()
        swap = pool.submit(load, client, "b")
        wait_until(lambda: "b" in backend.loads)
        meanwhile = client.ask().json()["model"] if loaded(client) else None
        backend.gate.set()
        assert (meanwhile, "finished" in swap.result().text) == ("a" if stays else None, True)
        assert (loaded(client), client.ask(model="a").json()["model"]) == (["b"], "b")
        wait_until(lambda: len(backend.engines) == 1)


@pytest.mark.parametrize("free", [0, 10**9])
def test_swaps_at_the_same_time_leave_one_model_and_fail_no_request(serving, backend, free_bytes, free):
    free_bytes(free)
    changes = [(name, REFUSED if index % 2 else {"max_seq_len": 100 + index}) for index, name in enumerate("abc" * 10)]
    with serving() as client, ThreadPoolExecutor(6) as pool:
        swaps = [pool.submit(load, client, name, **fields) for name, fields in changes]
        statuses = {client.ask().status_code for _ in iter(lambda: all(swap.done() for swap in swaps), True)}
        assert statuses <= {200}
        assert ["finished" in swap.result().text for swap in swaps] == [True, False] * 15
        wait_until(lambda: len(backend.engines) == len(loaded(client)) == 1)


def test_a_model_that_was_swapped_out_while_it_rested_does_not_come_back(serving, backend):
    with serving() as client:
        client.post("/api/generate", json={"keep_alive": 0}).raise_for_status()
        load(client, "b").raise_for_status()
        assert (client.ask(model="a").json()["model"], backend.loads) == ("b", ["a", "b"])


def test_health_says_when_no_configured_model_can_answer(serving, backend):
    with serving(["a", {"model_name": "b", "load_on_start": False}]) as client:
        client.post("/v1/model/unload", json={"model": "a"}).raise_for_status()
        assert client.get("/health").status_code == 200
        backend.is_broken = True
        client.refusal(503, model="b")
        health = client.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "unhealthy")
        backend.is_broken = False
        assert (client.ask(model="b").status_code, client.get("/health").status_code) == (200, 200)
        client.post("/v1/model/unload").raise_for_status()
        assert client.get("/health").json()["issues"] == [
            {"description": "no model is loaded, and none can be loaded on demand"}
        ]


def test_a_server_that_has_stopped_is_freed(serving, backend, monkeypatch):
    monkeypatch.setattr(loaded_models, "gc", gc)
    with serving() as client:
        client.post("/v1/responses", json={"input": "Hi."}).raise_for_status()
        services = weakref.ref(client.server.services)
    del client
    gc.collect()
    gc.freeze()  # as tests/conftest.py had it
    assert (services(), len(backend.engines)) == (None, 0)

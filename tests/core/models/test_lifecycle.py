"""What a model keeps, frees and reports while it is unloaded, swapped or silent."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tabby_core.api import Chunk, Done, SetupError
from tabby_core.api.output import MAX_BACKLOG
from tabby_core.models.open_jobs import OpenJobs
from tabby_core.models.registry import loaded_models, watchdog
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.models import model_folder
from tests.support.waiting import wait_until


def test_an_idle_unload_keeps_the_template_and_the_preset_until_an_explicit_load(tmp_path):
    backend = ScriptedBackend("Hi.")
    model = {"model_name": model_folder(tmp_path), "backend": "scripted", "idle_unload_seconds": 1}
    with served({"model": model}, backend) as client:
        models = client.server.services.models
        client.post("/v1/template/switch", json={"prompt_template_name": "chatml"}).raise_for_status()
        client.post(
            "/v1/sampling/override/switch", json={"overrides": {"max_tokens": {"override": 7}}}
        ).raise_for_status()
        wait_until(lambda: not models.loaded())
        client.chat()
        assert (backend.jobs[-1].max_tokens, models.loaded()[0].template_name) == (7, "chatml")
        wait_until(lambda: not models.loaded())
        client.post("/v1/model/load", json={"model_name": "model"}).raise_for_status()
        client.chat()
        assert (backend.jobs[-1].max_tokens, models.loaded()[0].template_name) == (None, None)


def test_an_unloaded_model_has_no_cache_and_no_process(tmp_path):
    class InAProcess(ScriptedBackend):
        def load(self, *arguments):
            engine = super().load(*arguments)
            engine.process_id, engine.cache_use = os.getpid(), lambda: (12, 4096)
            return engine

    model = {"model_name": model_folder(tmp_path), "backend": "scripted", "idle_unload_seconds": 0.1}
    with served({"model": model}, InAProcess()) as client:
        models = client.server.services.models
        wait_until(lambda: not models.loaded())
        info = asyncio.run(models.describe())
        assert (info.loaded, info.cache_use, info.process_id) == (False, None, None)


def test_a_load_that_fails_late_closes_its_engine(tmp_path):
    closed = threading.Event()

    class NeedsTokenizer(ScriptedBackend):
        def load(self, *arguments):
            async def close():
                closed.set()

            engine = super().load(*arguments)
            engine.takes_controller, engine.close = True, close
            return engine

    config = {"model": {"model_name": model_folder(tmp_path), "backend": "scripted"}}
    with pytest.raises(SetupError, match="tokenizer"), served(config, NeedsTokenizer()):
        pass
    assert closed.is_set()


def test_garbage_is_collected_only_when_no_stream_runs(tmp_path, monkeypatch):
    models = [{"model_name": model_folder(tmp_path, name), "backend": "scripted"} for name in "ab"]
    with served({"models": models}, ScriptedBackend(["Hi", 600.0])) as client:
        collections = []
        monkeypatch.setattr(loaded_models.gc, "collect", lambda: collections.append(1))
        body = {"model": "b", "prompt": "a", "stream": True}
        with client.stream("POST", "/v1/completions", json=body):
            client.post("/v1/model/unload", json={"model": "a"}).raise_for_status()
            time.sleep(0.6)
            assert not collections
        wait_until(lambda: collections)


def test_any_name_reaches_the_one_model_during_a_swap(tmp_path):
    for name in "ab":
        model_folder(tmp_path, name)
    (tmp_path / "gone").symlink_to(tmp_path / "unplugged")
    config = {"model": {"model_dir": tmp_path, "model_name": "a", "backend": "scripted"}}
    with served(config, ScriptedBackend("Hi.")) as client, ThreadPoolExecutor(1) as pool:
        swaps = pool.submit(lambda: [client.post("/v1/model/load", json={"model_name": name}) for name in "baba"])
        statuses = {client.ask(model="gpt-4o").status_code for _ in iter(swaps.done, True)}
        assert statuses | {response.status_code for response in swaps.result()} == {200}


def test_health_returns_without_a_request_once_the_engine_does(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_SECONDS_BETWEEN_PROBES", 0.1)
    backend = ScriptedBackend([600.0])
    model = {"model_name": model_folder(tmp_path), "backend": "scripted"}
    with served({"model": model, "limits": {"max_engine_silence_seconds": 0.3}}, backend) as client:
        client.refusal(504)
        wait_until(lambda: len(backend.jobs) > 2)
        assert client.get("/health").status_code == 503
        backend.script = "Hi."
        wait_until(lambda: client.get("/health").status_code == 200)


@pytest.mark.parametrize(
    ("items", "is_silent"), [([Chunk()], True), ([Done("stop")], False), ([Chunk()] * MAX_BACKLOG, False)]
)
async def test_output_that_nobody_reads_is_not_the_engines_silence(items, is_silent):
    jobs = OpenJobs(engine=None)
    output = jobs.open()
    for item in items:
        output.put(item)
    writer = asyncio.create_task(output.room())
    await asyncio.sleep(0.02)
    assert (jobs.fail_if_silent(0.01), jobs.stalled) == (is_silent, is_silent)
    jobs.close(output)
    await writer


def test_an_engine_that_hangs_while_it_is_unloaded_still_fails_its_requests(tmp_path):
    backend = ScriptedBackend([600.0])
    model = {"model_name": model_folder(tmp_path), "backend": "scripted"}
    config = {"model": model, "limits": {"max_engine_silence_seconds": 1}}
    with served(config, backend) as client, ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(client.ask)
        wait_until(lambda: backend.jobs)
        assert (client.post("/v1/model/unload").status_code, stuck.result().status_code) == (200, 504)


def test_a_swap_drops_the_switched_template_even_of_a_model_that_is_not_in_memory(tmp_path):
    model_folder(tmp_path, "a")
    model_folder(tmp_path, "b")
    model = {"model_name": "a", "model_dir": tmp_path, "backend": "scripted", "inline_model_loading": True}
    with served({"model": model}, ScriptedBackend("Hi.")) as client:
        models = client.server.services.models
        client.post("/v1/template/switch", json={"prompt_template_name": "chatml"}).raise_for_status()
        client.post("/api/generate", json={"model": "a", "keep_alive": 0}).raise_for_status()
        wait_until(lambda: not models.loaded())
        client.chat(model="b")
        assert client.get("/v1/model?model=a").json()["parameters"]["prompt_template"] == "default"
        client.chat(model="a")
        assert models.loaded()[0].template_name is None


@pytest.mark.parametrize("is_switched", [False, True])
def test_a_model_comes_back_with_its_folder_s_new_template_and_preset_unless_switched(tmp_path, is_switched):
    backend, folder = ScriptedBackend("Hi."), model_folder(tmp_path)
    with served({"model": {"model_name": folder, "backend": "scripted"}}, backend) as client:
        models = client.server.services.models
        if is_switched:
            client.post("/v1/template/unload").raise_for_status()
            client.post("/v1/sampling/override/unload").raise_for_status()
        client.post("/api/generate", json={"model": "model", "keep_alive": 0}).raise_for_status()
        wait_until(lambda: not models.loaded())
        (folder / "tabby_config.yml").write_text("prompt_template: chatml\nsampler_overrides: {max_tokens: 7}\n")
        client.chat()
        expected = (None, None) if is_switched else (7, "chatml")
        assert (backend.jobs[-1].max_tokens, models.loaded()[0].template_name) == expected

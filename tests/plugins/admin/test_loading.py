import json
import socket
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest

from tabby_backends.exllamav3 import ExLlamaV3Backend
from tabby_plugins.admin import loading
from tests.plugins.admin.support import USER, events_of, job_for, names_in, refusal
from tests.support.waiting import wait_until


def load(client, name, **fields):
    return client.post("/v1/model/load", json={"model_name": name} | fields)


def loaded(client):
    return names_in(client.get("/v1/model/list", headers=USER))


def first_event(response):
    return json.loads(next(line for line in response.iter_lines() if line.startswith("data: "))[6:])


def test_a_load_streams_its_steps_and_replaces_the_model(admin):
    events = events_of(load(admin, "beta", max_seq_len=1024, tool_format="glm4_5"))
    steps = [(event["model_type"], event["module"], event["modules"], event["status"]) for event in events]
    assert steps == [*(("model", step, 3, "processing") for step in (1, 2, 3)), ("model", 3, 3, "finished")]
    assert loaded(admin) == ["Beta"]
    parameters = admin.get("/v1/model").json()["parameters"]
    assert (parameters["max_seq_len"], parameters["tool_format"]) == (1024, "glm4_5")


def test_a_loaded_model_is_loaded_again_only_for_other_settings(admin, backend):
    assert [event["status"] for event in events_of(admin.post("/v1/model/load", json={"name": "Alpha"}))] == [
        "finished"
    ]
    for _ in range(2):
        events_of(load(admin, "Alpha", max_seq_len=512))
    assert [settings.max_seq_len for settings in backend.loads] == [None, 512]


def test_a_loaders_whole_body_is_served_and_what_had_no_effect_is_named(admin, backend, caplog):
    body = {
        "backend": "scripted",
        "max_seq_len": None,
        "gpu_split": [],
        "tensor_parallel": False,
        "vision": True,
        "harmony": False,
        "prompt_template": "",
        "tool_format": "",
        "sampling": {"override_preset": "safe_defaults", "top_k": {"override": 9}},
        "draft_model": {"draft_model_name": None, "draft_rope_scale": 2},
        "skip_queue": False,
    }
    assert events_of(load(admin, "Beta", **body))[-1]["ignored"] == ["draft_rope_scale"]
    assert "['draft_rope_scale']" in caplog.text
    assert admin.get("/v1/model").json()["parameters"]["tool_format"] is None
    sampling = job_for(admin, backend).sampling
    assert (sampling.top_k, sampling.temperature) == (9, 0.8)


def test_a_request_places_a_model_on_gpus_and_names_a_draft_inside_its_folder(start, home, backend):
    backend.settings, backend.load_keys = ExLlamaV3Backend.settings, ExLlamaV3Backend.load_keys
    admin = start()
    body = {"gpu_split": [20, 24], "tensor_parallel": True, "draft_model": {"draft_model_name": "Alpha"}}
    assert events_of(load(admin, "Beta", **body))[-1]["ignored"] == []
    settings = backend.loads[-1]
    assert (settings.gpu_split, settings.tensor_parallel, settings.draft_model_name) == ((20, 24), True, "Alpha")
    assert admin.get("/v1/model").json()["parameters"]["draft"]["id"] == "Alpha"
    assert names_in(admin.get("/v1/model/draft/list", headers=USER)) == ["Alpha"]

    for name in ("..", ".", "../outside", "..\\outside", "C:outside", str(home / "outside"), "owner/repository"):
        status, message = refusal(load(admin, "Beta", draft_model={"draft_model_name": name}))
        assert (status, "draft_model_name takes a bare name" in message) == (400, True), name
    assert backend.loads[-1] is settings


def test_progress_arrives_while_others_are_served_and_the_load_outlives_its_client(start, backend):
    admin = start({"models": ["Alpha"]})
    backend.may_finish.clear()
    with admin.stream("POST", "/v1/model/load", json={"model_name": "Beta"}) as response:
        assert first_event(response)["module"] == 1
    assert admin.post("/v1/completions", json={"prompt": "Hi", "model": "Alpha"}).status_code == 200
    backend.may_finish.set()
    wait_until(lambda: loaded(admin) == ["Alpha", "Beta"])
    assert len(backend.loads) == 2


def test_a_load_that_waits_for_a_running_request_opens_its_stream_meanwhile(start, backend, monkeypatch):
    admin = start(max_loaded_models=1)
    monkeypatch.setattr(loading, "_SECONDS_BEFORE_STREAMING", 0.01)
    backend.play(["Once", 600])
    with admin.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}) as running:  # noqa: SIM117
        with admin.stream("POST", "/v1/model/load", json={"model_name": "Beta"}) as response:
            assert (response.status_code, len(backend.loads)) == (200, 1)
            running.close()
            response.read()
    assert events_of(response)[-1]["status"] == "finished"


def test_a_load_that_fails_halfway_ends_in_an_error_and_leaves_the_server_up(admin, backend):
    backend.failure = "out of memory"
    assert "out of memory" in events_of(load(admin, "Beta"))[-1]["error"]["message"]
    backend.failure = None
    assert events_of(load(admin, "Beta"))[-1]["status"] == "finished"


def test_a_bad_request_names_its_fault_and_keeps_the_loaded_model(admin, backend):
    faults = {
        "model_name": {"model_name": 7},
        "max_seq_len": {"max_seq_len": "long"},
        "glm4_5": {"tool_format": "glm45"},
        "prompt_template": {"prompt_template": "../outside"},
        "no sampler preset": {"sampling": {"override_preset": "../outside"}},
        "draft_model": {"draft_model": "Alpha"},
    }
    for cause, fields in faults.items():
        status, message = refusal(load(admin, "Beta", **fields))
        assert (status, cause in message) == (400, True), message
    assert (loaded(admin), len(backend.loads)) == (["Alpha"], 1)


@pytest.mark.parametrize("route", ["/v1/model/load", "/v1/completions"])
def test_no_name_leaves_the_model_folder_or_reaches_the_hub(start, home, backend, monkeypatch, route):
    asked = []
    for function in ("snapshot_download", "list_repo_files"):
        monkeypatch.setattr(huggingface_hub, function, lambda *arguments, **_: asked.append(arguments))
    admin = start({"models": ["Alpha", "Beta"]}, inline_model_loading=True)
    paths = [
        "outside",
        "../outside",
        "..\\outside",
        "Alpha/../../outside",
        str(home / "outside"),
        "~",
        ".",
        "..",
        "a\0",
    ]
    for name in [*paths, "owner/repository", "owner/repository@main:Q8_0"]:
        assert admin.post(route, json={"model_name": name, "model": name, "prompt": "Hi"}).status_code == 404, name
    assert (len(backend.loads), asked) == (2, [])


def test_a_request_sets_no_address_and_no_folder(admin, home, backend):
    with socket.create_server(("127.0.0.1", 0)) as engine:
        url = f"http://127.0.0.1:{engine.getsockname()[1]}/v1"
        for fields in (
            {"backend": "remote", "remote_url": url},
            {"draft_model": {"remote_url": url}},
            {"model_dir": str(home)},
            {"loras": [{"name": "pirate"}]},
            {"draft_model": {"draft_model_dir": str(home)}},
        ):
            status, message = refusal(load(admin, "Beta", **fields))
            assert (status, message.startswith("only config.yml may set")) == (400, True)
        engine.setblocking(False)
        with pytest.raises(BlockingIOError):
            engine.accept()
    assert len(backend.loads) == 1


def test_unloading_waits_for_a_running_request(admin, backend):
    backend.play(["Once", 0.3, " upon"])
    with (
        ThreadPoolExecutor() as pool,
        admin.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}) as running,
    ):
        unloading = pool.submit(admin.post, "/v1/model/unload")
        running.read()
    assert "".join(event["choices"][0]["text"] for event in events_of(running)) == "Once upon"
    assert (unloading.result().status_code, loaded(admin)) == (200, [])
    assert refusal(admin.post("/v1/model/unload")) == (503, "no model is loaded")


def test_of_several_models_the_named_one_is_unloaded(start):
    admin = start({"models": ["Alpha", "Beta"]})
    assert admin.post("/v1/model/unload", json={"model_name": "Gamma"}).status_code == 404
    admin.post("/v1/model/unload", json={"model_name": "Beta"})
    assert loaded(admin) == ["Alpha"]

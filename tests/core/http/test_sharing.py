"""Keys take turns, the busy one is refused, and an operator can limit a key."""

import threading
from contextlib import ExitStack

import pytest

from tabby_core.api import ApiError, FinishedRequest, Usage
from tabby_core.generation import pipeline
from tabby_core.generation.reporting import log_finished
from tabby_core.models.engine_queue import LEAST_UNSTARTED
from tabby_core.testing import ScriptedBackend
from tests.support.capable_backend import CapableBackend
from tests.support.models import model_folder
from tests.support.team import KEYS, CountingBackend, key_of, send_as, team_server
from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"


def said(text, **fields):
    return {"messages": [{"role": "user", "content": text}]} | fields


def open_jobs(client):
    return sum(model.running + model.waiting for model in client.server.services.models.loaded())


def start(client, who, text="Hi", **fields):
    """Send a request, and return its socket once the server has queued it."""
    before = open_jobs(client)
    connection = send_as(who, client.server.url, said(text, **fields))
    wait_until(lambda: open_jobs(client) > before)
    return connection


def status(client, who, **fields):
    return client.post(CHAT, json=said("Hi", **fields), headers=key_of(who)).status_code


def scripted(folder, **more):
    return {"model": {"model_name": model_folder(folder), "backend": "scripted"}} | more


def test_the_next_place_in_a_fixed_batch_goes_to_the_other_key(tmp_path):
    backend = CapableBackend(["Once", 600], max_batch_size=2, has_fixed_batch=True)
    with team_server(tmp_path, scripted(tmp_path), backend) as client, ExitStack() as stack:
        flood = [stack.enter_context(start(client, "ann")) for _ in range(14)]
        stack.enter_context(start(client, "bob", "This is Bob"))
        assert len(backend.jobs) == 2
        flood[0].close()
        wait_until(lambda: len(backend.jobs) == 3)
        assert "This is Bob" in backend.jobs[2].prompt


def test_more_long_choices_than_places_all_end_and_a_late_refusal_keeps_its_status(tmp_path):
    backend = CapableBackend("word" * 600, max_batch_size=2, has_fixed_batch=True)
    with team_server(tmp_path, scripted(tmp_path), backend) as client:
        assert [len(choice["message"]["content"]) for choice in client.ask(n=5).json()["choices"]] == [2400] * 5
        scripts = iter(["One.", "Two."])

        def third_is_refused(_job):
            if script := next(scripts, None):
                return script
            raise ApiError("no more", status=422)

        backend.script = third_is_refused
        assert client.refusal(422, n=3)["message"] == "no more"


def test_an_engine_of_unknown_size_gets_few_jobs_of_one_key_that_it_has_not_started(tmp_path):
    backend = ScriptedBackend([600])
    with team_server(tmp_path, scripted(tmp_path), backend) as client, ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(start(client, "ann"))
        stack.enter_context(start(client, "bob", "This is Bob"))
        wait_until(lambda: "This is Bob" in backend.jobs[-1].prompt)
        assert len(backend.jobs) == LEAST_UNSTARTED + 1


def test_an_engine_of_unknown_size_gets_all_the_jobs_that_it_starts(tmp_path):
    backend = ScriptedBackend(["Once", 600])
    with team_server(tmp_path, scripted(tmp_path), backend) as client, ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(start(client, "ann", n=16))
        wait_until(lambda: len(backend.running) == 48)


def test_the_key_that_filled_the_queue_gets_the_429(tmp_path):
    backend = ScriptedBackend([600], max_batch_size=2)
    config = scripted(tmp_path, limits={"max_waiting_requests": 4})
    with team_server(tmp_path, config, backend) as client, ExitStack() as stack:
        for who in ["ann"] * 6 + ["bob"] * 3:
            stack.enter_context(start(client, who))
        backend.script = "Hello."
        assert [status(client, who) for who in ("ann", "bob", "cy")] == [429, 429, 200]


def test_one_key_s_slow_prompts_leave_threads_for_another(tmp_path, monkeypatch):
    prepare, release, held = pipeline.prepare, threading.Event(), []

    def slow_prepare(request, *arguments, **options):
        if request.prompt.messages[0].content == "Slow":
            held.append(request)
            release.wait(60)
        return prepare(request, *arguments, **options)

    monkeypatch.setattr(pipeline, "prepare", slow_prepare)
    with team_server(tmp_path, scripted(tmp_path), ScriptedBackend("Hello.")) as client, ExitStack() as stack:
        stack.callback(release.set)
        for _ in range(40):
            stack.enter_context(send_as("ann", client.server.url, said("Slow")))
        wait_until(lambda: len(held) >= 8)
        assert (status(client, "bob"), len(held)) == (200, 8)


@pytest.mark.parametrize("is_own", [True, False], ids=["its own", "the default"])
def test_a_key_has_at_most_its_number_of_requests_at_once(tmp_path, is_own):
    backend, keys = ScriptedBackend("Hello."), KEYS + ("key_limits: {ann: {max_requests: 2}}" if is_own else "")
    config = scripted(tmp_path, limits={"max_requests_per_key": 5 if is_own else 2})
    with team_server(tmp_path, config, backend, keys=keys) as client:
        backend.play(*[[600]] * 4)
        with start(client, "ann", n=3), start(client, "ann"):
            wait_until(lambda: len(backend.running) == 4)
            assert client.refusal(429)["code"] == "too_many_requests"
            assert client.post("/v1/messages", json=said("Hi", max_tokens=1)).status_code == 429
            assert (status(client, "bob"), client.get("/v1/models").status_code) == (200, 200)
        wait_until(lambda: not backend.running)
        assert [status(client, "ann") for _ in range(5)] == [200] * 5


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    models = [
        {"model_name": model_folder(folder, "large", tokenizer=True), "alias": ["large", "claude-*"]},
        {"model_name": model_folder(folder, "small"), "alias": ["small", "quick"]},
        {"model_name": model_folder(folder, "asleep"), "load_on_start": False},
    ]
    keys = KEYS + "key_limits: {ann: {models: [quick]}, cy: {models: []}}"
    config = {"model": {"backend": "scripted"}, "models": models}
    with team_server(folder, config, ScriptedBackend("Hello."), keys=keys) as client:
        yield client


@pytest.mark.parametrize("name", ["large", "LARGE:latest", "claude-opus", "asleep"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, said("Hi")),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/messages", said("Hi", max_tokens=1)),
        ("/v1/messages/count_tokens", said("Hi")),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v1/token/encode", {"text": "Hi"}),
        ("/api/chat", said("Hi")),
        ("/api/show", {}),
        ("/infill", {"input_prefix": "a"}),
    ],
)
def test_a_key_can_neither_use_nor_load_another_model_than_its_own(limited, name, path, body):
    response = limited.post(path, json=body | {"model": name})
    assert (response.status_code, "its models are: quick" in response.text) == (403, True)
    assert [model.name for model in limited.server.services.models.loaded()] == ["large", "small"]


def test_a_limited_key_sees_and_reaches_its_own_models(limited):
    assert [limited.ask(model=name).json()["model"] for name in ("small", "quick", "")] == ["small"] * 3
    assert [card["id"] for card in limited.get("/v1/models").json()["data"]] == ["small"]
    assert len(limited.get("/api/tags").json()["models"]) == 1
    assert [status(limited, who, model="large") for who in ("bob", "cy")] == [200, 403]
    assert status(limited, "cy") == 403


@pytest.mark.parametrize("path", [CHAT, "/api/chat", "/v1/messages"])
def test_the_error_for_an_unknown_model_lists_only_the_key_s_own(limited, path):
    response = limited.post(path, json=said("Hi", model="absent", max_tokens=1))
    assert (response.status_code, "small" in response.text, "large" in response.text) == (404, True, False)


def test_a_limited_key_sees_only_the_preset_of_its_own_model(limited):
    models = limited.server.services.models
    models.switch_preset({"top_k": 7}, "large")
    try:
        name, overrides = models.preset("large")
        assert (name, overrides["top_k"]["override"]) == (None, 7)
        assert limited.get("/v1/sampling/overrides").json()["overrides"] == {}
        assert limited.get("/v1/sampling/overrides?model=large").status_code == 403
    finally:
        models.switch_preset(None, "large")


def test_a_limited_admin_key_lists_and_loads_only_its_own_models(tmp_path):
    for name in ("first", "mine", "theirs"):
        model_folder(tmp_path / "models", name)
    keys = "api_key: user\nadmin_key: [key-of-ann, key-of-admin]\nkey_names: {ann: key-of-ann}\n"
    keys += "key_limits: {ann: {models: [MINE]}}"
    config = {"model": {"model_name": "first", "backend": "scripted"}, "embeddings": {"embedding_model_dir": "models"}}
    with team_server(tmp_path, config, ScriptedBackend("Hello."), keys=keys) as client:
        models = client.server.services.models
        for path, field in (("/v1/model", "model_name"), ("/v1/model/embedding", "embedding_model_name")):
            assert {card["id"] for card in client.get(f"{path}/list").json()["data"]} <= {"mine"}
            for name in ("theirs", "absent"):
                assert client.post(f"{path}/load", json={field: name}).status_code == 403
        assert [model.name for model in models.loaded()] == ["first"]
        client.post("/v1/model/load", json={"model_name": "mine"}).raise_for_status()
        assert [model.name for model in models.loaded()] == ["mine"]


def test_a_request_s_waiting_is_told_apart_from_its_reading(tmp_path):
    backend, finished = CountingBackend(), {}
    model = {"model_name": model_folder(tmp_path, tokenizer=True), "backend": "counting", "max_batch_size": 1}
    with team_server(tmp_path, {"model": model}, backend) as client:
        client.server.services.subscribe(lambda request: finished.update({request.key_name: request}))
        backend.runner.may_run.clear()
        with start(client, "ann", max_tokens=1):
            assert backend.runner.is_held.wait(60)
            with start(client, "cy"):
                pass
            wait_until(lambda: "cy" in finished)
            with start(client, "bob", max_tokens=1):
                backend.runner.may_run.set()
                wait_until(lambda: len(finished) == 3)
    ann, bob, cy = (finished[name] for name in ("ann", "bob", "cy"))
    assert cy.seconds_waiting == cy.seconds  # it never started
    assert ann.seconds_to_first_token - ann.seconds_waiting > cy.seconds  # her pass lasted for all of that
    assert 0 < bob.seconds_waiting < bob.seconds_to_first_token


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_the_wait_for_a_load_is_told_apart_too(tmp_path, path):
    class SlowLoading(ScriptedBackend):
        def load(self, *arguments):
            threading.Event().wait(0.2)
            return super().load(*arguments)

    config, finished = scripted(tmp_path), []
    config["model"]["load_on_start"] = False
    with team_server(tmp_path, config, SlowLoading("Hello.")) as client:
        client.server.services.subscribe(finished.append)
        client.post(path, json=said("Hi", max_tokens=9)).raise_for_status()
    assert finished[0].seconds_loading >= 0.2


def test_the_log_s_line_has_each_part_of_the_time_and_what_was_unusual(log):
    fields = {"model": "m", "tool_format": None, "outcome": "stop", "usage": Usage(9, 4), "malformed_calls": 0}
    fields |= {"calls": 2, "seconds": 9, "seconds_to_first_token": 7}
    log_finished(FinishedRequest(**fields))
    log_finished(FinishedRequest(**fields, seconds_waiting=5, seconds_loading=30, tries=2, masked_calls=1))
    plain, slow = (line.partition("(0 cached), first token after 7.00 s ")[2] for line in log.lines)
    assert plain == "(0.00 s waiting, 7.00 s reading), output 4 tokens at 2.0/s"
    assert slow == (
        "(5.00 s waiting, 2.00 s reading), output 4 tokens at 2.0/s; 2 tries; "
        "the mask chose a value in 1 of 2 calls; before that, 30.00 s loading the model"
    )

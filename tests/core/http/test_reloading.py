"""Reading the config again while the server runs."""

import asyncio
import json
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import msgspec
import pytest

from tabby_core.api import hookimpl
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.http.server import Server
from tabby_core.plugins.loading import Plugins
from tabby_core.testing import ScriptedBackend
from tests.support.client import Client
from tests.support.models import model_folder
from tests.support.process import serve_process
from tests.support.scripted_server import SCRIPTED_SERVER
from tests.support.waiting import wait_until


class Colours(msgspec.Struct):
    sky: str = "blue"


class Backend(ScriptedBackend):
    """It notes each load, and has no memory for a context of 666 tokens."""

    def __init__(self):
        super().__init__("Fine.")
        self.loads = []
        self.may_load = threading.Event()
        self.may_load.set()

    def load(self, source, facts, settings, progress):
        self.loads.append(source.folder.name)
        self.may_load.wait(30)
        if settings.max_seq_len == 666:
            raise MemoryError("it does not fit")
        return super().load(source, facts, settings, progress)

    @hookimpl
    def tabby_config_sections(self):
        return {"colours": Colours}


class Operator(Client):
    """A client that can also rewrite the server's config."""

    def write(self, **sections):
        usual = {"network": {"port": 0, "disable_auth": True}, "model": {"backend": "scripted"}}
        merged = sections | {name: keys | sections.get(name, {}) for name, keys in usual.items()}
        Path("config.yml").write_text(json.dumps(merged, indent=1))

    def reload(self, **sections):
        self.write(**sections)
        return self.signal()

    def signal(self):
        """Return the line with which the server takes or refuses the file."""
        seen = len(self.log.having("he config"))
        self.loop.call_soon_threadsafe(self.server.reloader.request)
        return self.log.wait_for("he config", count=seen + 1)[-1]

    def loaded(self):
        return {model.name: model.context_length for model in self.server.services.models.loaded()}

    @contextmanager
    def open_stream(self, model):
        """Keep a generation running until the block ends, and check that it then finishes."""
        may_end, before = threading.Event(), len(self.backend.jobs)

        def script():
            yield "Before, "
            yield from takewhile(lambda _: not may_end.is_set(), iter(lambda: 0.01, None))
            yield "after."

        self.backend.play(script())
        with ThreadPoolExecutor() as pool:
            deltas = pool.submit(self.deltas, model=model)
            try:
                wait_until(lambda: len(self.backend.jobs) > before)
                yield
            finally:
                may_end.set()
        assert "".join(delta.get("content") or "" for delta in deltas.result()) == "Before, after."


@pytest.fixture
def running(tmp_path, monkeypatch, log):
    monkeypatch.chdir(tmp_path)
    for name in "abcd":
        model_folder(tmp_path / "models", name, context_length=1000)

    @contextmanager
    def run(flags=None, **sections):
        with Operator(timeout=60) as client:
            client.write(**sections)
            client.backend, client.log, ready = Backend(), log, Future()
            plugins = Plugins(["hermes"], [client.backend])
            client.server = server = Server(Configuration(plugins, None, flags))
            client.base_url = server.url
            callbacks = (lambda _name: None, lambda: ready.set_result(asyncio.get_running_loop()))
            thread = threading.Thread(target=server.run, args=callbacks)
            thread.start()
            try:
                client.loop = ready.result(60)
                yield client
            finally:
                server.stop()
                thread.join()

    return run


def test_limits_logging_origins_and_hosts_change_under_a_stream(running, log):
    page = {"origin": "https://ui.example", "host": "llm.example"}
    with running(models=["a"]) as client, client.open_stream("a"):
        assert client.get("/v1/models", headers=page).status_code == 403
        client.reload(
            models=["a"],
            network={"allowed_origins": page["origin"], "allowed_hosts": page["host"]},
            limits={"max_choices": 1, "max_header_bytes": 1000},
            logging={"log_format": "json"},
        )
        assert client.get("/v1/models", headers=page).headers["access-control-allow-origin"] == page["origin"]
        assert "limits.max_choices" in client.refusal(n=2)["message"]
        assert client.get("/health", headers={"x-long": "a" * 2000}).status_code == 431
        assert json.loads(log.lines[-1])["status"] == 431
        assert client.backend.loads == ["a"]


def test_models_are_added_removed_reloaded_or_left_alone(running):
    with running(models=["a", "b", "c"]) as client:
        with client.open_stream("b"), client.open_stream("c"):
            models = ["d", {"model_name": "c", "max_seq_len": 500}, {"model_name": "a", "alias": ["a", "gpt-*"]}]
            client.reload(models=models, model={"max_loaded_models": 3})
            wait_until(lambda: list(client.loaded()) == ["c", "a"])
            assert client.refusal(404, model="b")["code"] == "model_not_found"
            assert client.ask(model="gpt-4").json()["model"] == "a"
            # d waits for the place of b, whose stream still runs, and that holds up no other change.
            client.reload(models=models, model={"max_loaded_models": 3}, limits={"max_choices": 1})
            assert client.refusal(model="a", n=2)["param"] == "n"
            assert not client.log.having("Unloaded")
        wait_until(lambda: client.loaded() == {"d": 1000, "c": 500, "a": 1000})
        assert client.log.wait_for("Unloaded b")
        assert client.backend.loads == ["a", "b", "c", "d", "c"]


def test_the_only_model_is_swapped_and_its_folder_s_keys_count(running):
    with running(model={"model_name": "a"}) as client:
        client.reload(model={"model_name": "b"})
        wait_until(lambda: client.loaded() == {"b": 1000})
        Path("models/b/tabby_config.yml").write_text("max_seq_len: 700\n")
        client.signal()
        wait_until(lambda: client.loaded() == {"b": 700})
        assert client.backend.loads == ["a", "b", "b"]


def test_models_on_demand_stay_so_and_a_lower_limit_unloads(running):
    resting = {"model_name": "c", "load_on_start": False}
    with running(models=["a", "b", resting]) as client:
        client.chat(model="a")
        client.reload(models=["a", "b", resting | {"max_seq_len": 500}, "d"], model={"max_loaded_models": 1})
        wait_until(lambda: list(client.loaded()) == ["a"])
        client.chat(model="c")
        assert (client.loaded(), client.backend.loads) == ({"c": 500}, ["a", "b", "c"])
        assert [client.ask(model=name).json()["model"] for name in "bd"] == ["b", "d"]


@pytest.mark.parametrize("limit", [None, 1])
def test_a_model_that_fails_with_its_new_keys_keeps_its_old_ones(running, limit):
    with running(models=["a"]) as client:
        for attempts in (1, 2):
            client.reload(models=[{"model_name": "a", "max_seq_len": 666}], model={"max_loaded_models": limit})
            client.log.wait_for("a keeps its former keys", count=attempts)
            assert client.loaded() == {"a": 1000}
        assert len(client.backend.loads) == (5 if limit else 3)


def test_a_model_comes_back_although_its_folder_still_has_the_keys_that_failed(running):
    with running(models=["a"], model={"max_loaded_models": 1}) as client:
        Path("models/a/tabby_config.yml").write_text("max_seq_len: 666\n")
        client.signal()
        client.log.wait_for("a keeps its former keys")
        assert client.loaded() == {"a": 1000}


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_model_stays_with_its_aliases_if_its_successor_fails(running, limit, is_listed):
    def config(**keys):
        shared = {"max_loaded_models": limit}
        return {"model": shared, "models": [keys]} if is_listed else {"model": shared | keys}

    with running(**config(model_name="a", alias=["a", "old"])) as client:
        client.reload(**config(model_name="b", max_seq_len=666))
        client.log.wait_for("a stays in place of b")
        assert [client.ask(model=name).json()["model"] for name in ("", "old")] == ["a", "a"]
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["a"]
        client.reload(**config(model_name="b"))
        wait_until(lambda: client.loaded() == {"b": 1000})


def test_the_former_model_answers_until_its_successor_has_loaded(running):
    with running(model={"model_name": "a"}) as client:
        client.backend.may_load.clear()
        client.reload(model={"model_name": "b"})
        wait_until(lambda: "b" in client.backend.loads)
        answered_by = client.ask(model="gpt-4").json()["model"]
        client.backend.may_load.set()
        assert answered_by == "a"
        wait_until(lambda: client.loaded() == {"b": 1000})


def test_a_new_name_loads_no_weights_even_if_two_models_exchange_theirs(running):
    def named(first, second):
        return [{"model_name": "a", "alias": first, "max_seq_len": 500}, {"model_name": "b", "alias": second}]

    with running(models=named("x", "y")) as client, client.open_stream("x"):
        client.reload(models=named("y", "x"))
        wait_until(lambda: client.loaded() == {"y": 500, "x": 1000})
        client.reload(models=named("y", "z"))
        wait_until(lambda: client.loaded() == {"y": 500, "z": 1000})
        assert (client.ask(model="z").json()["model"], client.ask(model="x").status_code) == ("z", 404)
        assert client.backend.loads == ["a", "b"]
        client.reload(models=[*named("y", "z")[:1], {"model_name": "b", "alias": "z", "max_seq_len": 700}])
        wait_until(lambda: client.loaded() == {"y": 500, "z": 700})


def test_the_model_that_is_left_does_not_answer_for_one_that_was_removed(running):
    with running(models=["a", {"model_name": "b", "alias": ["large", "gpt-*"]}]) as client:
        client.reload(models=["a"])
        client.log.wait_for("Unloaded large")
        assert [client.ask(model=name).status_code for name in ("large", "gpt-4", "any")] == [404, 404, 200]


def test_a_file_that_is_empty_or_has_lost_its_models_changes_nothing(running):
    with running(models=["a"], limits={"max_choices": 1}) as client:
        assert "names no model any more" in client.reload()
        for text in ("", "# only a comment\n", "network:\n"):
            Path("config.yml").write_text(text)
            assert "The config stays as it was: config.yml is empty" in client.signal()
        assert (client.ask().status_code, client.ask(n=2).status_code) == (200, 400)


def test_a_bad_file_is_named_with_its_key_and_changes_nothing(running):
    stricter = {"max_choices": 1}
    with running(models=["a"]) as client:
        for sections, key in [
            ({"models": ["b"], "limits": stricter | {"max_tools": "many"}}, "max_tools"),
            ({"models": ["absent"], "limits": stricter}, "absent"),
            ({"models": ["b", {"model_name": "c", "alias": "b"}], "limits": stricter}, "alias"),
            ({"models": [{"model_name": "a", "backend": "auto", "max_seq_len": "x"}], "limits": stricter}, "max_seq"),
        ]:
            line = client.reload(**sections)
            assert "The config stays as it was: config.yml, line " in line
            assert key in line
        Path("config.yml").write_text("models: [")
        assert "not valid YAML" in client.signal()
        Path("config.yml").unlink()
        assert "cannot read config.yml" in client.signal()
        assert (client.ask(n=2).status_code, client.backend.loads) == (200, ["a"])


def test_flags_keep_their_priority_and_what_needs_a_restart_is_named(running):
    flags = {"limits": {"max_choices": Entry("2", "--set")}, "model": {"model_name": Entry("a", "--model")}}
    with running(flags) as client:
        fixed = {"network": {"port": 1}, "plugins": {"disable": ["ollama"]}, "colours": {"sky": "red"}}
        client.reload(models=["b"], limits={"max_choices": 9}, **fixed)
        assert client.log.wait_for("need a restart")[0].endswith(": network.port, plugins.disable, colours.sky")
        assert client.server.services.config.section(Colours).sky == "blue"
        assert (client.ask(n=3).status_code, list(client.loaded())) == (400, ["a"])


def test_keys_can_be_turned_on_but_not_off(running):
    with running() as client:
        Path("api_tokens.yml").write_text("api_key: [")
        assert "api_tokens.yml" in client.reload(network={"disable_auth": False})
        Path("api_tokens.yml").write_text("api_key: first")
        client.signal()
        assert client.get("/v1/models").status_code == 401
        client.reload(network={"disable_auth": True})
        assert client.log.wait_for("need a restart", "network.disable_auth")
        assert client.get("/v1/models").status_code == 401
        assert client.get("/v1/models", headers={"x-api-key": "first"}).status_code == 200


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="this platform has no SIGHUP")
def test_sighup_asks_for_it():
    with serve_process({}, program=SCRIPTED_SERVER) as server:
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Reloaded the config" in server.log())
        server.process.terminate()
        assert server.process.wait(60) == 0

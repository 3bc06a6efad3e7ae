"""A runner in a child process, behind the whole server."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tabby_core.api import SetupError
from tabby_core.stepping import threaded_engine
from tabby_core.stepping.process import ProcessRunner
from tests.support.client import events_of, served
from tests.support.files import ROOT
from tests.support.flat_backend import CRASH, HANG, RAISE, FlatBackend
from tests.support.models import model_folder
from tests.support.waiting import wait_until

ENDLESS = {"prompt": "Hi", "stream": True, "ban_eos_token": True}


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setattr(threaded_engine, "RESTART_DELAYS", (0, 0.1))
    models = [{"model_name": model_folder(tmp_path, name, tokenizer=True), "backend": "flat"} for name in "ab"]
    with served({"models": models, "limits": {"max_engine_silence_seconds": 3}}, FlatBackend()) as client:
        client.pid = lambda name="a": int((tmp_path / name / "pid").read_text())
        client.complete = lambda prompt="Hi", **more: client.post(
            "/v1/completions", json={"model": "a", "prompt": prompt, "max_tokens": 2} | more
        )
        yield client


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process name itself")
def test_each_child_has_its_model_s_name(client):
    assert [psutil.Process(client.pid(name)).name() for name in "ab"] == ["a", "b"]
    assert psutil.Process(client.pid("b")).cmdline()[-1] == "b"


@pytest.mark.skipif(sys.platform != "linux", reason="the figures come from /proc")
def test_the_metrics_have_the_memory_of_each_model_s_process(client):
    (line,) = (line for line in client.get("/metrics").text.splitlines() if 'memory_bytes{model="b"}' in line)
    assert float(line.split()[1]) == pytest.approx(psutil.Process(client.pid("b")).memory_info().rss, rel=0.05)


def test_a_kill_in_mid_stream_fails_only_that_models_requests_and_the_next_is_served(client, caplog):
    with (
        client.stream("POST", "/v1/completions", json=ENDLESS | {"model": "a"}) as doomed,
        client.stream("POST", "/v1/completions", json=ENDLESS | {"model": "b", "max_tokens": 300}) as other,
    ):
        lines = doomed.iter_lines()
        next(lines)
        first = client.pid()
        assert len({first, client.pid("b"), os.getpid()}) == 3
        os.kill(first, signal.SIGKILL)
        assert "signal 9" in [line for line in lines if line][-1]
        other.read()
    assert events_of(other)[-1] == "[DONE]"
    assert client.complete().status_code == 200
    assert client.pid() != first
    assert client.get("/health").status_code == 200
    assert "Flat is loading" in caplog.text


def test_a_kill_while_idle_costs_no_request(client):
    os.kill(client.pid(), signal.SIGKILL)
    assert client.complete().status_code == 200


@pytest.mark.parametrize(("token", "status", "restarts"), [(CRASH, 503, True), (HANG, 504, True), (RAISE, 500, False)])
def test_a_request_that_harms_the_model_fails_alone(client, token, status, restarts):
    first = client.pid()
    assert client.complete([token]).status_code == status
    wait_until(lambda: client.get("/health").status_code == 200)
    assert client.complete().status_code == 200
    assert (client.pid() != first) == restarts


def test_a_model_that_does_not_load_again_is_unhealthy_until_it_does(client, tmp_path):
    (tmp_path / "a" / "broken").touch()
    os.kill(client.pid(), signal.SIGKILL)
    wait_until(lambda: "the weights are broken" in client.get("/health").text)
    assert (client.complete().status_code, client.complete(model="b").status_code) == (503, 200)
    (tmp_path / "a" / "broken").unlink()
    wait_until(lambda: client.get("/health").status_code == 200)
    assert client.complete().status_code == 200


def test_an_unload_ends_the_process(client):
    assert client.post("/v1/model/unload", json={"model": "a"}).status_code == 200
    assert (is_gone(client.pid()), is_gone(client.pid("b"))) == (True, False)


def test_without_isolation_the_model_is_in_the_servers_process(tmp_path):
    folder = model_folder(tmp_path, tokenizer=True)
    with served({"model": {"model_name": folder, "backend": "flat", "isolate": False}}, FlatBackend()):
        assert (folder / "pid").read_text() == str(os.getpid())


def test_a_crash_while_loading_is_a_setup_error():
    with pytest.raises(SetupError, match="signal 9"):
        ProcessRunner("tests.core.stepping.test_process:crash", progress=print)


def crash(progress):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_child_that_hangs_does_not_outlive_its_parent(tmp_path):
    script = f"""
from tabby_core.stepping.process import ProcessRunner, Feed
runner = ProcessRunner("tests.support.flat_backend:FlatRunner", {str(tmp_path)!r}, progress=max)
print(runner.pid, flush=True)
runner.forward([Feed(0, 0, [{HANG}], True)])
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        parent.kill()
    wait_until(lambda: is_gone(child))

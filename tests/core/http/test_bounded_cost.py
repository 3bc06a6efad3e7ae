"""What images and clients without a key may cost."""

import socket
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tabby_core.api import Route, hookimpl
from tabby_core.generation.images import checks as image_checks
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.images import data_url
from tests.support.models import model_folder
from tests.support.raw_http import send_request
from tests.support.team import CountingBackend, team_server
from tests.support.waiting import wait_until


def shown(shade):
    image = {"type": "image_url", "image_url": {"url": data_url(f"#0000{shade:02x}")}}
    return {"model": "seeing", "messages": [{"role": "user", "content": [image]}], "max_tokens": 1}


@pytest.fixture
def client(tmp_path):
    backend = CountingBackend()
    models = [
        {"model_name": model_folder(tmp_path, "seeing", tokenizer=True), "backend": "counting"},
        {"model_name": model_folder(tmp_path, "other"), "backend": "scripted"},
    ]
    with served({"models": models}, backend, ScriptedBackend("Hello.")) as client:
        client.runner = backend.runner
        yield client


def count_calls(monkeypatch, name, release=None):
    calls, function = [], getattr(image_checks, name)

    def counted(*arguments):
        calls.append(arguments)
        if release:
            release.wait(60)
        return function(*arguments)

    monkeypatch.setattr(image_checks, name, counted)
    return calls


def test_only_two_images_are_decoded_at_a_time(client, monkeypatch):
    release = threading.Event()
    arrived, decoded = count_calls(monkeypatch, "_with_data"), count_calls(monkeypatch, "_media_type", release)
    with ExitStack() as stack:
        stack.callback(release.set)
        for shade in range(12):
            stack.enter_context(send_request(client.server.url, shown(shade)))
        wait_until(lambda: len(arrived) == 12 and len(decoded) >= 2)
        client.chat(model="other")
        assert len(decoded) == 2


def test_images_that_wait_for_one_model_block_no_other_and_are_dropped_with_their_clients(client, monkeypatch):
    decoded = count_calls(monkeypatch, "_media_type")
    client.runner.may_run.clear()
    with send_request(client.server.url, shown(0) | {"messages": [{"role": "user", "content": "Hi"}]}):
        assert client.runner.is_held.wait(60)
        with ExitStack() as stack:
            for shade in range(40):
                stack.enter_context(send_request(client.server.url, shown(shade)))
            wait_until(lambda: len(decoded) == 40)
            assert client.chat(model="other")["message"]["content"] == "Hello."
        open_jobs = client.server.services.registry.find("seeing").open_jobs
        wait_until(lambda: open_jobs.has_room(1, 2))
        client.runner.may_run.set()
    client.post("/v1/chat/completions", json=shown(99)).raise_for_status()
    assert client.runner.images_measured == 2 + 1


class Webhook:
    @hookimpl
    def tabby_routes(self):
        async def measure(request):
            return len(request.body)

        return [Route("POST", "/hook", measure, "public", body=str)]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with team_server(tmp_path_factory.mktemp("guarded"), {}, Webhook()) as client:
        yield client


@pytest.mark.parametrize(("line", "status"), [("GET /health", 200), ("GET /", 200), ("POST /hook", 413)])
def test_a_client_without_a_key_is_answered_without_a_wait_for_its_large_body(guarded, line, status):
    address = urlsplit(guarded.server.url)
    with socket.create_connection((address.hostname, address.port), timeout=20) as connection:
        connection.sendall(f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 30000000\r\n\r\n".encode())
        assert int(connection.recv(12)[9:]) == status


def test_a_public_route_takes_a_small_body_from_anyone_and_a_large_one_only_with_a_key(guarded):
    keyless = {"authorization": ""}
    assert guarded.post("/hook", json="a" * 60_000, headers=keyless).json() == 60_000
    chunked = guarded.post("/hook", content=iter([b'"', b"a" * 70_000, b'"']), headers=keyless)
    assert (chunked.status_code, "max_keyless_body_bytes" in chunked.text) == (413, True)
    assert guarded.post("/hook", json="a" * 70_000).json() == 70_000

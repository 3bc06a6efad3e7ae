"""Clients that send too much or too slowly, and a server that must stop."""

import json
import logging
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import pytest

from tabby_core.http import connection
from tabby_core.runtime.logs import LogFormatter
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.models import model_folder
from tests.support.process import serve_process
from tests.support.replay_engine import Script, replay_process
from tests.support.waiting import wait_until

POST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model = {"model_name": model_folder(tmp_path_factory.mktemp("models")), "backend": "scripted"}
    with served({"model": model, "limits": {"max_request_seconds": 1}}, ScriptedBackend("Hi.")) as client:
        yield client


def answer_to(client, *parts, pause=0):
    """Send the parts, and return all that comes back before the server closes the connection."""
    with socket.create_connection(("127.0.0.1", urlsplit(client.server.url).port), 30) as sock:
        data = b""
        with suppress(ConnectionError):
            for part in parts:
                sock.sendall(part)
                time.sleep(pause)
        with suppress(ConnectionError):
            while received := sock.recv(2**16):
                data += received
        return data


@pytest.mark.parametrize(
    "request_",
    [
        POST + b"X: " + b"a" * 70_000,
        b"GET /" + b"a" * 70_000,
        POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\n" + b"X: a\r\n" * 70_000,
    ],
    ids=["header", "path", "trailers"],
)
def test_headers_have_a_limit(client, request_):
    assert b"max_header_bytes" in answer_to(client, request_)


def test_large_headers_and_a_larger_body_pass(client):
    body = {"messages": [{"role": "user", "content": "a" * 500_000}]}
    for _ in range(3):
        assert client.post("/v1/chat/completions", json=body, headers={"x": "a" * 50_000}).status_code == 200


@pytest.mark.parametrize("parts", [[POST, *[b"X: a\r\n"] * 8], [POST + b"Content-Length: 99\r\n\r\n", *[b" "] * 8]])
def test_a_request_that_trickles_in_is_cut_off(client, parts):
    assert answer_to(client, *parts, pause=0.1).startswith(b"HTTP/1.1 408")


def test_a_connection_that_sends_nothing_is_closed(client):
    assert answer_to(client) == b""


def test_a_length_may_have_any_number_of_leading_zeros(client):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
    head = POST + b"Connection: close\r\nContent-Length: %05000d\r\n\r\n" % len(body)
    assert answer_to(client, head + body).startswith(b"HTTP/1.1 200")


def test_a_large_upload_gets_more_time(client):
    body = json.dumps({"messages": [{"role": "user", "content": "a" * 400_000}]}).encode()
    head = POST + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
    parts = [body[start : start + 100_000] for start in range(0, len(body), 100_000)]
    assert answer_to(client, head + parts[0], *parts[1:], pause=0.4).startswith(b"HTTP/1.1 200")


def test_an_upload_that_was_refused_earns_no_time(client, monkeypatch):
    monkeypatch.setattr(connection, "SECONDS_AFTER_REFUSAL", 0.2)
    assert b"413" in answer_to(client, POST + b"Content-Length: 999999999\r\n\r\n", b" " * 5_000_000)


def test_at_shutdown_every_protocol_gets_its_own_error(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    bodies = {
        "/v1/chat/completions": {"messages": messages},
        "/v1/messages": {"messages": messages, "max_tokens": 999},
        "/v1/responses": {"input": "Hi"},
    }
    with replay_process(Script(text="Hi", end="hang")) as engine, ThreadPoolExecutor(6) as pool:
        model = {"model_name": model_folder(tmp_path), "remote_url": engine.url}
        with serve_process({"model": model, "network": {"shutdown_seconds": 0.2}}) as server:
            answers = {
                (path, stream): pool.submit(httpx.post, server.url + path, json=body | {"stream": stream}, timeout=60)
                for path, body in bodies.items()
                for stream in (False, True)
            }
            wait_until(lambda: engine.stats()["open"] == 6)
            server.process.terminate()
            assert server.process.wait(30) == 0
            assert "Traceback" not in server.log()
    for (path, stream), answer in answers.items():
        assert "shutting down" in answer.result().text, path
        assert stream or answer.result().status_code >= 500
    assert "event: error" in answers["/v1/messages", True].result().text


@pytest.mark.parametrize("mark", ["\n", "\r", "\x85", "\u2028", "\x1b[2J\n"])
def test_text_in_the_log_cannot_begin_a_line(mark):
    record = logging.makeLogRecord({"msg": f"a{mark}2026-01-01 INFO forged", "levelname": "INFO"})
    text = LogFormatter().format(record)
    assert all(line.startswith("    ") for line in text.splitlines()[1:])
    assert text.replace("\n", "").isprintable()

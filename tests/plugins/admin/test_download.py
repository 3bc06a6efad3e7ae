"""Tests `/v1/download`, with the hub's real library against a mock hub."""

import os
import random
import socket
from http import HTTPStatus

import pytest

from tests.core.cli.mock_hub import REPOSITORY, MockHub
from tests.plugins.admin.support import refusal
from tests.support.waiting import wait_until

CHUNK = 2**16
WEIGHTS = random.Random(0).randbytes(5 * CHUNK)
FILES = {"config.json": b"{}", "model.safetensors": WEIGHTS, "onnx/model.onnx": b"other"}


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with MockHub(FILES) as hub:
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        for name, value in hub.environment(tmp_path_factory.mktemp("hf")).items():
            monkeypatch.setenv(name, value)
        yield hub


def download(client, **fields):
    return client.post("/v1/download", json={"repo_id": REPOSITORY, "chunk_limit": CHUNK / 2**20} | fields)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_model_arrives_whole_and_can_be_listed(admin, hub, home):
    assert download(admin, revision="4bpw", token="secret").json() == {"download_path": str(home / "models/tiny")}
    assert (contents(home / "models/tiny"), hub.tokens) == (FILES, {"Bearer secret"})
    assert sorted(path.name for path in (home / "models").iterdir()) == ["Alpha", "Beta", "tiny"]
    assert "tiny" in admin.get("/v1/model/list").text
    assert "exists already" in refusal(download(admin))[1]


def test_an_adapter_goes_to_its_own_folder_with_the_chosen_files(admin, hub, home):
    download(admin, repo_type="lora", folder_name="mine", include=["*model*"], exclude=["onnx/*"])
    assert list(contents(home / "loras/mine")) == ["model.safetensors"]


@pytest.mark.parametrize(
    "name", ["..", "../escaped", "a/../../escaped", "..\\escaped", "C:escaped", ".", "a\0b", "HOME"]
)
def test_a_folder_s_name_is_no_path(admin, hub, home, name):
    before = contents(home)
    assert refusal(download(admin, folder_name=name.replace("HOME", str(home / "escaped"))))[0] == 400
    assert (contents(home), hub.tokens) == (before, set())


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"include": ["*escaped"]}, "outside its folder"),
        ({"include": ["*.safetensors"]}, "it is gated: accept its licence"),
        ({"include": ["absent"]}, "no file of the repository matches"),
        ({"repo_id": "acme/absent"}, "check the spelling"),
        ({"revision": "no-such-branch"}, "no branch, tag or commit"),
    ],
)
def test_a_refusal_says_why_and_leaves_nothing(admin, hub, home, fields, reason):
    before = sorted(home.rglob("*"))
    hub.files, hub.is_gated = {"../escaped": b"x", "model.safetensors": WEIGHTS}, True
    status, message = refusal(download(admin, **fields))
    assert (status, reason in message) == (400, True), message
    assert sorted(home.rglob("*")) == before


def test_a_busy_hub_and_a_broken_connection_cost_nothing(admin, hub, home):
    hub.hiccups = [HTTPStatus.TOO_MANY_REQUESTS, 2 * CHUNK]
    download(admin).raise_for_status()
    assert contents(home / "models/tiny") == FILES
    assert [start for name, start in hub.downloads if name == "model.safetensors"] == [0, 0, 2 * CHUNK]


def test_after_a_failure_the_same_request_gets_only_what_is_missing_or_has_changed(admin, hub, home):
    hub.files = {"README.md": b"Old.", "unwanted.json": b"{}"} | FILES
    hub.hiccups = [2 * CHUNK, HTTPStatus.BAD_GATEWAY]
    assert refusal(download(admin))[0] == 400
    assert "tiny" not in admin.get("/v1/model/list").text
    hub.push({"README.md": b"New."})
    hub.downloads.clear()
    download(admin, exclude=["unwanted*"]).raise_for_status()
    assert contents(home / "models/tiny") == FILES | {"README.md": b"New."}
    assert hub.downloads == [("README.md", 0), ("model.safetensors", 2 * CHUNK), ("onnx/model.onnx", 0)]


def test_a_client_that_leaves_and_a_timeout_stop_the_download_and_keep_what_has_arrived(admin, hub, home):
    hub.stall_after = 2 * CHUNK
    body = b'{"repo_id": "%s", "chunk_limit": 0.0625}' % REPOSITORY.encode()
    head = b"POST /v1/download HTTP/1.1\r\nhost: localhost\r\nx-admin-key: admin-key\r\ncontent-length: %d\r\n\r\n"
    with socket.create_connection((admin.base_url.host, admin.base_url.port)) as connection:
        connection.sendall(head % len(body) + body)
        wait_until(lambda: [file.stat().st_size for file in home.rglob("*.partial")] == [2 * CHUNK], 120)
        assert "being downloaded already" in refusal(download(admin))[1]
    hub.is_silent = True
    wait_until(lambda: "timed out" in refusal(download(admin, timeout=0.01))[1])
    hub.is_silent, hub.stall_after = False, None
    download(admin).raise_for_status()
    assert (contents(home / "models/tiny"), hub.downloads[-2]) == (FILES, ("model.safetensors", 2 * CHUNK))

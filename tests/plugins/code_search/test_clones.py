import base64
import os
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tabby_core.api import SetupError
from tabby_plugins.code_search.repositories import parse_repository

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def own_git_config(tmp_path, monkeypatch):
    """Use a git config whose credential helper stores every password that works."""
    (tmp_path / "gitconfig").write_text(f"[credential]\nhelper = store --file {tmp_path / 'stored'}\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def https_address(workspace, tmp_path, monkeypatch):
    """Serve the workspace's repository over https on loopback. Only the user ann, with her password, may read it."""

    class Git(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Authorization"] != "Basic " + base64.b64encode(f"ann:{SECRET}/$ '".encode()).decode():
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n")
                return
            path, _, query = self.path.partition("?")
            request = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            request |= {"CONTENT_TYPE": self.headers.get("Content-Type", ""), "GIT_PROTOCOL": "version=2"}
            export = {"GIT_PROJECT_ROOT": str(tmp_path), "GIT_HTTP_EXPORT_ALL": "1"}
            reply = subprocess.check_output(["git", "http-backend"], input=body, env=os.environ | request | export)
            size = len(reply.partition(b"\r\n\r\n")[2])
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n%b" % (size, reply))

        do_GET = do_POST = answer  # noqa: N815

    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    monkeypatch.setenv("GIT_SSL_CAINFO", str(certificate))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    workspace.commit({"a.py": "def load(): ..."})
    with HTTPServer(("127.0.0.1", 0), Git) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/repository"
        server.shutdown()


def test_a_clone_follows_its_origin_and_goes_with_it(workspace):
    url = workspace.repository.as_uri()
    workspace.commit({"a.py": "def kept(): ...", "b.py": "def deleted(): ..."})
    workspace.write({"draft.py": "def uncommitted(): ..."})
    assert workspace.run(url).ok
    assert sorted(workspace.names()) == ["deleted", "kept"]

    workspace.git("rm", "b.py")
    workspace.commit({"draft.py": "def added(): ..."})
    [clone] = (workspace.data_dir / "repositories").iterdir()
    (clone / ".git" / "shallow.lock").touch()  # a killed fetch leaves this file behind
    assert "1 files read (1 definitions), 1 unchanged, 1 deleted" in workspace.run(url).output
    assert sorted(workspace.names()) == ["added", "kept"]

    workspace.run("--remove", url)
    assert not clone.exists()


def test_a_run_from_a_git_hook_leaves_that_repository_alone(workspace, monkeypatch):
    workspace.commit({"a.py": "def load(): ..."})
    head = (workspace.repository / ".git" / "HEAD").read_text()
    monkeypatch.setenv("GIT_DIR", str(workspace.repository / ".git"))
    assert workspace.run(workspace.repository.as_uri()).ok
    assert (workspace.repository / ".git" / "HEAD").read_text() == head


def test_credentials_are_used_and_kept_nowhere(workspace, https_address, tmp_path):
    result = workspace.run(f"https://ann:{SECRET}%2F$%20'@{https_address}")
    assert result.ok, result.output
    assert [hit.git_url for hit in workspace.hits("load")] == [f"https://{https_address}"]
    assert SECRET not in result.output
    assert [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []


@pytest.mark.parametrize("userinfo", ["", f"ann:{SECRET}@", f"{SECRET}@"])
def test_a_refused_login_fails_without_a_prompt_or_the_secret(workspace, https_address, userinfo):
    result = workspace.run(f"https://{userinfo}{https_address}")
    assert not result.ok
    assert ("Authentication failed" if userinfo else "prompts disabled") in result.output
    assert SECRET not in result.output


def test_a_silent_server_times_out(workspace):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = workspace.run(f"https://127.0.0.1:{silent.getsockname()[1]}/a.git", git_timeout=1)
    assert "did not finish in 1 s" in result.output


@pytest.mark.parametrize("start", ["git@127.0.0.1:", f"ssh://git:{SECRET}@127.0.0.1"])
def test_ssh_urls_are_cloned(workspace, tmp_path, monkeypatch, start):
    (tmp_path / "ssh").write_text('#!/bin/sh\nfor last; do :; done\nexec sh -c "$last"\n')  # connects to nothing
    (tmp_path / "ssh").chmod(0o700)
    monkeypatch.setenv("GIT_SSH_COMMAND", str(tmp_path / "ssh"))
    workspace.commit({"a.py": "def load(): ..."})
    assert workspace.run(f"{start}{workspace.repository}").ok
    assert workspace.hits("load")[0].git_url == f"{start}{workspace.repository}".replace(f":{SECRET}", "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"http://ann:{SECRET}@127.0.0.1/a", "must start with"),
        ("git://127.0.0.1/a", "must start with"),
        ("ext::true", "neither a folder"),
        ("ssh://-v/a", "must name a host"),
        (f"https://127.0.0.1/a?token={SECRET}", "query"),
        (f"https://ann:{SECRET}/x@127.0.0.1/a", "%2F"),
        (f"https://ann:{SECRET}%0A@127.0.0.1/a", "control character"),
        (f"ann:{SECRET}@127.0.0.1:a", "neither a folder"),
        (" ", "empty"),
    ],
)
def test_other_urls_are_refused_without_their_secrets(text, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        parse_repository(text)
    assert SECRET not in str(refusal.value)


def test_what_looks_like_an_option_is_a_folder():
    assert parse_repository("--upload-pack=a:b").folder is not None


@pytest.mark.parametrize("existed", [False, True])
def test_other_users_can_read_neither_the_clones_nor_the_index(workspace, existed):
    folders = [workspace.data_dir / name for name in ("repositories", "index")]
    for folder in folders if existed else ():
        folder.mkdir(0o755, parents=True)
    workspace.commit({"a.py": "def secret(): ..."})
    assert workspace.run(workspace.repository.as_uri()).ok
    assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o700, 0o700]

"""As much of the Hugging Face hub as its library needs to download one repository."""

import hashlib
import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "acme/tiny"
COMMIT = "c" * 40


class MockHub(ThreadingHTTPServer):
    """Serves `files` on a thread while its block runs. With `stall_after`, a download stops after so many bytes."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.downloads = []  # the name and the first byte of each
        self.stall_after = None
        self.newest_commit = COMMIT  # a mirror may name a commit whose files it does not have yet
        self.commit = COMMIT
        self.is_silent = False  # it takes connections, and never answers
        self.is_gated = False  # as on the real hub, the list of files and the README stay open
        self.hiccups = []  # for each of the next downloads of weights, a status or the number of bytes that it gives
        self.tokens = set()  # the Authorization headers that it has seen
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files):
        """Make a new commit that adds or changes these files."""
        self.files = self.files | files
        self.commit = self.newest_commit = hashlib.sha1(self.commit.encode()).hexdigest()

    def environment(self, home):
        """Return the variables that point the hub's library at this hub, and at a cache of its own."""
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home)} | quiet

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")[2]
        self.server.tokens.add(self.headers.get("Authorization"))
        if self.server.is_silent:
            self.server.closing.wait()
        elif self.server.newest_commit != self.server.commit and self.server.newest_commit in path:
            self._send(404, b"{}")
        elif "/no-such-branch" in path:
            self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif self.server.is_gated and name in files and name != "README.md":
            self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]
            self._send(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            self._send(200, json.dumps({"id": REPOSITORY, "sha": self.server.newest_commit}).encode())
        elif name in files:
            self._send_file(name, files[name])
        else:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET  # noqa: N815

    def _send_file(self, name, data):
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        digest = hashlib.sha1 if name.endswith((".json", ".jinja", ".md")) else hashlib.sha256
        headers = {"ETag": f'"{digest(data).hexdigest()}"', "X-Repo-Commit": self.server.commit}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            self.server.downloads.append((name, start))
        hiccups = self.server.hiccups if self.command == "GET" and name.endswith(".safetensors") else []
        hiccup = hiccups.pop(0) if hiccups else None
        if isinstance(hiccup, HTTPStatus):
            self._send(hiccup, b"{}", {"Retry-After": "0"})
        else:
            self._send(206 if start else 200, data[start:][:hiccup], headers | {"Content-Length": len(data) - start})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            sent = body[: self.server.stall_after]
            self.wfile.write(sent)
            if len(sent) < len(body):
                self.server.closing.wait()

    def log_message(self, *arguments):
        pass

"""`tabby-core serve` in a process of its own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

TABBY_CORE = [sys.executable, "-m", "tabby_core"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class ServerProcess:
    process: subprocess.Popen
    url: str
    folder: Path
    seconds_to_healthy: float = 0

    def log(self):
        return (self.folder / "log").read_text()

    def kill(self):
        """Kill the process and all that it has started."""
        if self.process.poll() is None:
            for process in (self.process, *psutil.Process(self.process.pid).children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


@contextmanager
def healthy_process(command, port, folder, timeout=300, environment=None):
    """Run a command until the block ends, which begins once its /health answers 200."""
    started = time.perf_counter()
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | (environment or {}))
    server = ServerProcess(process, f"http://127.0.0.1:{port}", folder)
    try:
        while not _is_healthy(server.url):
            assert process.poll() is None, server.log()
            waited = time.perf_counter() - started
            assert waited < timeout, server.log()
            time.sleep(max(0.01, waited / 50))  # asking often would slow a long load
        server.seconds_to_healthy = time.perf_counter() - started
        yield server
    finally:
        server.kill()


@contextmanager
def busy_program():
    """Takes a core until the block ends."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def serve_process(config, *flags, program=TABBY_CORE):
    """Serve a config on a free port, without keys unless it asks for them."""
    port = free_port()
    network = {"port": port, "disable_auth": True} | config.get("network", {})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {"data_dir": folder / "data"} | config | {"network": network}
        (folder / "config.yml").write_text(json.dumps(settings, default=str))
        with healthy_process([*program, "serve", *flags], port, folder) as server:
            yield server


def _is_healthy(url):
    try:
        with urllib.request.urlopen(url + "/health", timeout=5):
            return True
    except OSError:
        return False

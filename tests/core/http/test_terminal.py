"""SIGHUP stops a server whose terminal has closed, and otherwise reloads its config."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tabby_core.http import terminal
from tests.support.process import TABBY_CORE
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP")


@contextmanager
def in_terminal(folder, disposition):
    """Yield a server whose controlling terminal is a new one, that terminal, and the server's log."""
    import fcntl
    import termios

    def adopt_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGHUP, disposition)

    (folder / "config.yml").write_text(json.dumps({"network": {"port": 0, "disable_auth": True}, "data_dir": "data"}))
    outside, inside = os.openpty()
    with os.fdopen(outside, "rb", 0) as window, (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [*TABBY_CORE, "serve", "--plugins", "hermes"],
            cwd=folder,
            stdin=inside,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=adopt_terminal,
        )
        os.close(inside)
        try:
            wait_until(lambda: "No model is configured" in (folder / "log").read_text(), 120)
            yield process, window, (folder / "log").read_text
        finally:
            process.kill()
            process.wait()


def test_a_signal_reloads_and_closing_the_terminal_stops_the_server(tmp_path):
    with in_terminal(tmp_path, signal.SIG_DFL) as (process, window, log):
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Reloaded the config" in log())
        window.close()
        assert (process.wait(60), "The terminal has closed" in log()) == (0, True)


def test_under_nohup_the_server_outlives_its_terminal(tmp_path):
    with in_terminal(tmp_path, signal.SIG_IGN) as (process, window, log):
        window.close()
        wait_until(lambda: "Reloaded the config" in log())
        assert process.poll() is None


async def test_a_terminal_that_closed_without_a_signal_does_not_stop_a_later_reload(monkeypatch):
    monkeypatch.setattr(terminal, "_SECONDS_FOR_THE_SIGNAL", 0)
    monkeypatch.setattr(signal, "getsignal", lambda _number: signal.SIG_DFL)
    monkeypatch.setattr(terminal, "_has_terminal", lambda: True)
    watched = terminal.Terminal()
    monkeypatch.setattr(terminal, "_has_terminal", lambda: False)
    assert watched.has_just_closed()
    await asyncio.wait_for(watched.watch(), 30)
    assert not watched.has_just_closed()

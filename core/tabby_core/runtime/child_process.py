"""Runs a function in a child process that exchanges messages with its parent, so that a crash there spares the server.

`multiprocessing` does not start it, because its children import the parent's main module again, and a program that
embeds the server may not allow for that. Messages are pickled, and go through the child's standard input and output.
"""

import ctypes
import gc
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

# The child's program. It takes the parent's `sys.path`, so that it imports the same modules.
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m.run_as_child()"
_PR_SET_PDEATHSIG = 1
_STDOUT = 1
_STDERR = 2


class ChildLostError(Exception):
    """The process at the other end has exited."""


class Channel:
    """One end of the connection. Any thread may send, and one thread at a time may receive."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader = reader
        self._writer = writer
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        try:
            with self._send_lock:
                self._writer.write(data)
                self._writer.flush()
        except OSError:
            raise ChildLostError from None

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ChildLostError from None

    def has_message(self) -> bool:
        """Return whether the other end has sent something or has exited. It does not work on Windows."""
        poller = select.poll()  # `select.select` refuses a descriptor above 1023
        poller.register(self._reader, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        for stream in (self._reader, self._writer):
            with suppress(OSError):
                stream.close()


class ChildProcess(Channel):
    """The parent's end. `main` must be a function at the top of a module, and gets the child's end.

    Windows cannot pass `shared_files`. `name` ends the child's command line, for people who read a list of processes.
    """

    def __init__(self, main: Callable[[Channel], None], shared_files: Sequence[int] = (), name: str = "") -> None:
        # `-P` keeps the working folder out of the child's path, where a file could stand in for `pickle`.
        command = [sys.executable, "-P", "-c", _START]
        if name:
            command.append(name)
        # The child has a session of its own, or on Windows a process group, so that Ctrl+C reaches only the server.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=shared_files,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin
        assert self._process.stdout
        super().__init__(self._process.stdout, self._process.stdin)
        self.pid = self._process.pid
        self.send(sys.path)
        self.send((main, os.getpid()))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """End the child at once. Any thread may call this, and a `receive` that is waiting then fails."""
        self._process.kill()

    def end(self) -> str:
        """Kill the child if it still runs, wait for it, and return how it ended, in words."""
        self.kill()
        status = self._process.wait()
        self.close()
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def die_with_parent_thread() -> None:
    """On Linux, have the kernel kill this child when the thread that started it ends, even if the child is stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run_as_child() -> None:
    """Run in the child: connect to the parent, call the `main` that it sends, and exit."""
    gc.set_threshold(20_000)  # importing a model's libraries makes many objects, and hardly a cycle
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(_STDOUT), "wb"))
    os.dup2(_STDERR, _STDOUT)  # native libraries print to standard output, which must not reach the channel
    # A service manager may signal every process of the service, but the server needs this one to drain or to reload.
    # It gets a handler, since SIG_IGN would pass to a library's workers, which SIGTERM must end when this process dies.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with suppress(ChildLostError):
        main, parent = channel.receive()
        threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()
        main(channel)
    os._exit(0)  # a normal exit would wait for any threads that libraries have left running


def _exit_when_orphaned(parent: int) -> None:
    if sys.platform == "win32":
        return  # a process keeps its parent's id there, so the child exits only when it finds the channel closed
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)

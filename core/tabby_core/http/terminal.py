"""Tells the SIGHUP of a terminal that was closed from the SIGHUP with which an operator asks for a reload."""

import asyncio
import errno
import os
import signal

_SECONDS_FOR_THE_SIGNAL = 2  # a shell passes the signal on to its jobs a moment after its terminal has gone


class Terminal:
    """The terminal in which the server was started, if any. Make it before SIGHUP gets a handler."""

    def __init__(self) -> None:
        # `nohup` starts a program with the signal ignored, because the program is meant to outlive its terminal.
        self._is_tied = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN and _has_terminal()

    def has_just_closed(self) -> bool:
        return self._is_tied and not _has_terminal()

    async def watch(self) -> None:
        """Let go of a terminal that closes without a signal, as after `disown`, so that a later SIGHUP reloads."""
        while self._is_tied:
            is_open = _has_terminal()
            await asyncio.sleep(_SECONDS_FOR_THE_SIGNAL)
            self._is_tied = is_open


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)  # a lack of descriptors says nothing of the terminal
    return True

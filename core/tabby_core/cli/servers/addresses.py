"""Judges an address that only a config names, before a command sends a key or a prompt to it."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

SOCKET_TABLES = Path("/proc/net")  # only Linux has them

_LISTENING = "0A"  # how those tables write that state of a socket
_ROOT = 0  # this user holds the ports that containers publish


def may_be_own(host: str, port: int, keys_file: Path) -> bool:
    """Return whether the address is this machine's, and no one listens there who could not read the keys anyway."""
    if not _is_local(host):
        return False
    keys_owner = keys_file.stat().st_uid if keys_file.exists() else _ROOT
    return all(user in (_ROOT, os.getuid(), keys_owner) for user in _users_listening_on(port))


def _is_local(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True


def _users_listening_on(port: int) -> Iterator[int]:
    for table in SOCKET_TABLES.glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, address, _, state, _, _, _, user, *_ = line.split()
            if state == _LISTENING and address.endswith(f":{port:04X}"):
                yield int(user)

"""The records by which a command finds the user's servers from any folder, and on any port.

A server writes `data_dir/servers/v1/ID.json`, and holds a lock on `ID.lock` while it runs. The system frees a lock when
its process ends in any way. So a record that a crash has left never sends a key to the next program on that port.
"""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

logger = logging.getLogger(__name__)

_FOLDER = Path("servers/v1")
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}  # where to reach a server that listens on every address


class ServerRecord(Struct, frozen=True):
    """Where a server is, and where its keys are. It holds no key."""

    url: str
    folder: str  # its working folder
    keys_file: str
    started: float = 0
    id: str = ""  # empty for a server that is known only from a config


def local_url(url: str) -> str:
    """Return the address at which this machine reaches a server that listens at `url`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{_LOOPBACK[parts.hostname]}:{parts.port}" if parts.hostname in _LOOPBACK else url


@contextmanager
def announced(data_dir: Path, url: str, keys_file: Path) -> Iterator[ServerRecord]:
    """Keep a record of this process's server while the block runs."""
    record = ServerRecord(local_url(url), str(Path.cwd()), str(keys_file.absolute()), time.time(), secrets.token_hex(8))
    file = data_dir.absolute() / _FOLDER / f"{record.id}.json"
    with ExitStack() as stack:
        try:
            file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.parent.mkdir(exist_ok=True)
            stack.enter_context(_holding(file.with_suffix(".lock")))  # first, as a record without it is deleted
            stack.callback(file.unlink, missing_ok=True)
            file.write_bytes(msgspec.json.encode(record))
        except (OSError, UnicodeError) as error:
            logger.warning(
                "Commands will find this server only by its config, as %s cannot be written: %s", file, error
            )
        yield record


def live_records(data_dir: Path) -> list[ServerRecord]:
    """Return the records of the running servers, newest first, and delete the others."""
    records = []
    for file in (data_dir / _FOLDER).glob("*.json"):
        with suppress(OSError, msgspec.DecodeError):  # its server is just starting or stopping
            if _is_held(file.with_suffix(".lock")):
                records.append(msgspec.json.decode(file.read_bytes(), type=ServerRecord))
            else:
                file.unlink()
    return sorted(records, key=lambda record: record.started, reverse=True)


@contextmanager
def as_guest(data_dir: Path, record: ServerRecord) -> Iterator[None]:
    """Show that this process uses the server, so that one which `launch` has started stays until the block ends."""
    with ExitStack() as stack:
        if record.id:
            with suppress(OSError):  # the server can be used all the same
                stack.enter_context(_holding(data_dir / _FOLDER / f"{record.id}-{secrets.token_hex(8)}.guest"))
        yield


def has_guests(data_dir: Path, record: ServerRecord) -> bool:
    return any(map(_is_held, (data_dir / _FOLDER).glob(f"{record.id}-*.guest")))


@contextmanager
def _holding(lock: Path) -> Iterator[None]:
    try:
        with FileLock(lock):
            yield
    finally:
        lock.unlink(missing_ok=True)


def _is_held(lock: Path) -> bool:
    """Return whether a process holds the lock. If none does, its file is deleted."""
    try:
        with FileLock(lock, timeout=0):
            pass
    except Timeout:
        return True
    lock.unlink(missing_ok=True)
    return False

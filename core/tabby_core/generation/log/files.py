"""The files of the generation log: JSON lines in `generations/` under `data_dir`, which only their owner can read.

New entries go to `current.jsonl`. When that reaches half the allowed size it replaces `previous.jsonl`.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path

import msgspec

from tabby_core.api import JsonObject, SetupError, json_line
from tabby_core.config.layers import Configuration
from tabby_core.generation.log.entries import VERSION, LoggedGeneration
from tabby_core.runtime.request_context import RequestContext

logger = logging.getLogger(__name__)

FOLDER = "generations"

_CURRENT, _PREVIOUS = "current.jsonl", "previous.jsonl"
_MOST_WAITING = 1024  # beyond this many unwritten entries, a slow disk would fill the memory
_SECONDS_TO_FLUSH = 2


class GenerationLog:
    """Appends entries on a thread of its own. `Pipeline` makes it, and uses it on the event loop."""

    def __init__(self, config: Configuration) -> None:
        self._config = config
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="generation-log")
        self._room = threading.Semaphore(_MOST_WAITING)

    @property
    def is_on(self) -> bool:
        settings = self._config.logging
        return settings.log_generations or settings.log_chat_completion_requests

    def add(self, entry: LoggedGeneration, context: RequestContext | None) -> None:
        """Write an entry soon, without the API keys of its HTTP request."""
        if self._room.acquire(blocking=False):
            self._writer.submit(copy_context().run, self._write, entry, context)
        else:
            logger.warning("A generation is not logged, as %d others still wait for the disk", _MOST_WAITING)

    async def flush(self) -> None:
        await asyncio.wait([asyncio.wrap_future(self._writer.submit(lambda: None))], timeout=_SECONDS_TO_FLUSH)

    def _write(self, entry: LoggedGeneration, context: RequestContext | None) -> None:
        """This runs on the log's thread, as its work grows with the prompt."""
        log_fields = {"request_id": entry.request_id}
        max_file_bytes = self._config.logging.max_generation_log_bytes // 2
        try:
            line = json_line(_without_keys(entry, context) if context else entry)
            if len(line) >= max_file_bytes:
                message = "A generation is not logged, as it takes over half of logging.max_generation_log_bytes"
                logger.warning(message, extra=log_fields)
            else:
                _append(self._config.data_dir / FOLDER, line, max_file_bytes)
        except OSError as error:
            logger.warning("A generation is not logged: %s", error, extra=log_fields)
        except Exception:
            logger.exception("A generation is not logged")
        finally:
            self._room.release()


def _without_keys(entry: LoggedGeneration, context: RequestContext) -> JsonObject:
    """Return the entry as JSON. The server's own words stay, because a key may equal one, such as a model's name."""

    def hidden(value: object) -> object:
        if isinstance(value, dict):
            return {name: hidden(member) for name, member in value.items()}
        if isinstance(value, list | tuple):
            return list(map(hidden, value))
        return context.without_keys(value) if isinstance(value, str) else value

    data: JsonObject = msgspec.to_builtins(entry)
    data |= {name: hidden(data[name]) for name in ("error", "stop", "prompt", "output")}
    if parsing := data["parsing"]:
        parsing |= {name: hidden(parsing[name]) for name in ("reply_prefix", "tools")}
    return data


def _append(folder: Path, line: bytes, max_file_bytes: int) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    current = folder / _CURRENT
    if current.exists() and current.stat().st_size + len(line) >= max_file_bytes:
        current.replace(folder / _PREVIOUS)
    with open(current, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        # A kill or a full disk may have left half a line, which must not spoil this one.
        stream.seek(max(stream.tell() - 1, 0))
        if stream.read(1) not in (b"", b"\n"):
            line = b"\n" + line
        stream.write(line)


class _Header(msgspec.Struct):
    version: int
    request_id: str


def find_entries(place: Path, request_id: str) -> list[LoggedGeneration]:
    """Return a request's entries, oldest first. `place` is the log's folder, or a file with some of its lines."""
    paths = [place / _PREVIOUS, place / _CURRENT] if place.is_dir() else [place]
    files = [path for path in paths if path.exists()]
    if not files:
        raise SetupError(f"there is no generation log in {place}: set logging.log_generations, and repeat the request")
    try:
        entries = [entry for file in files for entry in _entries_in(file, request_id)]
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None
    if not entries:
        raise SetupError(f"{place} has no generation of the request {request_id!r}")
    return entries


def _entries_in(file: Path, request_id: str) -> Iterator[LoggedGeneration]:
    with file.open("rb") as stream:
        for number, raw in enumerate(stream, 1):
            line = raw.removeprefix(b"\xef\xbb\xbf")  # a byte order mark, which an editor may add
            try:
                header = msgspec.json.decode(line, type=_Header)
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue  # a blank line, or one that a kill cut short
            if header.request_id != request_id:
                continue
            if header.version > VERSION:
                raise SetupError(f"{file}, line {number}: this entry is from a newer tabby-core")
            try:
                yield msgspec.json.decode(line, type=LoggedGeneration)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise SetupError(f"{file}, line {number}: this entry cannot be read: {error}") from None

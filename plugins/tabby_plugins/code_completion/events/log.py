"""Appends completions, and the events that editors send about them, to one file a day in data_dir/events.

One thread writes all records, in order. `POST /v1/events` answers only once its event is on disk. The record of the
completion was queued earlier, so it has been written by then too.
"""

import asyncio
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from tabby_core.api import ApiError, HttpRequest, Response
from tabby_plugins.code_completion.events.records import EditorRecord, Record
from tabby_plugins.code_completion.wire import EditorEvent

logger = logging.getLogger(__name__)


class EventLog:
    """The log, and the handler of `POST /v1/events`. Its public methods run on the event loop."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "events"
        self._writer = ThreadPoolExecutor(1, "event-log")
        self._failing = False  # whether the last write failed; a run of failures is logged only once

    async def answer(self, request: HttpRequest) -> Response:
        event: EditorEvent = request.body
        record = EditorRecord(
            type=event.type,
            completion_id=event.completion_id,
            choice_index=event.choice_index,
            view_id=event.view_id,
            elapsed_ms=None if event.elapsed is None else round(event.elapsed),
            # This may come in the query instead. There it is cut to the length that the body allows.
            select_kind=event.select_kind or request.query.get("select_kind", "")[:256] or None,
        )
        try:
            await asyncio.wrap_future(self._writer.submit(self._append, record, durably=True))
        except OSError as error:
            raise ApiError(f"The event was not stored: {error.strerror}.", status=507, code="event_log") from error
        return Response(media_type="text/plain")

    def append_soon(self, record: Record) -> None:
        """Queue a record and return at once. A completion must not wait for the disk, or fail if the disk does."""
        self._writer.submit(self._append, record, durably=False)

    def _append(self, record: Record, *, durably: bool) -> None:
        file = self._folder / time.strftime("%Y-%m-%d.jsonl", time.gmtime(record.time_ms // 1000))
        try:
            _append_line(file, msgspec.json.encode(record), durably=durably)
        except OSError as error:
            if not self._failing:
                logger.error("Cannot write the event log %s: %s", file, error.strerror)
            self._failing = True
            raise
        self._failing = False


def _append_line(file: Path, line: bytes, *, durably: bool) -> None:
    # The file is opened for each line, so that the operator may move or delete log files at any time.
    file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(file, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
        if log.tell():
            log.seek(-1, os.SEEK_END)
            if log.read(1) != b"\n":  # a full disk cut the last line short, so start a new line
                line = b"\n" + line
        log.write(line + b"\n")
        log.flush()
        if durably:
            os.fsync(log.fileno())

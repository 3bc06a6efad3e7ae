"""Runs a `Runner` in a child process, so that a crash in native code ends only that model's open requests.

The calls go through a pipe, and the logits come back through shared memory. Scheduling, sampling and grammars stay in
the server.
"""

import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from tabby_core.api import Attachment, Draft, Media, Progress
from tabby_core.stepping.model_process import Loader, ModelProcess, call_loader, process_name
from tabby_core.stepping.runner import Feed, ForwardPass, Logits, Runner

_ATTRIBUTES = tuple(Runner.__annotations__)  # such as `sizes` and `vocab_size`, which are copied from the child once


class ProcessRunner(Runner):
    """Stands in for the runner that `load(*arguments, progress)` makes in a new process. The engine's thread makes it.

    `load` is a function or class at the top of a module, or its name as "module:name". With a name, the server never
    imports that module. The arguments must be picklable.
    """

    def __init__(self, load: Loader, *arguments: object, progress: Progress) -> None:
        # The shared memory is a file without a name, which both sides map. A mapping outlives the closing of its file.
        with _nameless_file() as file:
            descriptor = file.fileno()
            name = process_name(arguments)
            self._process = ModelProcess(
                _SharingRunner, (load, arguments, descriptor), progress, shared_files=[descriptor], name=name
            )
            self._call = self._process.call
            try:
                vars(self).update(self._call("attributes"))
                self._logits = _rows(descriptor, self)
            except BaseException:
                self.close()
                raise
        self.pid = self._process.pid

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        return self.start_forward(feeds).logits()

    def start_forward(self, feeds: Sequence[Feed]) -> ForwardPass:
        # Tuples of plain values are much quicker to pickle than structs and arrays, and this is on every step's path.
        plain = [
            (feed.slot, feed.position, list(feed.tokens), feed.wants_logits, feed.logit_rows, feed.media)
            for feed in feeds
        ]
        process = self._process
        process.start_call("forward", plain)
        # The child's result is the number of rows that it has written to the shared memory.
        return ForwardPass(lambda: list(self._logits[: process.result()]), process.is_working)

    def truncate(self, slot: int, length: int) -> None:
        self._call("truncate", slot, length)

    def copy(self, source: int, target: int, length: int) -> None:
        self._call("copy", source, target, length)

    def can_rewind(self, slot: int, length: int) -> bool:
        return bool(self._call("can_rewind", slot, length))

    def draft(self, tokens: Sequence[int], most: int, scope: str = "") -> Draft:
        return cast("Draft", self._call("draft", tokens, most, scope))

    def predict(self, next_tokens: Mapping[int, int], count: int) -> Sequence[Draft]:
        return cast("Sequence[Draft]", self._call("predict", next_tokens, count))

    def media_ids(self, attachment: Attachment) -> list[int]:
        return list(self._call("media_ids", attachment))

    def prepare_media(self, media: Media) -> bool:
        return bool(self._call("prepare_media", media))

    def save_to(self, slot: int, tokens: Sequence[int], path: Path) -> None:
        self._call("save_to", slot, tokens, path)

    def restore_from(self, slot: int, path: Path) -> None:
        self._call("restore_from", slot, path)

    def state_size(self, slot: int) -> int:
        return int(self._call("state_size", slot))

    def hold(self, slot: int, name: str) -> int:
        return int(self._call("hold", slot, name))

    def restore_held(self, slot: int, name: str) -> None:
        self._call("restore_held", slot, name)

    def drop_held(self, name: str) -> None:
        self._call("drop_held", name)

    def check(self) -> None:
        self._call("check")

    def abort(self) -> None:
        self._process.abort()

    def close(self) -> None:
        self._process.close()


class _SharingRunner:
    """The child's side: a runner whose `forward` puts the logits into the shared memory."""

    def __init__(self, load: Loader, arguments: Sequence[object], file: int, progress: Progress) -> None:
        self._runner: Runner = call_loader(load, arguments, progress)
        self._logits = _rows(file, self._runner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def attributes(self) -> dict[str, object]:
        return {name: getattr(self._runner, name) for name in _ATTRIBUTES}

    def forward(self, feeds: list[tuple[Any, ...]]) -> int:
        """Return how many rows of logits there are."""
        rows = self._runner.forward([Feed(*fields) for fields in feeds])
        for index, row in enumerate(rows):
            self._logits[index] = row
        return len(rows)


def _nameless_file() -> IO[bytes]:
    return os.fdopen(os.memfd_create("logits"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()


def _rows(file: int, runner: Runner) -> Logits:
    """Map the shared file as the most rows of logits that one pass can want."""
    size = (runner.sizes.slots + runner.max_logit_rows) * runner.vocab_size * np.float32().itemsize
    os.ftruncate(file, size)
    return np.frombuffer(mmap.mmap(file, size), np.float32).reshape(-1, runner.vocab_size)


def runner_loader(load: Loader, *arguments: object, progress: Progress, isolate: bool) -> Callable[[], Runner]:
    """Return what `SteppingEngine` takes. Windows cannot share the logits in this way, so it never isolates."""
    if isolate and sys.platform != "win32":
        return partial(ProcessRunner, load, *arguments, progress=progress)
    return partial(call_loader, load, arguments, progress)

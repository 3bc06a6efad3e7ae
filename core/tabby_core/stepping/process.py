"""Runs a `Runner` in a `ModelProcess`. The logits come back through shared memory, and all else through its pipe."""

import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

import numpy as np

from tabby_core.api import Progress
from tabby_core.stepping.model_process import Loader, ModelProcess, call_loader
from tabby_core.stepping.runner import Feed, ForwardPass, Logits, Runner

_ATTRIBUTES = tuple(Runner.__annotations__)  # such as `sizes` and `vocab_size`, which are copied from the child once


def _in_child(method: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._process.call(method, *arguments)


class ProcessRunner(Runner):
    """Stands in for the runner that `load(*arguments, progress)` makes in a `ModelProcess`."""

    truncate = _in_child("truncate")
    copy = _in_child("copy")
    can_rewind = _in_child("can_rewind")
    draft = _in_child("draft")
    predict = _in_child("predict")
    media_ids = _in_child("media_ids")
    prepare_media = _in_child("prepare_media")
    save_to = _in_child("save_to")
    restore_from = _in_child("restore_from")
    state_size = _in_child("state_size")
    hold = _in_child("hold")
    restore_held = _in_child("restore_held")
    drop_held = _in_child("drop_held")
    check = _in_child("check")

    def __init__(self, load: Loader, *arguments: object, progress: Progress) -> None:
        # The shared memory is a file without a name, which both sides map. A mapping outlives the closing of its file.
        with _nameless_file() as file:
            descriptor = file.fileno()
            self._process = ModelProcess(_SharingRunner, (descriptor, load, *arguments), progress, [descriptor])
            try:
                vars(self).update(self._process.call("attributes"))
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
        self._process.start_call("forward", plain)
        # The child's result is the number of rows that it has written to the shared memory.
        return ForwardPass(lambda: list(self._logits[: self._process.result()]), self._process.is_working)

    def abort(self) -> None:
        self._process.abort()

    def close(self) -> None:
        self._process.close()


class _SharingRunner:
    """The child's side: a runner whose `forward` puts the logits into the shared memory."""

    def __init__(self, file: int, load: Loader, *arguments_and_progress: Any) -> None:
        *arguments, progress = arguments_and_progress
        self._runner: Runner = call_loader(load, arguments, progress)
        self._logits = _rows(file, self._runner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def attributes(self) -> dict[str, object]:
        return {name: getattr(self._runner, name) for name in _ATTRIBUTES}

    def forward(self, feeds: list[tuple[Any, ...]]) -> int:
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

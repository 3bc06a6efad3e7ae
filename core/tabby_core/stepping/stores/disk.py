"""Keeps computed prompts on disk, so that they outlive eviction, an unload and a restart.

Each kind of state has a folder, named by a hash of the runner's `state_key`. The bound on size covers all the folders,
and the files that were used longest ago go first. No fault of the disk fails a request: the prompt is computed again.
"""

import hashlib
import logging
import os
import time
from array import array
from contextlib import suppress
from pathlib import Path

from tabby_core.stepping.runner import Runner, RunnerLostError
from tabby_core.stepping.state_files import DamagedFileError, make_private_folder, read_tokens
from tabby_core.stepping.stores.base import StateStore, StoredPrefix

logger = logging.getLogger(__name__)

_FOLDER_PREFIX = "prompts-"
_SECONDS_AFTER_FAILURE = 60


class DiskCache(StateStore):
    """The states on disk. Making it raises `OSError` if its folder cannot be created."""

    def __init__(self, runner: Runner, root: Path, max_bytes: int, *, keeps_conversations: bool = True) -> None:
        super().__init__(runner)
        self.keeps_conversations = keeps_conversations  # if not, it gets only prompts' instructions and tools
        self._root = root
        self._max_bytes = max_bytes
        self._folder = root / (_FOLDER_PREFIX + hashlib.sha256(runner.state_key.encode()).hexdigest()[:24])
        self._paused_until = 0.0
        self._too_many_tokens = float("inf")  # the length of a state that was too large for the whole cache
        make_private_folder(self._folder)
        # A killed server leaves a half-written file. If a live one is writing it, that only loses one stored prompt.
        for unfinished in root.glob(f"{_FOLDER_PREFIX}*/*.part"):
            _remove(unfinished)
        self._keep_within_bound()
        for path in self._folder.glob("*.state"):
            try:
                self._add(path.stem, read_tokens(path))
            except (OSError, DamagedFileError) as error:
                self._discard(path.stem, error)

    def best_for(self, tokens: "array[int]", scope: str = "") -> StoredPrefix:
        while True:
            best = super().best_for(tokens, scope)
            if not best.name or os.access(self._path(best.name), os.R_OK):
                return best
            self._discard(best.name)  # another model or the operator has removed its file

    def restore(self, name: str, slot: int) -> bool:
        try:
            self._runner.restore_from(slot, self._path(name))
        except RunnerLostError:
            self._discard(name, "the engine crashed on it")
            raise
        except Exception as error:
            self._runner.truncate(slot, 0)
            self._discard(name, error)
            return False
        with suppress(OSError):
            self._path(name).touch()  # a file's time says when it was last used
        return True

    def _write(self, name: str, slot: int, tokens: "array[int]") -> bool:
        if len(tokens) >= self._too_many_tokens or time.monotonic() < self._paused_until:
            return False
        unfinished = self._folder / f"{name}.part"  # the file gets its real name only once it is complete
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # the operator may have emptied the cache
            self._runner.save_to(slot, tokens, unfinished)
            if unfinished.stat().st_size > self._max_bytes:
                self._too_many_tokens = len(tokens)
                key = "disk_cache_size" if self.keeps_conversations else "preamble_cache_size"
                logger.warning("A prompt of %d tokens is larger than %s, and is not stored", len(tokens), key)
                return False
            unfinished.replace(self._path(name))
        except RunnerLostError:
            raise
        except Exception as error:
            self._paused_until = time.monotonic() + _SECONDS_AFTER_FAILURE
            logger.warning("A prompt could not be stored in %s: %s", self._root, error)
            return False
        finally:
            _remove(unfinished)
        return True

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.state"

    def _discard(self, name: str, reason: object = None) -> None:
        if reason:
            logger.warning("The stored prompt %s is dropped, and will be computed again: %s", name, reason)
        super()._discard(name)
        _remove(self._path(name))

    def _keep_within_bound(self) -> None:
        files = []
        for path in self._root.glob(f"{_FOLDER_PREFIX}*/*.state"):
            with suppress(OSError):  # another server may share the folder
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self._max_bytes:
                super()._discard(path.stem)
                _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()

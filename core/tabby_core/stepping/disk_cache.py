"""Keeps computed prompts on disk, so that they outlive eviction, an unload and a restart.

Each kind of state has a folder, named by a hash of the runner's `state_key`. A file's name begins with a hash of its
cache scope and a dash, unless that scope is empty. The bound on size covers all the folders, and the files that were
used longest ago go first. No fault of the disk fails a request: the prompt is computed again.
"""

import hashlib
import logging
import os
import secrets
import time
from array import array
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tabby_core.api import SetupError
from tabby_core.stepping.runner import Runner, RunnerLostError
from tabby_core.stepping.state_files import DamagedFileError, read_tokens
from tabby_core.stepping.tokens import common_prefix

logger = logging.getLogger(__name__)

WORTH_STORING = 64  # fewer new tokens than this are computed about as fast as they are read

_FOLDER_PREFIX = "prompts-"
_SECONDS_AFTER_FAILURE = 60


class StoredPrefix(NamedTuple):
    """The file from which a prompt can take the most tokens."""

    path: Path | None
    tokens: "array[int]"  # all that the file holds
    common: int  # how many of them the prompt shares


class DiskCache:
    """The stored states of one runner. `SteppingEngine` makes it, and it is used on the engine's thread."""

    def __init__(self, runner: Runner, root: Path, max_bytes: int) -> None:
        self._runner = runner
        self._root = root
        self._max_bytes = max_bytes
        self._folder = root / (_FOLDER_PREFIX + hashlib.sha256(runner.state_key.encode()).hexdigest()[:24])
        self._entries: dict[str, dict[Path, array[int]]] = {}  # by the start of their names
        self._paused_until = 0.0
        self._too_many_tokens = float("inf")  # a state of this length was larger than the whole cache
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            self._folder.chmod(0o700)  # it may have been copied or restored with other permissions
        except OSError as error:
            raise SetupError(f"cannot create the disk_cache_dir {root}: {error.strerror}") from None
        # A kill leaves such a file. If another server is writing one just now, that server only stores one prompt less.
        for unfinished in root.glob(f"{_FOLDER_PREFIX}*/*.part"):
            _remove(unfinished)
        self._keep_within_bound()
        for path in self._folder.glob("*.state"):
            try:
                self._entries.setdefault(_tag_in(path), {})[path] = read_tokens(path)
            except (OSError, DamagedFileError) as error:
                self._discard(path, error)

    def best_for(self, tokens: "array[int]", scope: str = "") -> StoredPrefix:
        best = StoredPrefix(None, array("i"), 0)
        for path, stored in self._entries.get(_tag_of(scope), {}).items():
            common = common_prefix(stored, tokens)
            # A runner that cannot rewind can use a state only whole.
            is_usable = self._runner.rewinds or common == len(stored)
            if is_usable and (common, -len(stored)) > (best.common, -len(best.tokens)):
                best = StoredPrefix(path, stored, common)
        if best.path and not os.access(best.path, os.R_OK):  # another model or the operator has removed it
            self._discard(best.path)
            return self.best_for(tokens, scope)
        return best

    def save(self, slot: int, tokens: "array[int]", *, scope: str = "", share: float = 0) -> None:
        """Store a slot if enough of its tokens are new: `WORTH_STORING`, and this share of them."""
        new, tag = len(tokens) - self.best_for(tokens, scope).common, _tag_of(scope)
        is_possible = len(tokens) < self._too_many_tokens and time.monotonic() >= self._paused_until
        if new < max(WORTH_STORING, share * len(tokens)) or not is_possible:
            return
        unfinished = self._folder / f"{tag}{secrets.token_hex(12)}.part"
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # the operator may have emptied the cache
            self._runner.save_to(slot, tokens, unfinished)
            if unfinished.stat().st_size > self._max_bytes:
                self._too_many_tokens = len(tokens)
                logger.warning("A prompt of %d tokens is larger than disk_cache_size, and is not stored", len(tokens))
                return
            path = unfinished.replace(unfinished.with_suffix(".state"))
        except RunnerLostError:
            raise
        except Exception as error:
            self._paused_until = time.monotonic() + _SECONDS_AFTER_FAILURE
            logger.warning("A prompt could not be stored in %s: %s", self._root, error)
            return
        finally:
            _remove(unfinished)
        for older, stored in list(self._entries.get(tag, {}).items()):
            if self._runner.rewinds and len(stored) - common_prefix(stored, tokens) < WORTH_STORING:
                self._discard(older)
        self._entries.setdefault(tag, {})[path] = tokens[:]
        self._keep_within_bound()

    def restore(self, path: Path, slot: int) -> bool:
        """Fill an empty slot from the file, and return whether that worked."""
        try:
            self._runner.restore_from(slot, path)
        except RunnerLostError:
            self._discard(path, "the engine crashed on it")
            raise
        except Exception as error:
            self._runner.truncate(slot, 0)
            self._discard(path, error)
            return False
        with suppress(OSError):
            path.touch()
        return True

    def _discard(self, path: Path, reason: object = None) -> None:
        if reason:
            logger.warning("The stored prompt %s is dropped, and will be computed again: %s", path.name, reason)
        if (own := self._entries.get(tag := _tag_in(path))) is not None:
            own.pop(path, None)
            if not own:
                del self._entries[tag]
        _remove(path)

    def _keep_within_bound(self) -> None:
        files = []
        for path in self._root.glob(f"{_FOLDER_PREFIX}*/*.state"):
            with suppress(OSError):  # another server may share the folder
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > self._max_bytes:
                self._discard(path)


def _tag_of(scope: str) -> str:
    return f"{hashlib.sha256(scope.encode()).hexdigest()[:32]}-" if scope else ""


def _tag_in(path: Path) -> str:
    return path.name[: path.name.find("-") + 1]


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()

"""Stores preambles, and lets nothing else reach the disk.

The library names a page by a hash of its cache scope and of all tokens up to the page's end. So a page that has the
name of a preamble's page holds nothing of any conversation. The library calls a checkpoint a stashed state.
"""

import logging
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from exllamav3 import Job
from exllamav3.generator.disk_cache import DiskPageCache

from tabby_backends.exllamav3.settings import PAGE_SIZE

logger = logging.getLogger(__name__)

REMEMBERED_PAGES = 65536
# This key marks a checkpoint that was taken before any later token had been read. One that the library takes by rolling
# a state back can keep later tokens in its buffers.
ENDS_PREAMBLE = "ends_preamble"
BOOKKEEPING = frozenset({"touch", "delete", "reclaim", "refresh", "flush", "stop"})  # the writer's tasks without data


class PreambleJob(Job):  # type: ignore[misc]
    """A job that gives a recurrent or sliding-window model a checkpoint at the last whole page of its preamble."""

    preamble_length = 0

    @property
    def preamble_pages(self) -> list[bytes]:
        """The hashes of the whole pages in the preamble and before any image. The job must be in the queue."""
        sequence = self.sequences[0]
        hashes: list[bytes] = sequence.page_hashes[: self.preamble_length // PAGE_SIZE]
        return hashes[: sequence.mm_first_page]

    def prefill(self, results: list[Any], chunk_size: int | None = None) -> None:
        """Read the next chunk of the prompt, but stop at the preamble's last whole page and take a checkpoint there."""
        sequence = self.sequences[0]
        checkpoints = self.generator.recurrent_cache
        pages = [] if checkpoints is None or sequence.prefill_complete else self.preamble_pages
        end = len(pages) * PAGE_SIZE
        unread = end - sequence.kv_position
        if unread <= 0:
            super().prefill(results, chunk_size)
            return
        had_checkpoint = pages[-1] in checkpoints  # An earlier one gets no mark, as it may come from a rollback.
        super().prefill(results, min(unread, chunk_size or unread))
        if sequence.kv_position == end:
            self.maybe_stash_recurrent(checkpoints, PAGE_SIZE)
            if not had_checkpoint and pages[-1] in checkpoints:
                checkpoints[pages[-1]][ENDS_PREAMBLE] = True


class PreambleDisk(DiskPageCache):  # type: ignore[misc]
    """The library's disk tier, which writes only the pages that it has admitted and the checkpoints that end them."""

    write_disabled: bool

    def __init__(self, folder: Path, caches: list[Any], ram_tier: Any, max_bytes: int) -> None:
        if not hasattr(DiskPageCache, "_enqueue"):
            raise RuntimeError("this version of exllamav3 writes its pages in an unknown way")
        self._admitted: LRUCache[bytes, None] = LRUCache(REMEMBERED_PAGES)
        # The library's default distance between checkpoints would drop that of a short preamble.
        super().__init__(str(folder), caches, ram_tier, max_bytes, min_state_distance=0)

    def admit(self, pages: list[bytes]) -> None:
        """Allow as many of a preamble's first pages as the disk holds. A page is useless without those before it."""
        for page in pages[: self.root_size // self.page_file_size]:
            self._admitted[page] = None

    def admits(self, page: bytes) -> bool:
        return page in self._admitted

    def write_page(self, phash: bytes, *arguments: Any, **options: Any) -> bool:
        return self.admits(phash) and bool(super().write_page(phash, *arguments, **options))

    def write_state(self, phash: bytes, stashed: dict[str, Any], force: bool = False) -> bool:
        return self._admits_checkpoint(phash, stashed) and bool(super().write_state(phash, stashed, force))

    def adopt(self, hashes: list[bytes]) -> int:
        """Look for other processes' pages. A folder that is gone has none, where the library would fail the request."""
        with suppress(sqlite3.Error):
            return int(super().adopt(hashes))
        return 0

    def _admits_checkpoint(self, page: bytes, stashed: dict[str, Any]) -> bool:
        """Return whether a checkpoint ends a preamble, and fits on the disk together with the pages before it."""
        size = stashed["position"] // PAGE_SIZE * self.page_file_size + stashed["checkpoint_size"]
        return self.admits(page) and ENDS_PREAMBLE in stashed and size < self.root_size

    def _can_write(self) -> bool:
        """Refuse once the folder has been deleted, because the library would make it again, for anyone to read."""
        return Path(self.pages_dir).is_dir() and bool(super()._can_write())

    def _enqueue(self, task: tuple[Any, ...]) -> None:
        """Check every task for the writer's thread. A forbidden one got past the methods above, so all writing ends."""
        kind = task[0]
        match task:
            case ("page", page, *_):
                is_allowed = self.admits(page)
            case ("state", page, stashed, *_):
                is_allowed = self._admits_checkpoint(page, stashed)
            case _:
                is_allowed = kind in BOOKKEEPING
        if is_allowed:
            super()._enqueue(task)
        elif not self.write_disabled:
            self.write_disabled = True
            logger.warning("No more preambles are stored, because exllamav3 tried to write an unknown '%s'", kind)

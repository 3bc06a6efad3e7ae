"""Keeps the library's prefix cache from serving one `cache_scope` with the pages of another.

The library has no salt. It finds a whole page by a hash that includes the hash of the page before it, and a part of a
page by comparing the pages that follow the same hash. So only a prompt's first page needs care: its hash gets the scope
in place of a page before it, and it is compared only with first pages of the same scope. The hashes also name the pages
in RAM and on disk, and a recurrent model's checkpoints.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import exllamav3
from exllamav3.generator import job as library_job
from exllamav3.generator import pagetable

_root_hash: ContextVar[bytes | None] = ContextVar("root_hash", default=None)
_library_checksum = pagetable.tensor_hash_checksum


def _scoped_checksum(tokens: Any, hash_before: bytes | None) -> Any:
    return _library_checksum(tokens, hash_before or _root_hash.get())


library_job.tensor_hash_checksum = pagetable.tensor_hash_checksum = _scoped_checksum


class ScopedJob(exllamav3.Job):  # type: ignore[misc]
    """A job of the library that reuses only the pages of its own scope. The engine's thread runs it."""

    cache_scope = caller = ""  # These are no arguments, because the library calls `__init__` again to requeue a job.

    def prepare_for_queue(self, *arguments: Any, **options: Any) -> None:
        with self._hashing():
            super().prepare_for_queue(*arguments, **options)

    def allocate_pages(self) -> None:
        super().allocate_pages()
        self._claim_first_page()

    def hash_completed_page(self, sequence: Any, index: int) -> None:
        with self._hashing():
            super().hash_completed_page(sequence, index)
        self._claim_first_page()

    def prefill(self, *arguments: Any, **options: Any) -> None:
        table, all_pages = self.pagetable, self.pagetable.all_pages
        if self.sequences[0].kv_position == 0:
            table.all_pages = [page for page in all_pages if getattr(page, "claim", None) == self._claim_on(page)]
        try:
            super().prefill(*arguments, **options)
        finally:
            table.all_pages = all_pages

    def _claim_first_page(self) -> None:
        page = self.sequences[0].allocated_pages[0]
        page.claim = self._claim_on(page)

    def _claim_on(self, page: Any) -> tuple[str, bytes]:
        """A page gets a new hash whenever it is given other content, so a claim that names the hash lapses then."""
        return self.cache_scope, page.phash

    @contextmanager
    def _hashing(self) -> Iterator[None]:
        before = _root_hash.set(self.cache_scope.encode() or None)
        try:
            yield
        finally:
            _root_hash.reset(before)

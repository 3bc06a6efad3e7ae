"""Gives a generator the cache tiers that it has by default: RAM for evicted pages, and the disk for preambles.

Unlike the tiers that the settings name, these are added to a finished generator, so a failure does not fail the load.
"""

import logging
from typing import Any

from exllamav3 import Generator
from exllamav3.generator import cpu_cache

from tabby_backends.exllamav3.disk_cache import RAM_TIER_MEGABYTES, prepare_folder
from tabby_backends.exllamav3.preambles import PreambleDisk, PreambleJob
from tabby_core.stepping.machine import free_memory
from tabby_core.stepping.settings import PreambleFolder

logger = logging.getLogger(__name__)

SHARE_OF_FREE_MEMORY = 1 / 16  # The RAM tier locks all of its memory at once.
TIMES_THE_CACHE = 2  # The RAM tier is at most this many times the size of the cache on the GPU.


class TieredGenerator(Generator):  # type: ignore[misc]
    """A generator to which the default tiers can be added before its first job."""

    cpu_page_cache: Any
    disk_page_cache: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._caches = [cache for cache in (self.cache, self.draft_cache) if cache is not None]
        self._preambles: PreambleDisk | None = None

    def add_ram_tier(self) -> None:
        """Keep evicted pages in a modest amount of RAM, or log why not."""
        if self.cpu_page_cache is not None:
            return
        try:
            tier = self._new_ram_tier()
        except Exception as error:
            logger.warning("Evicted prompts, and instructions and tools after a restart, will be read again: %s", error)
            return
        tier.attach(self.pagetable)
        self.cpu_page_cache = self.pagetable.cpu_tier = tier

    def keep_preambles(self, folder: PreambleFolder) -> None:
        """Store preambles in the folder, or log why not. They need the RAM tier, through which they pass."""
        if self.cpu_page_cache is None or self.disk_page_cache is not None:
            return
        try:
            self._refuse_tensor_parallel()
            disk = PreambleDisk(prepare_folder(folder.path), self._caches, self.cpu_page_cache, folder.max_bytes)
        except Exception as error:
            logger.warning("Instructions and tools will be read again after a restart: %s", error)
            return
        # The rest connects the disk tier as the library's constructor does for one of its own.
        self.cpu_page_cache.attach_disk(disk)
        self.disk_page_cache = self._preambles = disk
        if self.recurrent_cache is not None:
            self.recurrent_cache.disk_tier = disk
        if self.target_recurrent:
            disk.recurrent_sides["target"] = self.model, self.cache
        if self.draft_recurrent:
            disk.recurrent_sides["draft"] = self.draft_model, self.draft_cache

    def enqueue(self, job: Any) -> Any:
        serial = super().enqueue(job)
        if self._preambles is not None and isinstance(job, PreambleJob):
            self._preambles.admit(job.preamble_pages)
        return serial

    def write_behind(self) -> None:
        """The library calls this after each step, to store the pages of the running jobs."""
        if self._preambles is not None:
            self._preambles.drain_ready_states()  # A checkpoint follows its page, and must not wait for another page.
            if self.pipeline is not None and self.pipeline.busy:
                return  # The library would wait for every GPU to finish its chunk.
        super().write_behind()

    def _page_needs_flush(self, page: Any) -> bool:
        """A page that may not reach the disk is not copied to RAM until it is evicted."""
        may_be_stored = self._preambles is None or self._preambles.admits(page.phash)
        return may_be_stored and bool(super()._page_needs_flush(page))

    def _new_ram_tier(self) -> Any:
        self._refuse_tensor_parallel()
        layers = [layer for cache in self._caches for layer in cache.layers.values()]
        cache_bytes = sum(part.nbytes for layer in layers for part in layer.get_archive_tensors() if part is not None)
        affordable = (free_memory() or 0) * SHARE_OF_FREE_MEMORY
        size = min(RAM_TIER_MEGABYTES * 1024**2, affordable, TIMES_THE_CACHE * cache_bytes)
        tier = cpu_cache.CPUPageCache(self._caches, size)
        if not tier.arena.pinned:  # A step would wait for each copy.
            tier.close()
            raise RuntimeError("the RAM for them cannot be locked")
        return tier

    def _refuse_tensor_parallel(self) -> None:
        """With tensor parallelism, workers write to the disk themselves, and so bypass the checks in `PreambleDisk`."""
        if self.model.loaded_tp:
            raise RuntimeError("with tensor_parallel, they are kept only if disk_cache_dir is set")

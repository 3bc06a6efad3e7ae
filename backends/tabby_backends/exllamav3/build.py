"""Prepares the process for the first import of ExLlamaV3, at which torch compiles the library's extension."""

import logging
import os
import time
from pathlib import Path

import psutil
from torch.utils import cpp_extension

from tabby_backends.exllamav3.installation import EXTENSION, GIB_PER_COMPILER, search_path
from tabby_core.stepping.machine import cpu_quota, free_memory

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0


def prepare_build() -> None:
    """Put ninja on PATH, limit the number of compilers, and wait for any other build of the extension."""
    os.environ["PATH"] = search_path()
    # By default ninja runs two more compilers than there are cores, which can exhaust the RAM.
    affordable = (free_memory() or 0) // (GIB_PER_COMPILER * 2**30)
    cpus = os.cpu_count() or 1
    jobs = os.environ.setdefault("MAX_JOBS", str(max(1, min(affordable, cpus, cpu_quota() or cpus))))

    folder = Path(cpp_extension._get_build_directory(EXTENSION, verbose=False)).resolve()
    _clear_dead_lock(folder / "lock")
    if not any((folder / EXTENSION).with_suffix(suffix).exists() for suffix in (".so", ".pyd")):
        logger.warning(
            "exllamav3 is compiling its extension in %s with MAX_JOBS=%s. This happens once, and takes many minutes.",
            folder,
            jobs,
        )


def _clear_dead_lock(lock: Path) -> None:
    """Wait for a live build, and remove the lock of a killed one, on which torch would wait for ever."""
    if lock.exists() and _is_building(lock):
        folder = lock.parent
        logger.warning("Another process is compiling exllamav3's extension in %s. Waiting for it to finish.", folder)
    while lock.exists():
        if _is_building(lock):
            time.sleep(POLL_SECONDS)
        else:
            logger.warning("Removing %s, which an interrupted build left behind", lock)
            lock.unlink(missing_ok=True)


def _is_building(lock: Path) -> bool:
    """Return whether a process has the lock open, as torch does while it builds, or ninja has outlived such a one."""
    for process in psutil.process_iter(["name", "cwd", "open_files"]):
        has_lock_open = any(file.path == str(lock) for file in process.info["open_files"] or ())
        is_its_ninja = "ninja" in (process.info["name"] or "") and process.info["cwd"] == str(lock.parent)
        if has_lock_open or is_its_ninja:
            return True
    return False

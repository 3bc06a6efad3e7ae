"""How many threads to compute on.

llama.cpp's threads spin while they wait for each other. That is fastest while each has a core, and a hundred times
slower once two share one, so the team shrinks while other work takes cores.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

WINDOW_SECONDS = 0.25
TAKEN_FROM = 0.4  # of a core; a busy thread that shares one with ours gets half


class ThreadBudget:
    def __init__(self, most: int | None) -> None:
        self._process = psutil.Process()
        has_affinity = hasattr(self._process, "cpu_affinity")
        self._cpus = self._process.cpu_affinity() if has_affinity else range(psutil.cpu_count() or 1)
        self._most = self._threads = most or min(psutil.cpu_count(logical=False) or 1, len(self._cpus))
        self._measured_at = self._stepped_at = time.monotonic()
        self._used = self._used_by_others()

    @contextmanager
    def step(self) -> Iterator[int]:
        """The threads for one forward pass. Enter it on the thread that computes."""
        now = time.monotonic()
        if (elapsed := now - self._measured_at) >= WINDOW_SECONDS:
            used = self._used_by_others()
            taken = int((used - self._used) / elapsed + 1 - TAKEN_FROM)
            # Work that ran while the model was idle may be long over, so it takes no thread away.
            least = self._threads if now - self._stepped_at >= WINDOW_SECONDS else 1
            self._threads = max(least, min(self._most, len(self._cpus) - taken))
            self._measured_at, self._used = now, used
        yield self._threads
        self._stepped_at = time.monotonic()

    def _used_by_others(self) -> float:
        """CPU seconds of other programs, and of this one's other Python threads."""
        cpus = [times for index, times in enumerate(psutil.cpu_times(percpu=True)) if index in self._cpus]
        everyone = sum(times.user + times.system + getattr(times, "nice", 0) for times in cpus)
        others = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
        neighbours = sum(
            thread.user_time + thread.system_time for thread in self._process.threads() if thread.id in others
        )
        return float(everyone - time.process_time() + neighbours)

"""Chooses the number of threads for each forward pass.

llama.cpp's threads spin while they wait for each other. That is fastest while each has a core to itself, and a hundred
times slower once two share a core. So the number of threads drops while other work is using cores. Efficiency
cores do not count, because all threads would wait for the slowest.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from tabby_core.stepping.machine import cpu_quota

WINDOW_SECONDS = 0.25
IDLE_SECONDS = 0.02  # a longer gap between passes means that the model had nothing to do
# A core counts as taken once other work uses this much of it. A busy thread that shares a core with ours gets half.
TAKEN_FROM = 0.4

_DEVICES = Path("/sys/devices")


def fast_cores(cpus: Collection[int]) -> int:
    """Return the number of physical cores among these CPUs. Where there are two kinds, only the fast ones count."""
    count = 0
    with suppress(OSError, subprocess.CalledProcessError):  # The CPU has one kind of core.
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            count = int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        else:  # Linux lists the fast CPUs of a hybrid Intel processor, as in "0-11,16".
            spans = [span.split("-") for span in (_DEVICES / "cpu_core/cpus").read_text().split(",")]
            fast = [cpu for ends in spans for cpu in range(int(ends[0]), int(ends[-1]) + 1) if cpu in cpus]
            # The CPUs of one physical core have the same list of siblings.
            count = len({(_DEVICES / f"system/cpu/cpu{cpu}/topology/thread_siblings").read_text() for cpu in fast})
    return count or min(psutil.cpu_count(logical=False) or 1, len(cpus))


class ThreadBudget:
    """Measures how many cores are free, on the thread that computes."""

    def __init__(self, most: int | None) -> None:
        self._process = psutil.Process()
        has_affinity = hasattr(self._process, "cpu_affinity")
        self._cpus = self._process.cpu_affinity() if has_affinity else range(psutil.cpu_count() or 1)
        most = most or fast_cores(self._cpus)
        # Spinning counts against a container's quota, and the kernel stops all threads once the quota is used up.
        self.most = self._threads = min(most, cpu_quota() or most)
        self._measured_at = self._stepped_at = time.monotonic()
        self._used = self._used_by_others()

    def begin_pass(self) -> int:
        """Return the number of threads for the forward pass that starts now."""
        now = time.monotonic()
        if (elapsed := now - self._measured_at) >= WINDOW_SECONDS:
            used = self._used_by_others()
            taken = int((used - self._used) / elapsed + 1 - TAKEN_FROM)  # in cores, rounded up from `TAKEN_FROM`
            # Work that ran while the model was idle takes no thread away, because it is probably over. Often it was
            # the preparation of this very request, whose prompt would then be read at half speed.
            least = self._threads if now - self._stepped_at >= IDLE_SECONDS else 1
            self._threads = max(least, min(self.most, len(self._cpus) - taken))
            self._measured_at, self._used = now, used
        return self._threads

    def end_pass(self) -> None:
        self._stepped_at = time.monotonic()

    def _used_by_others(self) -> float:
        """Return the CPU seconds used so far by other programs, and by this program's other Python threads."""
        cpus = [times for index, times in enumerate(psutil.cpu_times(percpu=True)) if index in self._cpus]
        everyone = sum(times.user + times.system + getattr(times, "nice", 0) for times in cpus)
        others = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
        other_threads = (thread for thread in self._process.threads() if thread.id in others)
        neighbours = sum(thread.user_time + thread.system_time for thread in other_threads)
        # `process_time` is that of this whole process: llama.cpp's threads, and the neighbours, which are added back.
        return float(everyone - time.process_time() + neighbours)

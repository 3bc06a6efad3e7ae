"""Judges whether a model can load while the models that it replaces are still in memory.

A backend fits its cache and its placement to the memory that it finds free. A model that only just fits beside the old
one would thus stay smaller or slower for good. So the estimate is generous, and any doubt is a no.
"""

import subprocess
from collections.abc import Collection

from tabby_core.models.spec import ModelSpec
from tabby_core.stepping.machine import free_memory
from tabby_core.stepping.settings import DEFAULT_TOKEN_LIMIT

_COPIES_OF_WEIGHTS = 2  # a backend may widen 16-bit weights to 32 bits, and it needs room to compute
# One token of cache takes less than this share of the weights in a small model, and less than the limit in a large one.
_TOKEN_SHARE = 1 / 2000
_MOST_BYTES_PER_TOKEN = 2**19


def fits_beside(spec: ModelSpec, devices: Collection[str]) -> bool:
    """Return whether there is ample room for a model without unloading those on these devices. This blocks."""
    local_kinds = {device.partition(":")[0] for device in devices} - {"remote"}
    if not local_kinds:  # unloading them would free nothing
        return True
    if not local_kinds <= {"cpu", "cuda"}:  # the free memory of other devices cannot be measured
        return False
    rooms = [free_memory(), _least_free_on_a_gpu()] if "cuda" in local_kinds else [free_memory()]
    needed = _bytes_needed(spec)
    return all(room is not None and needed <= room for room in rooms)


def _bytes_needed(spec: ModelSpec) -> float:
    plan = spec.plan
    settings = plan.backend_settings
    assert plan.backend
    paths = (plan.source.folder / file for file in plan.needed_files() or plan.source.files)
    weight_bytes = sum(path.stat().st_size for path in paths if path.is_file())
    context = plan.backend.expected_context_length(spec.facts, settings) or DEFAULT_TOKEN_LIMIT
    tokens = getattr(settings, "cache_size", None) or context
    bytes_per_token = min(weight_bytes * _TOKEN_SHARE, _MOST_BYTES_PER_TOKEN)
    return _COPIES_OF_WEIGHTS * weight_bytes + tokens * bytes_per_token


def _least_free_on_a_gpu() -> int | None:
    """Return the free bytes of the fullest GPU, since a backend may choose any. None means that they are unknown."""
    command = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        mebibytes = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.split()
        return min(map(int, mebibytes)) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None

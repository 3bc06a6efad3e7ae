"""Serves `GET /v1/status`: each model's memory and work, and what each key has used since the server started."""

import os
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from tabby_core.api import FinishedRequest, HttpRequest, JsonObject, ModelInfo, Services, run_in_worker

_TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


class StatusRoute:
    """Counts the finished requests, and answers with the status."""

    def __init__(self, services: Services) -> None:
        self._models = services.models
        self._started = time.monotonic()
        self._use: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # by key name and model
        services.subscribe(self._count)

    async def status(self, _request: HttpRequest) -> JsonObject:
        models = await self._models.describe_all()
        uses_gpu = any(model.loaded and model.device not in ("cpu", "remote") for model in models)
        ram = await run_in_worker(_ram_by_process, models)
        gpu = await run_in_worker(_gpu_memory_by_process) if uses_gpu else {}
        return {
            "process_id": os.getpid(),
            "memory_bytes": ram.get(os.getpid()),
            "uptime_seconds": round(time.monotonic() - self._started, 1),
            "models": [self._describe(model, ram, gpu) for model in models],
            "keys": [{"key": key or None, "model": model, **use} for (key, model), use in sorted(self._use.items())],
        }

    def _count(self, request: FinishedRequest) -> None:
        tokens = {name: getattr(request.usage, name) for name in _TOKEN_COUNTS}
        self._use[request.key_name, request.model].update({"requests": 1} | tokens)

    def _describe(self, model: ModelInfo, ram: dict[int | None, int], gpu: dict[int | None, int]) -> JsonObject:
        """Return one model's entry. `ram` and `gpu` give the bytes that each process takes, by its id."""
        uses = [use for (_, name), use in self._use.items() if name == model.name]
        process = _process_of(model)
        held_tokens, max_tokens = model.cache_use or (None, None)  # not every engine reports them
        totals = {name: sum(use[name] for use in uses) for name in ("prompt_tokens", "cached_tokens")}
        return {
            "name": model.name,
            "configured_names": model.configured_names,
            "loaded": model.loaded,
            "folder": str(model.folder),
            "weight_files": model.weight_files,
            "backend": model.backend,
            "device": model.device or None,
            "process_id": process,
            "memory_bytes": ram.get(process),
            "gpu_memory_bytes": gpu.get(process),
            "context_length": model.context_length,
            "running": model.running,
            "waiting": model.waiting,
            "cache": {"held_tokens": held_tokens, "max_tokens": max_tokens, **totals},
            "seconds_until_unload": model.seconds_until_unload,
        }


def _process_of(model: ModelInfo) -> int | None:
    """Return the process that holds a model's weights, if it is on this machine."""
    if not model.loaded or model.device == "remote":
        return None
    return model.process_id or os.getpid()


def _ram_by_process(models: Sequence[ModelInfo]) -> dict[int | None, int]:
    ram: dict[int | None, int] = {}
    with suppress(ImportError):  # every backend that holds weights brings psutil
        import psutil

        for process in filter(None, {os.getpid(), *map(_process_of, models)}):
            with suppress(psutil.Error):
                ram[process] = psutil.Process(process).memory_info().rss
    return ram


def _gpu_memory_by_process() -> dict[int | None, int]:
    gpu: Counter[int | None] = Counter()
    command = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        for line in subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.splitlines():
            process, mebibytes = map(int, line.split(b","))
            gpu[process] += mebibytes * 2**20  # a process has a line for each GPU
    return gpu

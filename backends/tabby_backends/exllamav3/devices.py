"""Looks after the GPUs and the worker processes that the library uses for a loaded model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from exllamav3.util.memory import unset_memory_fraction

from tabby_backends.exllamav3.settings import ExLlamaV3Settings

GIGABYTE = 1024**3
_SKIP_GPU = -1.0  # As the memory to reserve, a negative number makes the library skip a GPU.
_USED_UP = 0.001  # The library would skip a GPU whose share is 0. With this share, it reports a lack of memory.


class Placement:
    """Tells each part of a model where it may load. They share `gpu_split`; the library would give each all of it."""

    def __init__(self, settings: ExLlamaV3Settings) -> None:
        self._settings = settings
        self._held_by_others = self._held()  # what the process holds on each GPU for anything but this model

    def options(self) -> dict[str, list[float] | None]:
        """Return the gigabytes to use or to leave free on each GPU, as `Model.load` takes them."""
        settings = self._settings
        if settings.gpu_split:
            # Each GPU's share is less what the model's earlier parts took. A share of 0 stays 0.
            sizes = zip(settings.gpu_split, self._held(), self._held_by_others, strict=True)
            left = [max(share - held + others, _USED_UP) if share else share for share, held, others in sizes]
            return {"use_per_device": left}
        reserve = [megabytes / 1024 for megabytes in settings.autosplit_reserve]
        if not settings.gpu_split_auto and not settings.tensor_parallel:
            on_first_gpu = reserve[0] if reserve else 0.0
            reserve = [on_first_gpu] + [_SKIP_GPU] * (torch.cuda.device_count() - 1)
        return {"reserve_per_device": reserve or None}

    @contextmanager
    def of_draft(self) -> Iterator[dict[str, list[float] | None]]:
        """Give the options for loading the draft model. With a split of its own, it takes nothing of `gpu_split`."""
        if not self._settings.draft_gpu_split:
            yield self.options()
            return
        before = self._held()
        yield {"use_per_device": list(self._settings.draft_gpu_split)}
        sizes = zip(self._held_by_others, self._held(), before, strict=True)
        self._held_by_others = [others + held - earlier for others, held, earlier in sizes]

    def _held(self) -> list[float]:
        """Return the gigabytes that this process holds on each GPU of the split, which may name absent ones."""
        indexes = range(len(self._settings.gpu_split))
        count = torch.cuda.device_count()
        return [torch.cuda.memory_allocated(index) / GIGABYTE if index < count else 0 for index in indexes]


def check_devices(model: Any) -> None:
    """Raise if one of the model's GPUs has failed, or one of its worker processes has ended."""
    workers = [*model.mp_children, *(host.proc for host in _expert_hosts(model))]
    if not all(worker.is_alive() for worker in workers if worker is not None):
        raise RuntimeError("a worker process of the model has ended; load the model again")
    # With tensor parallelism the other GPUs belong to the workers, and touching them here would take memory on each.
    devices = [] if model.loaded_tp else model.active_devices
    for device in (model.output_device, *devices):
        torch.cuda.synchronize(device)  # After some errors, CUDA refuses all further work from the process.


def stop_workers(model: Any) -> None:
    """Stop the worker processes that are left. After a load that failed halfway, `Model.unload` misses them."""
    if model.mp_children:
        model.loaded_tp = True  # The library sets this only at the end of a load, and `unload_tp` requires it.
        model.unload_tp()
    for host in _expert_hosts(model):
        host.shutdown()


def lift_memory_caps() -> dict[int, float]:
    """Remove the caps that the library puts on the whole process's GPU memory during a load, and return them."""
    fractions = {index: torch.cuda.get_per_process_memory_fraction(index) for index in range(torch.cuda.device_count())}
    caps = {index: fraction for index, fraction in fractions.items() if fraction < 1}
    unset_memory_fraction(list(caps))
    return caps


@contextmanager
def memory_caps_lifted() -> Iterator[None]:
    """Lift the caps for the length of the block, so that other models can use the free memory while a load pauses."""
    caps = lift_memory_caps()
    try:
        yield
    finally:
        for index, fraction in caps.items():
            torch.cuda.set_per_process_memory_fraction(fraction, device=index)


def _expert_hosts(model: Any) -> list[Any]:
    """Return the library's handles for the processes that run mixture-of-experts layers on the CPU."""
    return list(getattr(model.config, "moe_cpu_hosts", {}).values())

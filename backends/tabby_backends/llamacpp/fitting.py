"""Plans where a model goes and with which sizes, from a dry run.

Weights in RAM are several times slower, so all else is given up before any leave the GPU: first the extras of
`layout`, and then some of the default context. RAM is a second limit, which only sizes can meet. It must be met
beforehand, because Linux grants too large an allocation and then kills the process, and a Mac swaps.

A `gpu_layers` below 0 lets the plan move weights to RAM. `choices` is what `layouts` returns, and `rooms` are the bytes
to use on each GPU.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.dry_run import DryRun
from tabby_backends.llamacpp.layout import Layout, layouts
from tabby_backends.llamacpp.library import read_gpu
from tabby_backends.llamacpp.placement import ON_CPU, Gpu, Needs, Placement, fit, fit_most
from tabby_core.api import ModelFacts, SetupError
from tabby_core.stepping.machine import free_memory
from tabby_core.stepping.settings import Sizes

GPU_HEADROOM = 2**30  # llama.cpp allocates more while it runs, and ends the process if that fails.
RAM_HEADROOM = 2**30  # This is left for llama.cpp's rows of logits and for the server.
# The default context shrinks to this to keep the weights on the GPU, as llama-server's does.
SHORTEST_GPU_CONTEXT = 4096
# If weights must move in any case, a short context would keep only a few more. The cache may then take this share.
_CACHE_SHARE_OF_A_FULL_GPU = 0.25


class Plan(Struct, frozen=True):
    """How to load a model."""

    placement: Placement
    layouts: list[Layout]  # the first should fit, and the others are smaller
    wanted: Layout  # what ample memory would have allowed
    gpus: list[Gpu]  # as they were before the load


def headroom(gpu: Gpu) -> int:
    """Return the bytes that a plan leaves free. On a GPU that is nearly full, that is half of what remains."""
    return min(GPU_HEADROOM, gpu.free // 2)


def choose_plan(
    file: Path, facts: ModelFacts, settings: LlamaCppSettings, asked: Placement, other_bytes: int, trust: float = 1
) -> Plan:
    """Return the best plan within `asked`. Companion files take `other_bytes`, and `trust` scales each GPU's room."""
    head_layers = _most_head_layers(settings)
    with closing(DryRun(file, asked, settings.cache_type, head_layers)) as dry:
        if settings.draft_mode == "mtp" and settings.speculation and not dry.traits.has_head:
            raise SetupError(f"draft_mode is mtp, but {file.name} has no prediction head that llama.cpp can run")
        gpus = [read_gpu(name) for name in dry.gpu_names] if asked.gpu_layers else []
        if gpus and len(asked.tensor_split) > len(gpus):
            names = ", ".join(dry.gpu_names)
            raise SetupError(f"tensor_split has {len(asked.tensor_split)} shares, but the GPUs are {names}")
        rooms = [int((gpu.free - headroom(gpu)) * trust) for gpu in gpus]
        if rooms:
            rooms[0] -= other_bytes  # Those files count against the first GPU.
        choices = layouts(Sizes.choose(settings, facts.context_length, on_cpu=not gpus), dry.traits, settings)
        wanted = choices[0][0]  # the longest context, with all extras
        placement, candidates = _fit_gpus(dry, asked, choices, rooms) if gpus else (ON_CPU, _flat(choices))
        if asked.gpu_layers < 0 and placement.gpu_layers and not placement.is_whole:
            # llama.cpp computes a prompt on the GPU even for weights in RAM, which it copies to the working buffer.
            # That buffer is thus larger for a divided model, and is measured again.
            with closing(DryRun(file, placement, settings.cache_type, head_layers)) as divided:
                placement = fit_most(asked, divided.needs(candidates[0]), rooms)
        if gpus and not placement.gpu_layers:  # Nothing fits on a GPU, and a CPU has other default sizes.
            return choose_plan(file, facts, settings, ON_CPU, other_bytes)
        best, *smaller = _fit_ram(dry, placement, candidates, gpus, other_bytes)
    fallbacks = [layout for layout in smaller if layout.sizes.context >= _shortest_context(asked, best)]
    if not best.with_head:  # The fallbacks reuse the weights that are loaded for `best`, so they cannot add the head.
        fallbacks = [layout for layout in fallbacks if not layout.with_head]
    return Plan(placement, [best, *fallbacks], wanted, gpus)


def _most_head_layers(settings: LlamaCppSettings) -> float:
    """Only `draft_mode: mtp` allows several layers, which on most architectures end the process, even in a dry run."""
    if not settings.may_use_head:
        return 0
    return math.inf if settings.draft_mode == "mtp" else 1


def _shortest_context(asked: Placement, longest: Layout) -> int:
    """Return the context below which weights should rather leave the GPU, if they may."""
    return min(SHORTEST_GPU_CONTEXT, longest.sizes.context) if asked.gpu_layers < 0 else 0


def _fit_gpus(
    dry: DryRun, asked: Placement, choices: list[list[Layout]], rooms: Sequence[int]
) -> tuple[Placement, list[Layout]]:
    """Return a placement, with the best layout that fits beside it and then all the smaller ones."""
    usable = [steps for steps in choices if steps[0].sizes.context >= _shortest_context(asked, choices[0][0])]
    for index, steps in enumerate(usable):
        if not fit(asked, dry.needs(steps[-1]), rooms):
            continue  # The last step is the smallest, so the others need no dry run.
        for step, layout in enumerate(steps):
            if placement := fit(asked, dry.needs(layout), rooms):
                return placement, steps[step:] + _flat(choices[index + 1 :])
    without_extras = [steps[-1] for steps in choices]
    if asked.gpu_layers > 0:  # The layers are fixed. The smallest layout may still fit, in the headroom.
        return asked, [without_extras[-1]]
    # Weights must move to RAM. Do without all extras, and take the longest context whose cache is within its share.
    allowed = sum(rooms) * _CACHE_SHARE_OF_A_FULL_GPU
    within_share = (index for index, steps in enumerate(usable) if sum(dry.needs(steps[-1]).cache) <= allowed)
    chosen = next(within_share, len(usable) - 1)
    return fit_most(asked, dry.needs(without_extras[chosen]), rooms), without_extras[chosen:]


def _fit_ram(
    dry: DryRun, placement: Placement, candidates: list[Layout], gpus: list[Gpu], other_bytes: int
) -> list[Layout]:
    """Drop the leading layouts that do not fit in RAM. The last one always stays."""
    if (free := free_memory()) is None:
        return candidates
    for index, layout in enumerate(candidates[:-1]):
        weights, cache = _bytes_in_ram(dry.needs(layout), placement, gpus)
        # Weights that are larger than RAM are read from disk on demand, so the cache always gets an eighth.
        if cache <= max(free - weights - other_bytes - RAM_HEADROOM, free // 8):
            return candidates[index:]
    return candidates[-1:]


def _bytes_in_ram(needs: Needs, placement: Placement, gpus: list[Gpu]) -> tuple[int, int]:
    """Return the bytes of RAM that the weights take, and those that the cache and the working buffers take."""
    weights = needs.input_weights + sum(needs.weights) + sum(needs.experts)
    if any(gpu.uses_ram for gpu in gpus):  # Such a GPU's own figure does not know what other programs have taken.
        return weights, sum(needs.cache) + needs.ram_work + needs.gpu_work
    cache_in_ram = sum(needs.cache[: placement.first_on_gpu(needs)])
    cache_on_gpu = sum(needs.cache) - cache_in_ram
    weights_on_gpu = sum(placement.bytes_on_gpu(needs)) - cache_on_gpu
    # With the whole cache on the GPUs, a lack of RAM must not shrink the layout.
    return weights - weights_on_gpu, (cache_in_ram + needs.ram_work if cache_in_ram else 0)


def _flat(choices: list[list[Layout]]) -> list[Layout]:
    return [layout for steps in choices for layout in steps]

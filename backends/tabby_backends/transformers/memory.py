"""Chooses sizes whose cache will fit in the device's free memory.

The cache grows as tokens arrive, so sizes that are too large would fail only in the middle of a long request.
"""

from typing import Any

import torch

from tabby_core.stepping.machine import free_memory
from tabby_core.stepping.settings import Sizes

CACHE_SHARE = 0.75  # The rest of the free memory is for activations, and for the copy made when a cache grows.


def fit_sizes(model: Any, choices: list[Sizes]) -> Sizes:
    """Return the first of `choices` that fits, or else the last. The first is assumed to fit an unknown device."""
    free = free_on(model.device)
    if free is None or len(choices) == 1:
        return choices[0]
    per_token = cache_bytes_per_token(model)
    return next((sizes for sizes in choices if sizes.cache * per_token <= CACHE_SHARE * free), choices[-1])


def free_on(device: torch.device) -> int | None:
    """Return the bytes that torch can still allocate on a device, or None if that cannot be found out."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return free_memory() if device.type == "cpu" else None


@torch.inference_mode()
def cache_bytes_per_token(model: Any) -> int:
    """Run one token, and add up its keys and values. Sliding-window and recurrent layers stop growing, so count 0."""
    zero = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    cache = model(input_ids=zero, position_ids=zero, use_cache=True, logits_to_keep=1).cache
    growing = [layer for layer in getattr(cache, "layers", ()) if not getattr(layer, "is_sliding", False)]
    tensors = [getattr(layer, name, None) for layer in growing for name in ("keys", "values")]
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))

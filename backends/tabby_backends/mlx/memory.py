"""Fits a model and its cache into memory, which on a Mac the GPU shares with all other programs.

The cache grows as tokens arrive, so sizes that are too large would fail only in the middle of a long request.
"""

from typing import Any

from mlx.utils import tree_flatten

from tabby_backends.mlx import caches
from tabby_backends.mlx.library import cache as library
from tabby_backends.mlx.library import mx, utils
from tabby_core.stepping.machine import free_memory
from tabby_core.stepping.settings import Sizes

CACHE_SHARE = 0.6  # The rest of the free memory is for the padding of batches, for activations and for freed buffers.
_MOST_FREED_BYTES = 2**29
_GIB = 2**30


def set_limits() -> None:
    """Keep macOS from paging the weights out, and MLX from keeping each buffer that a growing cache has left behind."""
    utils.maybe_set_recommended_wired_limit()
    mx.set_cache_limit(_MOST_FREED_BYTES)


def device_limit() -> int:
    """Return the most bytes that the device can use. macOS gives the GPU only a part of the RAM."""
    return int(mx.device_info().get("max_recommended_working_set_size") or mx.get_memory_limit())


def check_weights_fit(model: Any) -> None:
    size = sum(weight.nbytes for _, weight in tree_flatten(model.parameters()))
    if size > (limit := device_limit()):
        raise ValueError(
            f"its weights take {size / _GIB:.1f} GiB, and MLX may use {limit / _GIB:.1f} GiB here: "
            "choose a smaller quantisation, or on a Mac raise the sysctl iogpu.wired_limit_mb"
        )


def fit_sizes(model: Any, choices: list[Sizes]) -> Sizes:
    """Return the first of `choices` whose full cache fits beside the weights, or else the last."""
    free = device_limit() - mx.get_active_memory()
    if (ram := free_memory()) is not None:
        free = min(free, ram)
    cache = library.make_prompt_cache(model)
    model(mx.array([[0]]), cache=cache)  # This computes nothing, and gives the cache's arrays their shapes.
    layers = [layer for layer in caches.layers_of(cache) if not layer.empty()]
    fitting = (sizes for sizes in choices if sum(_most_bytes(layer, sizes) for layer in layers) <= CACHE_SHARE * free)
    return next(fitting, choices[-1])


def _most_bytes(layer: Any, sizes: Sizes) -> int:
    """Return what one layer takes in all slots together, given that layer after one token."""
    if not hasattr(layer, "keys"):  # A recurrent state has the same size at any length.
        return int(layer.nbytes * sizes.slots)
    # A sliding window holds `max_size` tokens in each slot, and a chunk more while it reads a prompt.
    tokens = min(sizes.cache, layer.max_size * sizes.slots + sizes.chunk) if caches.is_window(layer) else sizes.cache
    return int(layer.nbytes // layer.keys.shape[2] * tokens)  # Axis 2 is the tokens that it has room for.

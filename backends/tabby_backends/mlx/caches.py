"""Shortens, copies and saves mlx-lm's cache of one sequence, which is a list with an object for each layer.

| Layer | Can go back |
|---|---|
| `KVCache`, for full attention | To any token |
| `RotatingKVCache`, for a sliding window | To any token until it wraps, and afterwards only within its last pass |
| Any other, such as the `ArraysCache` of a recurrent state | Not at all |
"""

import io
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from tabby_backends.mlx.library import cache as library
from tabby_backends.mlx.library import mx

Cache = list[Any]


class _MemoryFile(io.BytesIO):
    name = "state.safetensors"  # MLX takes a file's format from its name.


def layers_of(cache: Cache) -> Iterator[Any]:
    """Yield the layers, with each `CacheList` replaced by its parts."""
    for layer in cache:
        yield from layers_of(layer.caches) if isinstance(layer, library.CacheList) else [layer]


def is_full_attention(layer: Any) -> bool:
    return type(layer) is library.KVCache


def is_window(layer: Any) -> bool:
    """A window that also keeps a sequence's first tokens does not count, as it is not one run of tokens."""
    return type(layer) is library.RotatingKVCache and not layer.keep


def can_cut(cache: Cache, length: int) -> bool:
    return all(is_full_attention(layer) or (is_window(layer) and _holds(layer, length)) for layer in layers_of(cache))


def cut(cache: Cache, length: int) -> None:
    """Keep the first `length` tokens, if that is all of them or `can_cut` agrees. Full attention keeps its memory."""
    for layer in layers_of(cache):
        if is_full_attention(layer):
            layer.trim(max(layer.offset - length, 0))
        elif is_window(layer) and not layer.empty() and _holds(layer, length):
            # `offset` counts all tokens so far, and `filled` is the index in the arrays just past the newest.
            keys, values, offset, keep, window, filled = layer.state
            end = filled - (offset - length)
            start = max(end - window, 0)
            layer.state = _part(keys, start, end), _part(values, start, end), length, keep, window, end - start


def first_tokens(cache: Cache, length: int) -> Cache:
    """Return a copy that is cut to `length`, and that has no trace of any later token."""
    copy = deepcopy(cache)
    cut(copy, length)
    for layer in layers_of(copy):
        if is_full_attention(layer) and not layer.empty():
            layer.keys, layer.values = _part(layer.keys, 0, length), _part(layer.values, 0, length)
    compute(copy)
    return copy


def extract(batch: Cache, index: int) -> Cache:
    cache = [layer.extract(index) for layer in batch]
    for layer in layers_of(cache):
        if isinstance(layer, library.ArraysCache):  # Its arrays are slices, which keep the whole batch in memory.
            layer.cache = [mx.contiguous(array) for array in layer.cache]
    return cache


def compute(cache: Cache, *others: Any) -> None:
    """Run MLX's pending operations on a cache, which until then keep their inputs in memory."""
    mx.eval([layer.state for layer in cache], *others)


def to_bytes(cache: Cache) -> bytes:
    file = _MemoryFile()
    library.save_prompt_cache(file, cache)
    return file.getvalue()


def from_bytes(state: bytes) -> Cache:
    cache: Cache = library.load_prompt_cache(_MemoryFile(state))
    compute(cache)
    return cache


def _holds(window: Any, length: int) -> bool:
    """Return whether a sliding window has, in order, all the tokens that it would have at this length."""
    _, _, offset, _, size, filled = window.state
    # Either it has never dropped a token, or a whole window is left once the newest tokens are cut off.
    return bool(filled == offset or filled - (offset - length) >= size)


def _part(array: Any, start: int, end: int) -> Any:
    """Copy a run of tokens, because a slice would keep the whole array in memory."""
    return mx.contiguous(array[:, :, start:end])

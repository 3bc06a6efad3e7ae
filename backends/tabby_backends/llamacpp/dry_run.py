"""Learns what a model would take in memory, without reading its weights or allocating anything.

llama.cpp can open a model and its contexts dry. Its table of the result is a C++ container, which Python cannot read
on every platform. So the sizes of the caches and the working buffers come from its log, and those of the weights from
the files' headers.

A list by layer has the model's main layers, then those of its prediction head, and last the output.
"""

import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import structs

from tabby_backends.llamacpp.context import head_parameters, model_parameters, open_context
from tabby_backends.llamacpp.files import shards_of
from tabby_backends.llamacpp.header import read_header
from tabby_backends.llamacpp.layout import Layout, Traits
from tabby_backends.llamacpp.library import llama_cpp, open_model, recorded_log
from tabby_backends.llamacpp.placement import EXPERT_TENSORS, Needs, Placement
from tabby_core.api import SetupError
from tabby_core.stepping.settings import Sizes

_MIB = 2**20
_GPU = re.compile(r"using device (?P<name>\S+) \(")
_UNUSED_TENSOR = re.compile(r"model has unused tensor (?P<name>\S+)")
# A cache logs each of its layers, and then its size.
_CACHED_LAYER = re.compile(r"layer +(?P<layer>\d+): dev = ")
_CACHE_SIZE = re.compile(r"[:,] size = +(?P<mib>[\d.]+) MiB")
_WORKING_BUFFER = re.compile(r"(?P<device>\S+) compute buffer size = +(?P<mib>[\d.]+) MiB")
_LAYER_TENSOR = re.compile(rf"blk\.(?P<layer>\d+)\.(?P<expert>{EXPERT_TENSORS})?")

_SMALL_LAYOUT = Layout(Sizes(context=256, cache=256, chunk=32, batch=1, spare_slots=1))


class DryRun:
    """A model that is open without its weights. It must be closed."""

    def __init__(self, file: Path, placement: Placement, cache_type: str, most_head_layers: float = 1) -> None:
        """A prediction head of more than `most_head_layers` is left alone, and counts as absent."""
        # llama.cpp's other ways to split do not show the buffers of the single GPUs.
        if placement.split_mode != "none":
            placement = structs.replace(placement, split_mode="layer")
        self._model, log = _open_dry(file, placement, with_head=False)
        self._main_layers: int = llama_cpp.llama_model_n_layer(self._model)
        head_layers: int = llama_cpp.llama_model_n_layer_nextn(self._model)
        self._layers = self._main_layers + head_layers + 1
        is_head_open = False
        if 0 < head_layers <= most_head_layers:
            with suppress(SetupError):  # If the head lacks a tensor, the model stays open without it.
                without_head = self._model
                self._model, log = _open_dry(file, placement, with_head=True)
                llama_cpp.llama_model_free(without_head)
                is_head_open = True
        self._cache_type = cache_type
        self.needs = lru_cache(self._measure)
        self.gpu_names = [match["name"] for line in log if (match := _GPU.search(line))]
        unused = {match["name"] for line in log if (match := _UNUSED_TENSOR.search(line))}
        shards = [read_header(file.with_name(shard)).tensors for shard in shards_of(file.name)]
        self._tensors = {name: tensor.size for shard in shards for name, tensor in shard.items() if name not in unused}
        is_recurrent = llama_cpp.llama_model_is_recurrent(self._model) or llama_cpp.llama_model_is_hybrid(self._model)
        window = llama_cpp.llama_model_n_swa(self._model)
        self.traits = Traits(is_recurrent, window, has_head=is_head_open and self._has_head())

    def close(self) -> None:
        llama_cpp.llama_model_free(self._model)

    def _has_head(self) -> bool:
        """The file may lack the head that it announces, and llama.cpp leaves a head unused that it cannot run."""
        if not any(name.startswith(f"blk.{self._main_layers}.") for name in self._tensors):
            return False
        try:
            self._log_of(head_parameters(_SMALL_LAYOUT, self._cache_type))
        except SetupError:  # The extra layer has another purpose.
            return False
        return True

    def _measure(self, layout: Layout) -> Needs:
        """Open this layout's contexts dry, and add up the sizes in their log. A cache's layers get equal parts."""
        log = self._log_of(model_parameters(layout, self._cache_type))
        if layout.with_head:
            log += self._log_of(head_parameters(layout, self._cache_type))
        cache = [0] * self._layers
        work: Counter[str] = Counter()
        layers_of_cache = []
        for line in log:
            if match := _CACHED_LAYER.search(line):
                layers_of_cache.append(int(match["layer"]))
            elif match := _CACHE_SIZE.search(line):
                for layer in layers_of_cache:
                    cache[layer] += int(float(match["mib"]) * _MIB / len(layers_of_cache))
                layers_of_cache = []
            elif match := _WORKING_BUFFER.search(line):
                work[match["device"]] += int(float(match["mib"]) * _MIB)
        gpu_work = max((work.pop(name, 0) for name in self.gpu_names), default=0)  # The other buffers are in RAM.
        weights, experts, input_weights = self._weights(with_head=layout.with_head)
        return Needs(weights, experts, cache, input_weights, gpu_work, ram_work=sum(work.values()))

    def _weights(self, *, with_head: bool) -> tuple[list[int], list[int], int]:
        """Return the bytes of each layer without its experts, those of its experts, and those of the input."""
        weights = [0] * self._layers
        experts = [0] * self._layers
        input_weights = 0
        for name, size in self._tensors.items():
            if match := _LAYER_TENSOR.match(name):
                layer = int(match["layer"])
                if with_head or not self.traits.has_head or layer < self._main_layers:  # An unused head is not loaded.
                    by_layer = experts if match["expert"] else weights
                    by_layer[layer] += size
            elif "embd" in name:
                input_weights += size
            else:
                weights[-1] += size  # the output
        # A model without an output matrix reuses its input's table. The input stays in RAM, so a GPU gets a copy.
        if self.gpu_names and "output.weight" not in self._tensors:
            weights[-1] += self._tensors.get("token_embd.weight", 0)
        return weights, experts, input_weights

    def _log_of(self, parameters: Any) -> list[str]:
        with recorded_log() as log:
            llama_cpp.llama_free(open_context(self._model, parameters))
        return log


def _open_dry(file: Path, placement: Placement, *, with_head: bool) -> tuple[Any, list[str]]:
    with recorded_log() as log:
        return open_model(file, placement, dry=True, with_head=with_head), log

"""Reads a GGUF file's header with ggml's own reader, because llama.cpp's interface does not show the tensors."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tabby_backends.llamacpp.library import ggml, llama_cpp, open_handle
from tabby_core.api import Task

# For each function such as `gguf_get_val_str`, this has the number of the type that it reads, and its result.
_VALUE_TYPES = {"str": (8, c_char_p), "u32": (4, c_uint32), "bool": (7, c_bool)}
_FLOAT32 = 0


class _HeaderOptions(ctypes.Structure):
    """ggml's `gguf_init_params`."""

    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class _TypeTraits(ctypes.Structure):
    """The first fields of `ggml_type_traits`."""

    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleaved_block_size", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantised", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class Tensor(Struct, frozen=True):
    """The place of a tensor in a GGUF file."""

    file: Path
    offset: int
    size: int  # in bytes
    type: int

    def rows(self, indexes: list[int], width: int) -> NDArray[np.float32]:
        """Read some rows, and undo their quantisation."""
        traits = ggml("ggml_get_type_traits", ctypes.POINTER(_TypeTraits), c_int)(self.type).contents
        stored = np.memmap(self.file, np.uint8, "r", self.offset, self.size)
        # A row is a whole number of blocks, each of which packs `block_size` values into `block_bytes`.
        row_bytes = width // traits.block_size * traits.block_bytes
        chosen = np.array(stored.reshape(-1, row_bytes)[indexes])
        if self.type == _FLOAT32:  # ggml has no `to_float` for this type.
            return chosen.view(np.float32)
        rows = np.empty((len(indexes), width), np.float32)
        traits.to_float(chosen.ctypes.data, rows.ctypes.data, rows.size)
        return rows


class Header(Struct, frozen=True):
    """A file's tensors, and the facts that decide what a model is for and how its inputs are fed."""

    pooling: int  # one of llama.cpp's LLAMA_POOLING_TYPE values
    is_causal: bool
    lacks_pooler: bool  # BERT's classifier reads the output of a dense layer, which llama.cpp's converter may leave out
    tensors: dict[str, Tensor]  # by name

    @property
    def task(self) -> Task:
        has_classifier = "cls.weight" in self.tensors or "cls.output.weight" in self.tensors
        # Many rerankers' files name no pooling, because llama-server takes it from a flag.
        if self.pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK or has_classifier:
            return "rank"
        return "embed" if self.pooling != llama_cpp.LLAMA_POOLING_TYPE_NONE or not self.is_causal else "generate"


def read_header(file: Path) -> Header:
    """Read a file's header. `cls.weight` is a reranker's dense layer, and `cls.output.weight` gives its score."""
    read = ggml("gguf_init_from_file", c_void_p, c_char_p, _HeaderOptions)
    header = open_handle(f"read {file}", read, os.fsencode(file), _HeaderOptions(no_alloc=True, context=None))
    try:
        architecture = _value(header, b"general.architecture", "str") or b""
        tensors = _tensors(header, file)
        return Header(
            pooling=_value(header, architecture + b".pooling_type", "u32") or llama_cpp.LLAMA_POOLING_TYPE_NONE,
            is_causal=_value(header, architecture + b".attention.causal", "bool") is not False,
            lacks_pooler=architecture == b"bert" and "cls.output.weight" in tensors and "cls.weight" not in tensors,
            tensors=tensors,
        )
    finally:
        ggml("gguf_free", None, c_void_p)(header)


def _value(header: int, key: bytes, type_name: str) -> Any:
    """Return a key's value, or None. The type is checked first, because reading it as another aborts the process."""
    type_number, result = _VALUE_TYPES[type_name]
    index = ggml("gguf_find_key", c_int64, c_void_p, c_char_p)(header, key)
    if index < 0 or ggml("gguf_get_kv_type", c_int, c_void_p, c_int64)(header, index) != type_number:
        return None
    return ggml(f"gguf_get_val_{type_name}", result, c_void_p, c_int64)(header, index)


def _tensors(header: int, file: Path) -> dict[str, Tensor]:
    name_of = ggml("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
    offset_of = ggml("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)  # counted from the start of the data
    size_of = ggml("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
    type_of = ggml("gguf_get_tensor_type", c_int, c_void_p, c_int64)
    start = ggml("gguf_get_data_offset", c_size_t, c_void_p)(header)
    tensors = {}
    for index in range(ggml("gguf_get_n_tensors", c_int64, c_void_p)(header)):
        name = name_of(header, index).decode(errors="replace")
        tensors[name] = Tensor(file, start + offset_of(header, index), size_of(header, index), type_of(header, index))
    return tensors

"""Reads what a GGUF file's header says about embedding and ranking, without loading the vocabulary or the weights."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tabby_backends.llamacpp.library import ggml, llama_cpp, open_header
from tabby_core.api import Task


class _ValueType(NamedTuple):
    """The type of a value in a GGUF header."""

    number: int
    name: str  # as in `gguf_get_val_str`, the function that reads it
    c_type: Any  # what that function returns


_STRING = _ValueType(8, "str", c_char_p)
_UINT32 = _ValueType(4, "u32", c_uint32)
_BOOL = _ValueType(7, "bool", c_bool)
_FLOAT32 = 0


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


class Table(Struct, frozen=True):
    """The place of a matrix in a GGUF file."""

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
    """The facts that decide what a model is for, and how its inputs are fed."""

    pooling: int  # one of llama.cpp's LLAMA_POOLING_TYPE values
    is_causal: bool
    has_classifier: bool
    lacks_pooler: bool  # BERT's classifier reads the output of a dense layer, which llama.cpp's converter may leave out
    token_table: Table | None
    type_table: Table | None  # BERT's vectors for the first and the second text of a pair

    @property
    def task(self) -> Task:
        # Many rerankers' files name no pooling, because llama-server takes it from a flag.
        if self.pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK or self.has_classifier:
            return "rank"
        return "embed" if self.pooling != llama_cpp.LLAMA_POOLING_TYPE_NONE or not self.is_causal else "generate"


def read_header(file: Path) -> Header:
    """Read a file's header. `cls.weight` is a reranker's dense layer, and `cls.output.weight` gives its score."""
    with open_header(file) as header:
        architecture = _value(header, b"general.architecture", _STRING) or b""
        dense = _table(header, file, b"cls.weight")
        output = _table(header, file, b"cls.output.weight")
        return Header(
            pooling=_value(header, architecture + b".pooling_type", _UINT32) or llama_cpp.LLAMA_POOLING_TYPE_NONE,
            is_causal=_value(header, architecture + b".attention.causal", _BOOL) is not False,
            has_classifier=bool(dense or output),
            lacks_pooler=architecture == b"bert" and output is not None and dense is None,
            token_table=_table(header, file, b"token_embd.weight"),
            type_table=_table(header, file, b"token_types.weight"),
        )


def _value(header: int, key: bytes, type_: _ValueType) -> Any:
    """Return a key's value, or None. The type is checked first, because reading it as another aborts the process."""
    index = ggml("gguf_find_key", c_int64, c_void_p, c_char_p)(header, key)
    if index < 0 or ggml("gguf_get_kv_type", c_int, c_void_p, c_int64)(header, index) != type_.number:
        return None
    return ggml(f"gguf_get_val_{type_.name}", type_.c_type, c_void_p, c_int64)(header, index)


def _table(header: int, file: Path, name: bytes) -> Table | None:
    """Return where a tensor lies, or None if the file lacks it. ggml counts its offset from the start of the data."""
    index = ggml("gguf_find_tensor", c_int64, c_void_p, c_char_p)(header, name)
    if index < 0:
        return None
    offset = ggml("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)(header, index)
    size = ggml("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)(header, index)
    kind = ggml("gguf_get_tensor_type", c_int, c_void_p, c_int64)(header, index)
    data_start = ggml("gguf_get_data_offset", c_size_t, c_void_p)(header)
    return Table(file, data_start + offset, size, kind)

"""Starts llama.cpp, and wraps the calls that open a model and ask about a GPU.

A call of llama.cpp that fails returns only NULL or a code, and logs the cause. This module passes that log on to ours,
and keeps the first error so that an exception can quote it.
"""

import ctypes
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from tabby_backends.llamacpp.placement import ON_CPU, Gpu, Placement
from tabby_core.api import Adapter, Progress, SetupError

try:
    import llama_cpp as llama_cpp  # The other modules import it from here.
except (ImportError, OSError, RuntimeError) as error:
    raise SetupError(f"llama-cpp-python does not load; install it again on this machine: {error}") from error

logger = logging.getLogger(__name__)

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_INTEGRATED_GPU = 2  # GGML_BACKEND_DEVICE_TYPE_IGPU
_METAL = "MTL"  # the start of its devices' names
_UNKNOWN_SIZE = 2**40
_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|alloc\w* failed|out ?of ?(device ?)?memory", re.IGNORECASE)
_this_thread = threading.local()


class DoesNotFitError(SetupError):
    """The weights or the cache did not fit in memory. A smaller load may succeed."""


class _BufferOverride(ctypes.Structure):
    """llama.cpp's `llama_model_tensor_buft_override`, which llama-cpp-python does not declare."""

    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


def _on_log(level: int, text: bytes, _user_data: object) -> None:
    message = text.decode(errors="replace").strip()
    logger.debug("%s", message)
    if (lines := vars(_this_thread).get("lines")) is not None:
        lines.append(message)
    if level == _ERROR_LEVEL:
        vars(_this_thread).setdefault("error", message)  # The first error is the cause of the later ones.


log_callback = llama_cpp.llama_log_callback(_on_log)
llama_cpp.llama_log_set(log_callback, None)
llama_cpp.llama_backend_init()


@contextmanager
def recorded_log() -> Iterator[list[str]]:
    """Collect the lines that llama.cpp logs on this thread during the block."""
    _this_thread.lines = []
    try:
        yield _this_thread.lines
    finally:
        del _this_thread.lines


def take_error() -> str:
    """Return the first error that llama.cpp has logged on this thread since the last call."""
    return str(vars(_this_thread).pop("error", "llama.cpp gave no reason"))


def load_error(action: str, cause: str = "") -> SetupError:
    """Return the exception for a call that has just failed: a `DoesNotFitError` if the cause was a lack of memory."""
    cause = cause or take_error()
    return (DoesNotFitError if _OUT_OF_MEMORY.search(cause) else SetupError)(f"cannot {action}: {cause}")


def open_handle(action: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call a C function that returns a new handle. If it returns NULL, raise the `load_error` for `action`."""
    take_error()  # An older error would be taken for this call's.
    if not (handle := function(*arguments)):
        raise load_error(action)
    return handle


def open_model(
    file: Path,
    placement: Placement = ON_CPU,
    *,
    vocab_only: bool = False,
    dry: bool = False,
    with_head: bool = False,
    progress: Progress | None = None,
) -> Any:
    """Return a model for the caller to free. A `dry` one reads no weights, allocates nothing and cannot compute."""

    def report(fraction: float, _user_data: object) -> bool:
        if progress is not None:
            progress(int(fraction * 100), 100)
        return True  # False would abort the load.

    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = vocab_only
    parameters.load_mtp = with_head
    if dry:
        parameters.no_alloc = True
        parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    parameters.n_gpu_layers = placement.gpu_layers
    parameters.main_gpu = placement.main_gpu
    parameters.split_mode = getattr(llama_cpp, f"LLAMA_SPLIT_MODE_{placement.split_mode.upper()}")
    if shares := placement.tensor_split:
        # llama.cpp reads a share for each device, however few were given, so the rest are zeros.
        devices = max(len(shares), llama_cpp.llama_max_devices())
        parameters.tensor_split = (ctypes.c_float * devices)(*shares)
    parameters.progress_callback = llama_cpp.llama_progress_callback(report)
    if placement.tensors_in_ram:
        in_ram = _BufferOverride(placement.tensors_in_ram.encode(), ggml("ggml_backend_cpu_buffer_type", c_void_p)())
        overrides = (_BufferOverride * 2)(in_ram)  # The second entry is all NULL, which ends the list.
        parameters.tensor_buft_overrides = ctypes.addressof(overrides)
    return open_handle(f"load {file}", llama_cpp.llama_model_load_from_file, os.fsencode(file), parameters)


def open_adapter(model: Any, adapter: Adapter) -> Any:
    """Return a LoRA adapter, whose `path` is a GGUF file. It is freed with the model."""
    path = os.fsencode(adapter.path)
    handle = open_handle(f"load the LoRA '{adapter.name}'", llama_cpp.llama_adapter_lora_init, model, path)
    if llama_cpp.llama_adapter_get_alora_n_invocation_tokens(handle):
        raise SetupError(f"'{adapter.name}' is an activated LoRA (aLoRA), which this backend cannot apply")
    return handle


def read_metadata(model: Any) -> dict[str, str]:
    """Return the metadata of a model's file as text. Arrays are left out."""

    def field(reader: Callable[..., int], index: int) -> str:
        return read_text(lambda buffer, size: reader(model, index, buffer, size)).decode(errors="replace")

    key, value = llama_cpp.llama_model_meta_key_by_index, llama_cpp.llama_model_meta_val_str_by_index
    return {field(key, index): field(value, index) for index in range(llama_cpp.llama_model_meta_count(model))}


def read_text(fill: Callable[[object, int], int], size: int = 64) -> bytes:
    """Return what a C function writes to a buffer. If that is too small, it returns the size needed or its negative."""
    buffer = ctypes.create_string_buffer(size)
    needed = abs(fill(buffer, size))
    return buffer.raw[:needed] if needed < size else read_text(fill, needed + 1)


def read_gpu(name: str) -> Gpu:
    device = ggml("ggml_backend_dev_by_name", c_void_p, c_char_p)(name.encode())
    free, total = c_size_t(), c_size_t()
    ggml("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)(device, ctypes.byref(free), ctypes.byref(total))
    is_integrated = ggml("ggml_backend_dev_type", c_int, c_void_p)(device) == _INTEGRATED_GPU
    # A device that cannot tell its size is given all that it is asked for, until an allocation fails.
    return Gpu(name, free.value if total.value else _UNKNOWN_SIZE, uses_ram=is_integrated or name.startswith(_METAL))


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Return a C function of llama.cpp or of ggml, its tensor library, that llama-cpp-python does not declare."""
    module = llama_cpp.llama_cpp
    library = module._lib
    # Only Windows does not search a library's dependencies for a name.
    for dependency in ("ggml", "ggml-base"):
        if not hasattr(library, name):
            library = module.load_shared_library(dependency, module._base_path)
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))

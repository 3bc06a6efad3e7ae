"""Starts llama.cpp, and wraps the calls that open a model and ask about GPUs.

A call of llama.cpp that fails returns only NULL or a code, and logs the cause. This module passes that log on to ours,
and keeps the first error so that an exception can quote it.
"""

import ctypes
import logging
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tabby_core.api import Adapter, Progress, SetupError

try:
    import llama_cpp
except (ImportError, OSError, RuntimeError) as error:
    raise SetupError(f"llama-cpp-python does not load; install it again on this machine: {error}") from error

__all__ = [
    "DoesNotFitError",
    "free_gpu_memory",
    "llama_cpp",
    "load_error",
    "log_callback",
    "open_adapter",
    "open_model",
    "read_metadata",
    "read_text",
    "take_error",
]

logger = logging.getLogger(__name__)

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_GPU_DEVICE_TYPES = (1, 2)  # GGML_BACKEND_DEVICE_TYPE_GPU and _IGPU
_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|alloc\w* failed|out ?of ?(device ?)?memory", re.IGNORECASE)
_this_thread = threading.local()


class DoesNotFitError(SetupError):
    """The weights or the cache did not fit in memory. A smaller load may succeed."""


class _BufferOverride(ctypes.Structure):
    """llama.cpp's `llama_model_tensor_buft_override`, which llama-cpp-python does not declare."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _on_log(level: int, text: bytes, _user_data: object) -> None:
    message = text.decode(errors="replace").strip()
    logger.debug("%s", message)
    if level == _ERROR_LEVEL:
        vars(_this_thread).setdefault("error", message)  # The first error is the cause of the later ones.


log_callback = llama_cpp.llama_log_callback(_on_log)
llama_cpp.llama_log_set(log_callback, None)
llama_cpp.llama_backend_init()


def take_error() -> str:
    """Return the first error that llama.cpp has logged on this thread since the last call."""
    return str(vars(_this_thread).pop("error", "llama.cpp gave no reason"))


def load_error(action: str) -> SetupError:
    """Return the exception for a call that has just failed: a `DoesNotFitError` if the cause was a lack of memory."""
    cause = take_error()
    return (DoesNotFitError if _OUT_OF_MEMORY.search(cause) else SetupError)(f"cannot {action}: {cause}")


def open_model(
    file: Path,
    *,
    vocab_only: bool = False,
    gpu_layers: int = 0,
    tensors_in_ram: str = "",
    progress: Progress | None = None,
) -> Any:
    """Return a model, which the caller must pass to `llama_model_free`.

    Tensors whose names match the regular expression `tensors_in_ram` stay in RAM, even if their layer is on a GPU.
    """

    def report(fraction: float, _user_data: object) -> bool:
        if progress is not None:
            progress(int(fraction * 100), 100)
        return True

    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = vocab_only
    parameters.n_gpu_layers = gpu_layers
    parameters.progress_callback = llama_cpp.llama_progress_callback(report)
    if tensors_in_ram:
        in_ram = _BufferOverride(tensors_in_ram.encode(), _ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)())
        overrides = (_BufferOverride * 2)(in_ram)  # The second entry is all NULL, which ends the list.
        parameters.tensor_buft_overrides = ctypes.addressof(overrides)
    take_error()
    model = llama_cpp.llama_model_load_from_file(os.fsencode(file), parameters)
    if not model:
        raise load_error(f"load {file}")
    return model


def open_adapter(model: Any, adapter: Adapter) -> Any:
    """Return a LoRA adapter, whose `path` is a GGUF file. It is freed with the model."""
    take_error()
    handle = llama_cpp.llama_adapter_lora_init(model, os.fsencode(adapter.path))
    if not handle:
        raise load_error(f"load the LoRA '{adapter.name}'")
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


def free_gpu_memory() -> list[int]:
    """Return the free bytes on each GPU that this build of llama.cpp can use."""
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    amounts = []
    for index in range(_ggml("ggml_backend_dev_count", size)()):
        device = _ggml("ggml_backend_dev_get", pointer, size)(index)
        if _ggml("ggml_backend_dev_type", ctypes.c_int, pointer)(device) in _GPU_DEVICE_TYPES:
            free, total = size(), size()
            read_memory = _ggml("ggml_backend_dev_memory", None, pointer, pointer, pointer)
            read_memory(device, ctypes.byref(free), ctypes.byref(total))
            amounts.append(free.value if free.value <= total.value else 0)  # Metal's figure wraps around below zero.
    return amounts


def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function of ggml, the tensor library under llama.cpp, which llama-cpp-python does not declare."""
    module = llama_cpp.llama_cpp
    library = module._lib
    # Only Windows does not search a library's dependencies for a name.
    for dependency in ("ggml", "ggml-base"):
        if not hasattr(library, name):
            library = module.load_shared_library(dependency, module._base_path)
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))

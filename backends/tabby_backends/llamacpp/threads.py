"""Keeps llama.cpp's CPU threads alive between passes.

A build without OpenMP, such as Apple's compiler makes, otherwise starts and joins all its threads for every graph.
"""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_uint32, c_void_p
from typing import Any

from tabby_backends.llamacpp.cores import ThreadBudget
from tabby_backends.llamacpp.library import ggml, llama_cpp

_CPU = 0  # GGML_BACKEND_DEVICE_TYPE_CPU

_attach = ggml("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)


class _PoolOptions(ctypes.Structure):
    """ggml's `ggml_threadpool_params`."""

    _fields_ = (
        ("cpu_mask", c_bool * 512),
        ("threads", c_int),
        ("priority", c_int),
        ("polling", c_uint32),
        ("is_pinned", c_bool),
        ("is_paused", c_bool),
    )


class Threads:
    """A pool for the contexts that take turns on one thread. They share it, because an idle pool spins for a while."""

    def __init__(self, most: int | None) -> None:
        self._budget = ThreadBudget(most)
        self.most = self._budget.most
        options = _PoolOptions()
        ggml("ggml_threadpool_params_init", None, c_void_p, c_int)(ctypes.byref(options), self.most)
        self._pool = _cpu_function("ggml_threadpool_new", c_void_p)(ctypes.byref(options))

    def lend_to(self, context: Any) -> "Loan":
        _attach(context, self._pool, self._pool)
        return Loan(context, self._budget)

    def close(self) -> None:
        """Stop the threads. The contexts must have been freed."""
        _cpu_function("ggml_threadpool_free", result=None)(self._pool)


class Loan:
    """Gives a context as many threads as there are free cores, for each pass that runs inside a `with` on it."""

    def __init__(self, context: Any, budget: ThreadBudget) -> None:
        self._context = context
        self._budget = budget
        self._threads = 0

    def __enter__(self) -> None:
        if (threads := self._budget.begin_pass()) != self._threads:  # llama.cpp logs each call, which takes 10 µs.
            llama_cpp.llama_set_n_threads(self._context, threads, threads)
            self._threads = threads

    def __exit__(self, *_: object) -> None:
        self._budget.end_pass()


def _cpu_function(name: str, result: Any) -> Any:
    """Return a function of ggml's CPU backend, which may be a library that ggml opens by itself. It takes a pointer."""
    device = ggml("ggml_backend_dev_by_type", c_void_p, c_int)(_CPU)
    backend = ggml("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(device)
    address = ggml("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)(backend, name.encode())
    return ctypes.CFUNCTYPE(result, c_void_p)(address)

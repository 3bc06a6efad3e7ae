"""A pytest plugin that frees what tests leave behind, without walking the libraries' objects each time."""

import ctypes
import gc
import sys

import psutil
import pytest

from tabby_core.models.registry import loaded_models

MANY_MODULES = 50
MUCH_MEMORY = 50 * 2**20


class _Collector:
    """Stands for `gc` in a server, which would otherwise thaw the libraries, and freeze the garbage of other tests."""

    collect = staticmethod(gc.collect)
    has_garbage = False
    least_memory = 0  # of the process, since the last collection
    frozen_modules = 0

    def freeze(self):
        pass

    def unfreeze(self):
        self.has_garbage = True

    def collect_and_freeze_imports(self):
        """Keep newly imported libraries out of every later collection, which they would slow."""
        gc.collect()
        if len(sys.modules) > self.frozen_modules + MANY_MODULES:
            self.frozen_modules = len(sys.modules)
            gc.freeze()


loaded_models.gc = _collector = _Collector()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports make a million objects, and hardly any garbage.
    try:
        return (yield)
    finally:
        _collector.collect_and_freeze_imports()
        gc.set_threshold(20_000)  # as a server does
        gc.enable()


@pytest.fixture(autouse=True)
def _free_stopped_servers():
    yield
    if _collector.has_garbage:
        _collector.has_garbage, memory = False, psutil.Process().memory_info().rss
        if memory > _collector.least_memory + MUCH_MEMORY:  # a collection takes longer than most tests
            gc.collect()
            _collector.least_memory = psutil.Process().memory_info().rss
        else:
            _collector.least_memory = min(_collector.least_memory, memory)


@pytest.fixture(autouse=True, scope="module")
def _return_free_memory():
    """glibc keeps the memory of freed weights, which would add up to gigabytes over a run."""
    yield
    _collector.collect_and_freeze_imports()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

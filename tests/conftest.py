import ctypes
import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from tabby_core.models.registry import loaded_models
from tests.support.files import granite_folder, smollm2_folder

pytest.register_assert_rewrite("tabby_core.testing")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored. Programs that tests start would inherit that, and miss Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def smollm2():
    return smollm2_folder()


@pytest.fixture(scope="session")
def granite():
    return granite_folder()


def pytest_collection_finish():
    """Keep the collected tests and their libraries out of every later garbage collection, which they would slow."""
    gc.collect()
    gc.freeze()


class _CollectorOfServers:
    """Stands for `gc` in a server, which would otherwise undo that, and freeze the garbage of earlier tests."""

    collect = staticmethod(gc.collect)
    has_garbage = False

    def freeze(self):
        pass

    def unfreeze(self):
        self.has_garbage = True


loaded_models.gc = _collector = _CollectorOfServers()


@pytest.fixture(autouse=True)
def _free_stopped_servers():
    yield
    if _collector.has_garbage:
        _collector.has_garbage = False
        gc.collect()


@pytest.fixture(autouse=True, scope="module")
def _return_free_memory():
    """glibc keeps the memory of freed weights, which would add up to gigabytes over a run."""
    yield
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def pytest_sessionstart(session):
    """Download before xdist starts its workers, which would each report a failure as a crash."""
    if session.config.getoption("numprocesses", None):
        smollm2_folder()
        granite_folder()

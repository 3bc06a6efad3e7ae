import asyncio
import os
import signal
import threading
from functools import cache
from types import SimpleNamespace

import httpx
import httpx2
import pytest
import uvicorn.server
from cachetools import LRUCache, cached
from hypothesis import HealthCheck, settings

from tabby_core.models.files.tokenizer import JsonTokenizer
from tests.support.files import granite_folder, smollm2_folder

pytest_plugins = ["tests.support.hooks.garbage", "tests.support.hooks.granite", "tests.support.hooks.sharing"]
pytest.register_assert_rewrite("tabby_core.testing")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored. Programs that tests start would inherit that, and miss Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests start and stop about a thousand servers. uvicorn sleeps for 0.1 s two or three times as it stops, and httpx
# reads all trusted certificates again for each client.
uvicorn.server.asyncio = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})
httpx._transports.default.create_ssl_context = cache(httpx.create_ssl_context)
httpx2._transports.default.create_ssl_context = cache(httpx2.create_ssl_context)  # the SDKs use this one
# Most of those servers have one of a few vocabularies, and decoding it is most of the time that they take to load.
_once_for_each_vocabulary = cached(LRUCache(4), key=lambda self: hash(self._full.to_str()), lock=threading.Lock())
JsonTokenizer._read_pieces = _once_for_each_vocabulary(JsonTokenizer._read_pieces)


def pytest_configure(config):
    """Some tests run pytest as a plugin's author does. It is spared the slow plugins that pyproject.toml turns off."""
    blocked = [f"-p {option}" for option in config.getini("addopts") if option.startswith("no:")]
    os.environ["PYTEST_ADDOPTS"] = " ".join([os.environ.get("PYTEST_ADDOPTS", ""), *blocked])


@pytest.fixture(scope="session")
def smollm2():
    return smollm2_folder()


@pytest.fixture(scope="session")
def granite():
    return granite_folder()

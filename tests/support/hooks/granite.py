"""A pytest plugin with the README's Granite server. Neighbouring tests share it, since it takes ten seconds to load."""

import os
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.client import Client
from tests.support.files import GRANITE, granite_folder
from tests.support.process import TABBY_CORE, free_port, healthy_process

_running = ExitStack()


@cache
def _start():
    granite_folder()  # this downloads the model
    folder, port = Path(_running.enter_context(tempfile.TemporaryDirectory())), free_port()
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",
        "TABBY_DATA_DIR": str(folder / "data"),
    }
    command = [*TABBY_CORE, "serve", GRANITE, "--port", str(port)]
    server = _running.enter_context(healthy_process(command, port, folder, environment=environment))
    key = YAML(typ="safe").load(folder / "api_tokens.yml")["api_key"]
    client = Client(base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=120)
    client.server, client.key, client.environment = server, key, environment
    return _running.enter_context(client)


@pytest.fixture
def granite_client():
    """A client of a server with default settings. It also has the `server`, and that one's `key` and `environment`."""
    return _start()


def pytest_runtest_teardown(nextitem):
    """A fixture of session scope would hold two gigabytes until the run ends."""
    if "granite_client" not in getattr(nextitem, "fixturenames", ()):
        _running.close()
        _start.cache_clear()

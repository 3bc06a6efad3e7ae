from contextlib import ExitStack

import httpx
import pytest

from tabby_core.testing import serve
from tests.plugins.admin.support import ADMIN, SlowBackend
from tests.support.models import PLAIN, model_folder

PLUGINS = ["admin", "ollama", "exllamav3", "remote", "hermes", "glm4_5", "harmony"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder in TabbyAPI's layout, plus one file of each kind that no request may be able to reach."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "api_tokens.yml").write_text("api_key: user-key\nadmin_key: admin-key\n")
    model_folder(tmp_path / "models", "Alpha")
    model_folder(tmp_path / "models", "Beta", PLAIN, context_length=4096)
    for name in ("templates", "sampler_overrides"):
        (tmp_path / name).mkdir()
    model_folder(tmp_path, "outside")
    (tmp_path / "outside.jinja").write_text(PLAIN)
    (tmp_path / "outside.yml").write_text("top_k: {override: 7}")
    return tmp_path


@pytest.fixture
def backend():
    return SlowBackend("Hello there.")


@pytest.fixture
def start(home, backend):
    """Start a server with these sections and keys of `model:`, and return a client that has the admin key."""
    with ExitStack() as stack:

        def start(sections=None, **model):
            model = {"model_name": "Alpha", "backend": "scripted"} | model
            config = {"network": {"disable_auth": False}, "model": model} | (sections or {})
            server = stack.enter_context(serve(config, [backend], only=PLUGINS))
            stack.callback(backend.may_finish.set)
            client = stack.enter_context(httpx.Client(base_url=server.url, headers=ADMIN, timeout=60, verify=False))
            client.routes = server.routes
            return client

        yield start


@pytest.fixture
def admin(start):
    return start()

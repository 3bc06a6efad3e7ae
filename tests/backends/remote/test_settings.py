import subprocess
import sys
from pathlib import Path

import pytest

from tabby_backends.remote import RemoteBackend, RemoteSettings
from tabby_backends.remote.client import Client
from tabby_core.api import ModelSource, SetupError


def test_it_is_chosen_by_its_url_alone():
    source = ModelSource(Path("model"), ("model.safetensors",))
    assert RemoteBackend().score(source, RemoteSettings(remote_url="http://127.0.0.1:8000")) == 100
    assert RemoteBackend().score(source, RemoteSettings()) == 0


@pytest.mark.parametrize(("tower", "sees"), [({"patch_size": 14}, True), (None, False)])
def test_a_model_whose_vision_config_is_null_has_no_vision(tower, sees):
    assert RemoteBackend().has_vision(ModelSource(Path(), (), {"vision_config": tower}), RemoteSettings()) == sees


def test_a_downloaded_model_can_set_none_of_its_keys():
    assert not any(key.startswith("remote_") for key in RemoteBackend.folder_keys)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions", "/v1 \r\n"])
def test_urls_as_people_paste_them(path):
    assert Client(RemoteSettings(remote_url=" HTTP://127.0.0.1:8000" + path)).url == "http://127.0.0.1:8000/v1"


def test_a_proxys_prefix_is_kept():
    client = Client(RemoteSettings(remote_url="http://[::1]:8000/big model/v1"))
    assert (client.api, client.root) == ("/big%20model/v1", "/big%20model")


@pytest.mark.parametrize(
    "url",
    [
        *(None, "", "127.0.0.1:8000", "ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://[::1"),
        *("http://a b/v1", "http://a..b/v1", "http://me:secret@127.0.0.1/v1", "http://127.0.0.1/v1?key=secret"),
    ],
)
def test_a_bad_url_is_named_and_not_quoted(url):
    with pytest.raises(SetupError, match="remote_url") as caught:
        Client(RemoteSettings(remote_url=url))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("key", ["secret\r\nHost: other", "secret…"])
def test_a_key_that_is_no_header_is_refused(key):
    settings = RemoteSettings(remote_url="http://127.0.0.1:8000", remote_api_key=key)
    with pytest.raises(SetupError, match="remote_api_key") as caught:
        Client(settings)
    assert "secret" not in f"{caught.value} {settings}"


def test_the_entry_module_leaves_the_client_unloaded():
    code = "import sys, tabby_backends.remote; sys.exit('tabby_backends.remote.client' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("owner", "configured", "expected"), [("vllm", None, None), ("vllm", 64, 64), ("llamacpp", None, 3)]
)
async def test_the_core_learns_how_many_jobs_the_engine_runs_at_once(replay, load, owner, configured, expected):
    replay.routes["/props"] = {"total_slots": 3}
    engine = await load({"owned_by": owner}, max_batch_size=configured)
    assert (engine.max_batch_size if engine.has_fixed_batch else None) == expected

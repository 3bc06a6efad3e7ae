import pytest

from tabby_core.testing import ScriptedBackend, serve
from tests.support.models import PLAIN, model_folder


@pytest.fixture(scope="module")
def backend():
    return ScriptedBackend()


@pytest.fixture(scope="module")
def url(backend, tmp_path_factory):
    """The URL of a server that has two models and accepts the key `user-key`."""
    home = tmp_path_factory.mktemp("playground")
    (home / "api_tokens.yml").write_text("api_key: [user-key, clé-秘]\nadmin_key: admin-key\n", encoding="utf-8")
    models = [
        {"model_name": model_folder(home, "thinker", tokenizer=True)},
        {"model_name": model_folder(home, "plain", PLAIN), "tool_format": "glm4_5"},
    ]
    config = {"network": {"disable_auth": False}, "model": {"backend": "scripted"}, "models": models}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        with serve(config, [backend], only=["playground", "hermes", "glm4_5"]) as server:
            patch.undo()
            yield server.url

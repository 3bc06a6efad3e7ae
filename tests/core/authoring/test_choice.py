"""Which plugins load, by `--plugins` and the config's `plugins:` section."""

import httpx
import pytest

from tabby_core.api import SetupError
from tabby_core.cli.options import load_plugins, read_config
from tabby_core.plugins.loading import Plugins
from tabby_core.plugins.plugin import installed_plugins
from tabby_core.testing import serve
from tests.support.models import model_folder

ALL = {plugin.name for plugin in installed_plugins()}


def names(plugins):
    return {plugin.name for plugin in plugins.all} - {"tags"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "loaded"),
    [
        ([], {"openai"}),
        (["remote", "Hermes"], {"openai", "remote", "hermes"}),
        (["remote", "+hermes", "-openai"], {"remote", "hermes"}),
        (["qwen3", "code-search"], {"openai", "hermes", "code_search"}),
        (["+remote"], ALL),
        (["+remote", "-ollama", "-tabby-core:kobold"], ALL - {"ollama", "kobold"}),
        (["tabby_core", "-ollama"], ALL - {"ollama"}),
    ],
)
def test_the_flag(words, loaded):
    assert names(Plugins(words)) == loaded


def test_only_the_named_plugins_are_required():
    assert {plugin.name for plugin in Plugins(["+remote", "-ollama"]).all if plugin.required} == {"remote", "tags"}


@pytest.mark.parametrize("word", ["olama", "+olama", "-olama"])
def test_a_mistyped_name_is_an_error(word):
    with pytest.raises(SetupError, match="no plugin 'olama' is installed; did you mean 'ollama'"):
        Plugins([word])


@pytest.mark.parametrize(
    "section", ["{disable: [ollama, kobold]}", "\n  Disable: ollama, kobold", "\n  disable:\n  - ollama\n  - kobold"]
)
def test_the_config_leaves_plugins_out_and_the_flag_wins(tmp_path, caplog, section):
    (tmp_path / "config.yml").write_text(f"plugins: {section}\n")
    plugins = load_plugins(None, None)
    assert names(plugins) == ALL - {"ollama", "kobold"}
    read_config(plugins, None, [])
    assert caplog.text == ""
    assert names(load_plugins(["+ollama", "-admin"], None)) == ALL - {"kobold", "admin"}
    assert names(load_plugins(["ollama"], None)) == {"openai", "ollama"}
    assert names(load_plugins([], None)) == {"openai"}


def test_a_variable_and_an_assignment_set_the_section(monkeypatch):
    monkeypatch.setenv("TABBY_PLUGINS_DISABLE", "ollama,kobold")
    assert names(load_plugins(None, None)) == ALL - {"ollama", "kobold"}
    assert names(load_plugins(None, None, ["max_seq_len=9", "plugins.disable=admin"])) == ALL - {"admin"}


def test_a_blank_variable_leaves_the_section_as_the_file_has_it(tmp_path, monkeypatch):
    (tmp_path / "config.yml").write_text("plugins: {disable: admin}")
    monkeypatch.setenv("TABBY_PLUGINS_DISABLE", " ")
    assert names(load_plugins(None, None)) == ALL - {"admin"}


@pytest.mark.parametrize(
    ("look_up", "name", "owner"),
    [("format", "hermes", "hermes"), ("format", "qwen3", "hermes"), ("backend", "remote", "remote")],
)
def test_an_error_names_the_plugin_that_is_left_out(look_up, name, owner):
    with pytest.raises(SetupError, match=f"leaves out: {owner}$"):
        getattr(Plugins(["granite"]), look_up)(name)


def test_a_key_of_a_backend_that_is_left_out_names_it(tmp_path, caplog):
    (tmp_path / "config.yml").write_text("model:\n  remote_url: http://localhost:1\n")
    read_config(Plugins(["-remote", "-ollama"]), None, [])
    assert caplog.messages[0].endswith("leaves out: remote")


def test_a_model_without_a_backend_names_the_backends_that_are_left_out(tmp_path):
    config = {"model": {"model_name": model_folder(tmp_path)}}
    with (
        pytest.raises(SetupError, match=r"no backend can .* leaves out: remote$"),
        serve(config, only=["-remote"]),
    ):
        pass


def test_a_route_that_is_missing_names_the_plugins_with_routes_that_are_left_out():
    with serve({}, only=["-anthropic", "-hermes"]) as server:
        reply = httpx.post(f"{server.url}/v1/messages", json={})
    assert (reply.status_code, reply.json()["error"]["message"].rpartition(": ")[2]) == (404, "anthropic")

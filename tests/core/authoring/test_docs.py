"""The plugin reference covers every hook and public name, and its examples run. tests/packaging runs the tutorial."""

import dataclasses
import inspect
import re
import subprocess
import sys
from types import ModuleType

import httpx
import pytest
from click.testing import CliRunner

from tabby_core import api
from tabby_core.api import vocabulary
from tabby_core.api.hooks import Hooks
from tabby_core.config.layers import Configuration
from tabby_core.plugins.loading import Plugins
from tabby_core.services.server import open_services
from tabby_core.testing import ScriptedBackend, serve
from tabby_core.testing.formats import WORKLOADS, seconds_per_chunk
from tabby_formats.hermes import HERMES
from tests.support.files import ROOT
from tests.support.models import model_folder

DOCS = ROOT / "docs" / "plugins"
WORDS = [
    *(word for word in vars(vocabulary).values() if inspect.isclass(word) and dataclasses.is_dataclass(word)),
    api.ToolFormat,
    api.CallIds,
]


def page(name):
    return (DOCS / f"{name}.md").read_text()


def examples(name):
    found = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    assert found
    return found


def test_every_hook_has_a_row_with_its_arguments():
    hooks = {name: hook for name, hook in vars(Hooks).items() if name.startswith("tabby_")}
    signatures = {f"{name}({', '.join(list(inspect.signature(hook).parameters)[1:])})" for name, hook in hooks.items()}
    assert set(re.findall(r"^\| `(.*?)`", page("hooks"), re.MULTILINE)) == signatures


def test_every_public_name_has_a_row_or_a_section():
    rows = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", page("api"), re.MULTILINE)))
    sections = re.findall(r"^## (\w+)", page("vocabulary"), re.MULTILINE)
    assert {*rows, *sections, "JSON", "PYTHON", "hookimpl"} - {"Literals"} == set(api.__all__)


@pytest.mark.parametrize("word", WORDS, ids=lambda word: word.__name__)
def test_every_field_of_every_word_is_explained(word):
    section = page("vocabulary").partition(f"## {word.__name__}\n")[2].partition("\n## ")[0]
    assert [name for name in inspect.signature(word).parameters if not re.search(rf"[`*]{name}\b", section)] == []


def test_the_hooks_example_serves_its_route():
    plugin = ModuleType("greeting")
    exec(examples("hooks")[0], vars(plugin))
    with serve({"greeting": {"text": "Ahoy"}}, plugins=[plugin], only=[]) as server:
        assert httpx.get(f"{server.url}/greeting").json() == {"greeting": "Ahoy"}


def test_the_command_example_counts_tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path, tokenizer=True)
    (tmp_path / "config.yml").write_text("model: {model_name: model, backend: scripted}")
    plugin = ModuleType("tokens")
    exec(examples("hooks")[-1], vars(plugin))
    plugins = Plugins([], [plugin, ScriptedBackend()])
    (command,) = plugins.commands(lambda _, file: Configuration(plugins, file), open_services)
    assert CliRunner().invoke(command, ["one two three"]).stdout == "3\n"


@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_workload_can_be_timed(workload):
    assert seconds_per_chunk(HERMES, workload, size=10_000) > 0


def test_the_parsing_example_needs_no_server_and_no_torch():
    check = "import sys; assert not {'torch', 'litestar', 'uvicorn', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", examples("parsing")[0] + check], check=True)

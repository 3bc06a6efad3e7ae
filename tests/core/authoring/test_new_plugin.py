"""The `new-plugin` command. Each package that it writes must load and pass its own tests without edits."""

import importlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from tabby_core.cli import commands
from tabby_core.cli.new_plugin.scaffold import KINDS
from tabby_core.config.layers import Configuration
from tabby_core.plugins.loading import Plugins
from tabby_core.services.server import ServerServices
from tests.core.authoring import templates
from tests.support.models import PLAIN, THINKING, model_folder


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_plugin(*arguments):
    return CliRunner().invoke(commands, ["new-plugin", *map(str, arguments)])


def assert_passes_its_tests(folder, *options):
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *options]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("kind", KINDS)
def test_a_scaffold_loads_and_passes_its_tests(kind, monkeypatch):
    assert new_plugin(kind, "My-new.2").exit_code == 0
    folder = Path(f"tabby-{kind}-My-new.2")
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["tabby_core"].items()
    assert name == "My-new.2"
    assert name in (folder / project["readme"]).read_text()
    monkeypatch.syspath_prepend(folder)
    plugins = Plugins([], [importlib.import_module(module)])
    plugins.routes(ServerServices(Configuration(plugins)))
    assert plugins.all[0].provides
    assert_passes_its_tests(folder)


def test_a_proposal_of_a_known_format_says_so_and_passes_its_tests(tmp_path):
    result = new_plugin("format", "mine", "--from-model", model_folder(tmp_path, template=THINKING))
    assert "Envelope()" in result.stdout
    assert "the installed format 'hermes' reads this model too" in result.stderr
    assert_passes_its_tests("tabby-format-mine", "-k", "detected or steals or writes")


def test_a_proposal_of_a_new_format_needs_no_note(tmp_path):
    result = new_plugin("format", "mine", "--from-model", model_folder(tmp_path, template=templates.TAGGED))
    assert (result.exit_code, result.stderr) == (0, "")


def test_a_name_that_is_taken_is_noted():
    assert "an installed plugin has the name 'qwen3'" in new_plugin("format", "qwen3").stderr


def test_an_existing_folder_is_left_as_it_is():
    Path("tabby-format-mine").mkdir()
    Path("tabby-format-mine/README.md").write_text("Mine.")
    assert "exists already" in str(new_plugin("format", "mine").exception)
    assert [file.read_text() for file in Path("tabby-format-mine").iterdir()] == ["Mine."]


@pytest.mark.parametrize("name", ["", "../up", "a b", 'a"b', "end-", "naïve"])
def test_a_name_that_no_package_can_have_is_refused(name):
    assert "cannot name a plugin" in str(new_plugin("format", name).exception)
    assert not list(Path().iterdir())


def test_nothing_is_written_when_there_is_no_proposal(tmp_path):
    folder = model_folder(tmp_path, template=PLAIN)
    assert "neither prints past calls" in str(new_plugin("format", "mine", "--from-model", folder).exception)
    assert "derives only formats" in new_plugin("search", "mine", "--from-model", folder).stderr
    assert list(tmp_path.iterdir()) == [folder]

"""Runs the examples in the docs, as a reader would, against one server with Granite's real weights.

Each page's blocks run in order, in a folder of their own that has the server's api_tokens.yml. A block is one of these:

- `sh` or `python`, which must succeed and print what the `json` or `text` block after it shows;
- `yaml`, which must load as a config without a warning;
- a file, if the paragraph before it ends with "Save this as `FILE`:";
- marked with `<!-- not run: REASON -->` on the line above it, in which case only its syntax is checked.
"""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from ruamel.yaml import YAML

from tabby_core.config.entries import build
from tabby_core.config.layers import Configuration
from tabby_core.config.settings import ModelSettings
from tabby_core.models.presets import configured_preset
from tests.support.doc_examples import Example, examples_in, is_shown_by
from tests.support.files import ROOT
from tests.support.inspection import installed_plugins

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The commands on these pages need other hardware or programs, or take minutes, so only their configs are checked.
CONFIGS_ONLY = ("docs/backends/*", "docs/limits.md", "docs/performance.md")
PAGES_TO_RUN = [page for page in PAGES if not any(map(page.match, CONFIGS_ONLY))]
ADDRESS_IN_DOCS = "http://127.0.0.1:5000"


def name_of(page):
    return str(page.relative_to(ROOT))


def run(example, folder, client):
    """Run a command as the docs assume: with tabby-core on PATH, a server, and its key in KEY."""
    program = ["bash", "-e", "-o", "pipefail"] if example.language == "sh" else [sys.executable]
    command = [*program, "-c", example.text.replace(ADDRESS_IN_DOCS, client.server.url)]
    environment = os.environ | client.environment | {"KEY": client.key}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


def check_syntax(example):
    if example.language == "sh":
        subprocess.run(["bash", "-n", "-c", example.text], check=True)
    elif example.language == "python":
        compile(example.text, "example", "exec")
    elif example.language == "toml":
        tomllib.loads(example.text)
    elif example.language == "yaml":
        YAML(typ="safe").load(example.text)


def save(example, folder):
    file = folder / example.file
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(example.text)


def is_config(example):
    return example.language == "yaml" and not (example.reason_not_run or example.file)


def check_config(file):
    """Read a config as far as that is possible without its models' files."""
    plugins = installed_plugins()
    config = Configuration(plugins, file)
    for model in config.models() or [config.model({})]:
        entries = model.below | model.above
        configured_preset(build(ModelSettings, entries))
        keys = {backend: entries.keys() & backend.settings.__struct_fields__ for backend in plugins.backends.values()}
        fitting = [backend for backend in keys if keys[backend] == set().union(*keys.values())]
        assert fitting, f"no backend takes all the keys of a model in {file.name}"
        build(fitting[0].settings, entries)


@pytest.mark.parametrize("page", PAGES_TO_RUN, ids=name_of)
def test_the_commands_print_what_the_page_shows(page, granite_client, tmp_path):
    shutil.copy(granite_client.server.folder / "api_tokens.yml", tmp_path)
    for example in examples_in(page.read_text()):
        place = f"{name_of(page)}, line {example.line}"
        if example.is_command:
            result = run(example, ROOT if page.name == "CONTRIBUTING.md" else tmp_path, granite_client)
            assert result.returncode == 0, f"{place} failed:\n{result.stdout}{result.stderr}"
            # curl succeeds whatever the server answers, so only a request's output can show that it worked.
            assert example.output or "curl " not in example.text, f"{place}: show the response in a json or text block"
            assert not example.output or is_shown_by(example.output, result.stdout), f"{place} gave:\n{result.stdout}"
        else:
            check_syntax(example)
            if example.file:
                save(example, tmp_path)
            assert example.file or example.reason_not_run or is_config(example), (
                f"{place} cannot run. Make it sh or python, or put <!-- not run: REASON --> on the line above it"
            )


@pytest.mark.parametrize("page", [page for page in PAGES if "```yaml" in page.read_text()], ids=name_of)
def test_the_configs_load_without_a_warning(page, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for example in examples_in(page.read_text()):
        if example.file:
            save(example, tmp_path)
        elif is_config(example):
            file = tmp_path / f"line-{example.line}.yml"
            file.write_text(example.text)
            check_config(file)
    assert not caplog.text


@pytest.mark.parametrize(
    ("language", "shown", "printed", "matches"),
    [
        ("json", '{"id": "call_...", "n": [1]}', '{"id": "call_7", "n": [1], "more": 0}', True),
        ("json", '{"id": "call_..."}', '{"id": "msg_7"}', False),
        ("json", '{"text": "Paris"}', '{"text": "Paris, I think"}', False),
        ("json", '{"n": [1]}', '{"n": [1, 2]}', False),
        ("json", '{"content": null}', '{"error": {}}', False),
        ("text", "a  b\n...\nd", "start\na b\nc\nd\n", True),
        ("text", "a\nd", "a\nc\nd\n", False),
    ],
)
def test_output_that_differs_from_the_page_is_noticed(language, shown, printed, matches):
    assert is_shown_by(Example(1, language, shown), printed) == matches

"""Checks the docs' tables and links against the code. tests/test_doc_examples.py runs their examples."""

import re

import pytest
from msgspec import structs
from ruamel.yaml import YAML

from tabby_core.config import settings
from tabby_core.config.entries import Entry, convert
from tests.support.files import ROOT
from tests.support.inspection import installed_plugins

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read(page):
    return (ROOT / "docs" / page).read_text()


def rows(text):
    """The code spans in each cell of each table row that begins with one."""
    lines = (line.replace("\\|", "\0") for line in text.splitlines() if line.startswith("| `"))
    return [[re.findall("`([^`]+)`", cell.replace("\0", "|")) for cell in line.split("|")[1:-1]] for line in lines]


def test_the_table_of_formats_is_that_of_the_installed_plugins():
    _header, *table = rows(read("formats.md").partition("## Bundled formats")[2].partition("\n## ")[0])
    documented = {name: (tuple(aliases), tuple(tags) or None) for (name,), aliases, tags, _ in table}
    assert documented == {
        name: (format_.aliases, format_.reasoning) for name, format_ in installed_plugins().formats.items()
    }


def test_the_core_s_keys_are_all_documented_with_their_defaults():
    shapes = (settings.Network, settings.Logging, settings.Limits, settings.LoadingSettings, settings.ModelSettings)
    shapes += (settings.PluginSettings,)
    fields = {
        field.name: (field.type, getattr(shape(), field.name)) for shape in shapes for field in structs.fields(shape)
    }
    documented = {row[0][0]: row[1] for row in rows(read("configuration.md") + read("limits.md"))}
    assert documented.keys() == fields.keys()
    for key, (type_, default) in fields.items():
        shown = [convert(key, Entry(YAML(typ="safe").load(text), "the docs"), type_) for text in documented[key]]
        assert shown == ([] if default in (None, "") else [default]), key


def test_the_keys_of_backends_and_plugins_are_all_documented():
    plugins = installed_plugins()
    pages = {backend.settings: f"backends/{name}.md" for name, backend in plugins.backends.items()}
    homes = {"code_completion": "apis/code-completion.md", "code_search": "code-search.md"}
    homes |= {"response_store": "apis/responses.md"}
    pages |= {shape: homes[name] for name, shape in plugins.sections.items()}
    for shape, page in pages.items():
        text = read(page) + (read("backends/step-loop.md") if "(step-loop.md" in read(page) else "")
        text += "".join(re.findall("Every backend also takes.*?\n\n", read("configuration.md"), re.DOTALL))
        assert [key for key in shape.__struct_fields__ if not re.search(rf"[`.]{key}`", text)] == [], page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub("(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall("(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]


def test_the_architecture_page_names_real_files():
    names = re.findall(r"([\w/]+\.py)\b", read("architecture.md"))
    assert len(names) > 15
    homes = (ROOT / "core/tabby_core", ROOT / "plugins/tabby_plugins")
    assert [name for name in names if not any((home / name).exists() for home in homes)] == []


def test_the_architecture_page_has_every_folder_of_the_core():
    listed = {row[0][0] for row in rows(read("architecture.md").partition("## One request")[0])}
    assert listed == {file.parent.name for file in ROOT.glob("core/tabby_core/*/__init__.py")}


def test_each_page_is_listed_in_a_table_of_contents():
    contents = [ROOT / "README.md", ROOT / "docs/plugins/README.md"]
    listed = {page.parent / path for page in contents for path in re.findall(r"\]\(([^)#]+)\)", page.read_text())}
    assert set(PAGES) - listed == {ROOT / "README.md"}


def test_ci_runs_the_readme_s_test_command():
    assert f"\n{(ROOT / '.ci/run').read_text().splitlines()[-1]}\n" in (ROOT / "README.md").read_text()

"""The errors that a plugin's author sees when an installed plugin has a mistake or clashes with another."""

import json
import sys
import types

import pytest
from click.testing import CliRunner

from tabby_core.api import Call, Envelope, SetupError, ToolFormat, hookimpl
from tabby_core.cli import commands
from tabby_core.plugins import plugin
from tabby_core.plugins.loading import Plugins
from tabby_core.testing import ScriptedBackend

PLUGIN = """
from tabby_core.api import *
FORMAT = ToolFormat({description})
@hookimpl
def {hook}():
    return {returned}
"""
SOUND = '"acme", call=Call("<acme>", Name(), Object())'


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name="acme", description=SOUND, hook="tabby_tool_formats", returned="[FORMAT]", first=""):
        info = tmp_path / "acme_pack-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-pack\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[tabby_core]\n{name} = acme_pack\n")
        (tmp_path / "acme_pack.py").write_text(
            first + PLUGIN.format(description=description, hook=hook, returned=returned)
        )
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("acme_pack", None)


def listed():
    rows = json.loads(CliRunner().invoke(commands, ["plugins", "--json"], catch_exceptions=False).stdout)
    return next(row for row in rows if row["package"] == "acme-pack"), rows


def test_the_list_shows_package_version_and_what_is_provided(install):
    install()
    expected = {"name": "acme", "package": "acme-pack", "version": "1.2", "provides": ["format acme"]}
    row = listed()[0]
    assert row.pop("import_seconds") > 0
    assert row == expected | {"unavailable": None}


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ('call=Call("<a>", Name())', "needs one Object"),
        ('call=Call("<a>", Object())', "needs a Name"),
        ("call=Call(Name(), Object())", "must begin with a marker"),
        ('call=Call("<a>", Envelope()), answer="<b>"', "answer must be"),
        ('call=Call("<a>", Name, Object())', "not a word of the vocabulary"),
        ('call=Call("<a>", Object(), Name())', "only literals may follow"),
        ('call=Call("<a>", Name(), Maybe(Id()), Object())', "must begin with a literal"),
        ('call=("<a>", Name(), Object())', "must be a Call"),
        ('call=Call("<a>", Name(), Parameters("<k>", "<v>"), "</a>")', "an opening and a closing tag"),
        ('call=Call("<a>", Name(), Parameters(("<k>", "</k>"), ("<v>", "</v>")))', "must close the call"),
        ('call=Call(Envelope()), wrapper=Wrapper("<a>", "</a>")', "tuples of literals"),
        ('call=Call("<a>", Envelope()), stop_tokens=("<end>")', "stop_tokens must be a tuple"),
        ('call=Call("<a>", Envelope()), reasoning="<think>"', "an opening and a closing tag"),
    ],
)
def test_a_mistake_in_a_description_fails_at_load(install, caplog, mistake, reason):
    install(description=f'"acme", {mistake}')
    assert "hermes" in Plugins().formats
    assert "acme-pack:acme" in caplog.text
    assert reason in caplog.text
    with pytest.raises(SetupError, match=f"acme-pack:acme.*{reason}"):
        Plugins(["acme"])


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"hook": "tabby_tool_format"}, "tabby_tool_format"),
        ({"returned": "['acme']"}, "instances of ToolFormat"),
        ({"hook": "tabby_config_sections", "returned": "{'acme': dict}"}, "subclasses of msgspec.Struct"),
    ],
)
def test_the_list_says_why_a_plugin_is_unavailable(install, mistake, reason):
    install(**mistake)
    assert reason in listed()[0]["unavailable"]


def other_plugin(format_name, **attributes):
    module = types.ModuleType("other")
    module.tabby_tool_formats = hookimpl(lambda: [ToolFormat(format_name, call=Call("<other>", Envelope()))])
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(("entry_point", "format_name"), [("hermes", "hermes"), ("acme", "granite"), ("acme", "qwen3")])
def test_another_distribution_overrides_a_bundled_format_and_the_log_says_so(install, caplog, entry_point, format_name):
    install(entry_point, SOUND.replace('"acme"', f'"{format_name}"'))
    with caplog.at_level("INFO", "tabby_core"):
        assert Plugins().format(format_name).call.head[0] == "<acme>"
    assert f"The format '{format_name}' of 'acme-pack:{entry_point}' overrides that of 'tabby-core:" in caplog.text
    assert Plugins(["-acme-pack"]).format(format_name).call.head[:1] != ("<acme>",)


def test_another_distribution_overrides_a_bundled_backend():
    theirs = type("Theirs", (ScriptedBackend,), {"name": "remote"})()
    assert Plugins(extra=[theirs]).backend("remote") is theirs


def test_a_plugin_that_gives_way_does_so_to_a_bundled_one_too():
    plugins = Plugins(extra=[other_plugin("hermes", tabby_gives_way=True)])
    assert plugins.format("hermes") is Plugins().format("hermes")


def test_a_clash_of_two_other_distributions_names_both_and_can_be_settled(install):
    install()
    with pytest.raises(SetupError, match="'acme-pack:acme' and 'other' both claim the format 'acme'"):
        Plugins(extra=[other_plugin("acme")])
    assert Plugins(["-acme-pack:acme"], [other_plugin("acme")]).format("acme").call.head[0] == "<other>"


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        ("import sys; sys.exit('set ACME_KEY')", "it called sys.exit('set ACME_KEY')"),
        ("from tabby_core.api import Telepathy", "upgrade tabby-core"),
        ("import tabby_core.telepathy", "upgrade tabby-core"),
    ],
)
def test_a_plugin_that_exits_or_needs_another_release_is_named_and_skipped(install, caplog, first, reason):
    install(first=first)
    assert "hermes" in Plugins().formats
    assert "'acme-pack:acme' failed to load" in caplog.text
    assert reason in caplog.text


def test_a_slow_import_is_named(install, caplog, monkeypatch):
    monkeypatch.setattr(plugin, "SLOW_IMPORT_SECONDS", 0.01)
    install(first="import time; time.sleep(0.02)")
    CliRunner().invoke(commands, ["--help"])
    assert "Plugin 'acme-pack:acme' took" in caplog.text


def test_a_plugin_that_is_left_out_is_never_imported(install):
    install()
    with pytest.raises(SetupError, match=r"unknown backend 'nothing'.*leaves out: acme$"):
        Plugins(["-acme"]).backend("nothing")
    assert "acme_pack" not in sys.modules

"""The errors that a plugin's author sees when an installed plugin has a mistake or clashes with another."""

import json
import logging
import sys
import types

import pytest
from click.testing import CliRunner

from tabby_core.api import Call, Envelope, SetupError, ToolFormat, hookimpl
from tabby_core.cli import commands
from tabby_core.plugins.loading import Plugins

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
    def install(name="acme", description=SOUND, hook="tabby_tool_formats", returned="[FORMAT]"):
        info = tmp_path / "acme_pack-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-pack\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[tabby_core]\n{name} = acme_pack\n")
        (tmp_path / "acme_pack.py").write_text(PLUGIN.format(description=description, hook=hook, returned=returned))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("acme_pack", None)
    logging.disable(logging.NOTSET)


def listed():
    rows = json.loads(CliRunner().invoke(commands, ["plugins", "--json"], catch_exceptions=False).stdout)
    return next(row for row in rows if row["package"] == "acme-pack"), rows


def test_the_list_shows_package_version_and_what_is_provided(install):
    install()
    expected = {"name": "acme", "package": "acme-pack", "version": "1.2", "provides": ["format acme"]}
    assert listed()[0] == expected | {"unavailable": None}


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
    [({"hook": "tabby_tool_format"}, "tabby_tool_format"), ({"returned": "['acme']"}, "instances of ToolFormat")],
)
def test_the_list_says_why_a_plugin_is_unavailable(install, mistake, reason):
    install(**mistake)
    assert reason in listed()[0]["unavailable"]


@pytest.mark.parametrize(("entry_point", "format_name"), [("hermes", "hermes"), ("acme", "hermes"), ("acme", "qwen3")])
def test_a_clash_names_both_and_can_be_settled(install, entry_point, format_name):
    install(entry_point, SOUND.replace('"acme"', f'"{format_name}"'))
    with pytest.raises(SetupError) as clash:
        Plugins()
    assert all(owner in str(clash.value) for owner in ("tabby-core:hermes", f"acme-pack:{entry_point}"))
    assert Plugins([f"acme-pack:{entry_point}"]).format(format_name).call.head[0] == "<acme>"
    assert any("both claim" in (row["unavailable"] or "") for row in listed()[1])


def test_a_third_partys_format_keeps_a_name_that_was_bundled_later():
    theirs = ToolFormat("granite", call=Call("<theirs>", Envelope()))
    module = types.ModuleType("granite")
    module.tabby_tool_formats = hookimpl(lambda: [theirs])
    assert Plugins().format("granite") is not theirs
    assert Plugins(extra=[module]).format("granite") is theirs

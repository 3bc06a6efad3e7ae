"""Named keys, and `tabby-core keys`."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from tabby_core.api import SetupError
from tabby_core.cli import commands
from tabby_core.http.keys import editing as key_editing
from tabby_core.http.keys.file import read_keys
from tabby_core.runtime.request_context import KeyLimits
from tests.support.client import served

FILE = Path("api_tokens.yml")
LAYOUTS = {
    "scalars": "# head\napi_key: 0123  # laptop\n# between\nadmin_key: root\n# foot\n",
    "flow": "# head\napi_key: [0123, 1e10]  # laptop\n# between\nadmin_key: root\n# foot\n",
    "block": "# head\napi_key:\n  # laptop\n  - 1e10\n  - 0123\n\n# between\nadmin_key: root\n# foot\n",
    "one item": "# head\napi_key:  # laptop\n- '0123'\n# between\nadmin_key:\n- root\n# foot",
    "windows": "\ufeff# head\r\nAPI_Key: 0123 # laptop\r\n# between\r\nAdmin_Key: root\r\n# foot\r\n",
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keys(*arguments):
    return CliRunner().invoke(commands, ["keys", *arguments], catch_exceptions=False).stdout.strip()


def held():
    return {(key.secret, key.access, key.name) for key in read_keys(FILE)}


def test_the_first_version_of_the_file_opens_and_is_left_as_it_is():
    FILE.write_text(text := "api_key: kaaaa\nadmin_key: kbbbb\n")
    with served({"network": {"disable_auth": False}}, only=[]) as client:
        assert client.get("/v1/models", headers={"x-api-key": "kaaaa"}).status_code == 200
    assert held() == {("kaaaa", "user", ""), ("kbbbb", "admin", "")}
    assert len(keys("list").splitlines()) == 3
    assert FILE.read_text() == text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_edits_keep_the_other_keys_and_the_comments(layout):
    FILE.write_bytes(LAYOUTS[layout].encode())
    before = held()
    ann, boss, seven = keys("add", "ann"), keys("add", "--admin", "boss"), keys("add", "007")
    assert held() == before | {(ann, "user", "ann"), (boss, "admin", "boss"), (seven, "user", "007")}
    assert FILE.read_text().index(ann) < FILE.read_text().index("# between")
    for name in ("Ann", "boss", "007"):
        keys("revoke", name)
    assert held() == before
    for row in json.loads(keys("list", "--json")):
        keys("revoke", row["id"])
    assert held() == set()
    assert [word for word in ("head", "laptop", "between", "foot") if f"# {word}" not in FILE.read_text()] == []
    assert (keys("add", "again"), "user", "again") in held()
    assert stat.S_IMODE(FILE.stat().st_mode) == 0o600
    assert list(Path().iterdir()) == [FILE]


def test_a_reader_of_the_first_version_finds_the_same_keys():
    ann = keys("add", "ann")
    keys("add", "--admin", "boss")
    keys("revoke", "boss")
    document = YAML(typ="safe").load(FILE)
    assert (document["api_key"][1], type(document["admin_key"]), document["format_version"]) == (ann, str, 2)


def limits():
    return {key.name: key.limits for key in read_keys(FILE) if key.limits != KeyLimits()}


def test_the_second_version_of_the_file_opens_whole():
    FILE.write_text("api_key: [ka, kb]\nadmin_key: kc\nformat_version: 2\nkey_names:\n  ann: kb\n")
    assert (held(), limits()) == ({("ka", "user", ""), ("kb", "user", "ann"), ("kc", "admin", "")}, {})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_limits_are_set_replaced_and_revoked_with_their_key(layout):
    FILE.write_bytes(LAYOUTS[layout].encode())
    keys("add", "Ann", "--max-requests", "2", "--model", "small", "--model", "1.5")
    keys("add", "007")
    keys("limit", "007", "--max-requests", "9")
    assert limits() == {"Ann": KeyLimits(2, ("small", "1.5")), "007": KeyLimits(9)}
    assert YAML(typ="safe").load(FILE)["format_version"] == 3
    assert "at most 2 requests at once; only the models: small, 1.5" in keys("list")
    assert {"max_requests": 9}.items() <= json.loads(keys("list", "--json"))[-2].items()
    keys("limit", "ann", "--model", "large")
    keys("revoke", "007")
    keys("add", "007")
    assert limits() == {"Ann": KeyLimits(None, ("large",))}
    keys("limit", "ANN")
    assert limits() == {}
    assert YAML(typ="safe").load(FILE)["format_version"] == 2
    assert [word for word in ("head", "laptop", "between", "foot") if f"# {word}" not in FILE.read_text()] == []


@pytest.mark.parametrize("version", ["", "format_version: 2\n"], ids=["no version", "version 2"])
@pytest.mark.parametrize(
    "edit", ["add cat", "add cat --max-requests 1", "limit bob --model small", "limit bob", "revoke bob"]
)
def test_any_edit_of_a_file_with_limits_writes_the_third_version(version, edit):
    FILE.write_text(
        "api_key: [ka, kb]\nkey_names: {ann: ka, bob: kb}\nkey_limits:\n  ann: {max_requests: 3}\n" + version
    )
    keys(*edit.split())
    assert YAML(typ="safe").load(FILE)["format_version"] == 3
    assert limits()["ann"] == KeyLimits(3)


def test_limits_in_block_style_can_be_edited_and_those_of_no_key_are_reported(caplog):
    own = "  ann:\n    max_requests: 3\n    models:\n      - small\n  bob:\n    models: large\n"
    FILE.write_text(f"api_key: ka\nkey_names: {{ann: ka}}\nkey_limits:\n{own}")
    assert limits() == {"ann": KeyLimits(3, ("small",))}
    assert "1 of the names in key_limits are not in key_names" in caplog.text
    keys("limit", "ann")
    assert (limits(), "bob" in FILE.read_text()) == ({}, True)


def test_the_list_shows_no_whole_key():
    FILE.write_text("api_key: short\nadmin_key: also-quite-short\n")
    ann = keys("add", "ann")
    for shown in (keys("list"), keys("list", "--json")):
        assert "ann" in shown
        assert f"{ann[:5]}..." in shown
        assert "short" not in shown
        assert "also" not in shown
        assert ann[:6] not in shown


def test_a_running_server_follows_even_when_the_last_key_goes():
    FILE.write_text("api_key: first\n")
    with served({"network": {"disable_auth": False}}, only=[]) as client:

        def statuses():
            return [client.get("/v1/models", headers={"x-api-key": key}).status_code for key in ("first", ann, "")]

        ann = keys("add", "ann")
        assert statuses() == [200, 200, 401]
        keys("revoke", "first")
        assert statuses() == [401, 200, 401]
        keys("revoke", "ann")
        assert statuses() == [401, 401, 401]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("api_key: a\nkey_names: {ann: a}", ["add", "ANN"], "named 'ANN' already"),
        ("api_key: a", ["add", "two\nlines"], "cannot be a key's name"),
        ("api_key: a", ["revoke", "secret"], "no key with that name or id"),
        ("api_key: a\nformat_version: 4", ["add", "ann"], "line 2: this file is from a newer"),
        ("api_key: a\nkey_names: [secret]", ["list"], "line 2: key_names takes"),
        ("api_key: a\nkey_limits: [secret]", ["list"], "line 2: key_limits takes"),
        ("api_key: a\nkey_limits: {ann: {model: [b]}}", ["list"], "line 2: key_limits takes"),
        ("api_key: a\nkey_limits: {ann: {max_requests: 0}}", ["list"], "line 2: max_requests cannot be"),
        ("api_key: a", ["limit", "secret"], "no key with that name"),
        ("api_key: [", ["add", "ann"], "not valid YAML"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(text, arguments, message):
    FILE.write_text(text)
    with pytest.raises(SetupError, match=message) as raised:
        keys(*arguments)
    assert "secret" not in str(raised.value)
    assert (FILE.read_text(), list(Path().iterdir())) == (text, [FILE])


def test_edits_at_the_same_time_lose_nothing_and_a_link_stays_a_link():
    Path("real.yml").write_text("api_key: a\n")
    FILE.symlink_to("real.yml")
    with ThreadPoolExecutor(4) as pool:
        added = list(pool.map(lambda name: key_editing.add_key(FILE, name), "wxyz"))
    assert set(added) < set(read_keys(FILE))
    assert FILE.is_symlink()


def test_a_lock_that_was_left_behind_is_named(monkeypatch):
    monkeypatch.setattr(key_editing, "_SECONDS_FOR_LOCK", 0.05)
    FILE.write_text("api_key: a\n")
    Path("api_tokens.yml.lock").touch()
    with pytest.raises(SetupError, match=r"api_tokens\.yml\.lock exists"):
        keys("add", "ann")

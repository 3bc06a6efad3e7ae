"""How the store treats its file: its size, its age, its owners and its faults."""

import asyncio
import resource
import secrets
import shutil
import sqlite3
import stat
import time
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from ruamel.yaml import YAML

from tabby_core.api import ApiError
from tabby_plugins.responses import records
from tabby_plugins.responses.settings import StoreSettings
from tabby_plugins.responses.store import ResponseStore
from tests.support.files import ROOT
from tests.support.models import model_folder
from tests.support.process import serve_process
from tests.support.scripted_server import SCRIPTED_SERVER
from tests.support.sdks import named_events, scripted_stage
from tests.support.waiting import wait_until

DAY = 24 * 60 * 60
INSTRUCTIONS = secrets.token_hex(10_000)


def open_store(data_dir, **settings):
    return ResponseStore(SimpleNamespace(data_dir=data_dir, section=lambda _: StoreSettings(**settings)))


def said(text):
    return {"role": "user", "content": text}


def save(store, history, owner="ann"):
    """Store a response to this history, and return it."""
    output = [{"id": f"msg_{secrets.token_hex(16)}", "role": "assistant", "content": secrets.token_hex(100)}]
    response = {"id": f"resp_{secrets.token_hex(16)}", "output": output, "instructions": INSTRUCTIONS}
    response |= {"tools": [{"description": INSTRUCTIONS}], "text": {}}
    assert store.save(owner, history, response).result()
    return response


def contents(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def pass_days(monkeypatch, days):
    monkeypatch.setattr(records, "time", SimpleNamespace(time=lambda: time.time() + days * DAY))


@pytest.mark.parametrize("sends", ["its id", "the history"])
async def test_200_turns_take_linear_space(tmp_path, sends):
    store, history, sizes = open_store(tmp_path), [], []
    for _ in range(2):
        async with store.lifespan():
            for _ in range(100):
                history = [*history, said(secrets.token_hex(100))]
                response = save(store, history)
                if sends == "its id":
                    history = (await store.response("ann", response["id"])).input
                history = [*history, *response["output"]]
        sizes.append(len(contents(tmp_path)))
    assert sizes[1] < 2 * sizes[0]
    assert sizes[1] < 200 * 3000  # a turn has 400 bytes of new text, and repeats 40,000 of instructions and tools


async def test_owners_share_nothing(tmp_path):
    store = open_store(tmp_path)
    async with store.lifespan():
        anns, bobs = (save(store, [said("Hi") | {"id": owner}], owner) for owner in ("ann", "bob"))
        assert await store.response("bob", anns["id"]) is None
        assert await store.items("bob", ["ann", anns["output"][0]["id"]]) == [None, None]
        assert not await store.delete("bob", anns["id"])
        assert await store.delete("bob", bobs["id"])
        assert (await store.response("ann", anns["id"])).response == anns


async def test_deleted_text_leaves_the_files_once_no_later_turn_needs_it(tmp_path):
    store = open_store(tmp_path)
    async with store.lifespan():
        other = save(store, [said("Another conversation")])
        history = [said("A short secret"), said("A long secret" * 5000)]
        first = save(store, history)
        second = save(store, [*history, *first["output"], said("A later secret")])
        await store.delete("ann", first["id"])
        assert len((await store.response("ann", second["id"])).input) == 4
        await store.delete("ann", second["id"])
        assert b"secret" not in contents(tmp_path)
        assert b"Another conversation" in contents(tmp_path)
        await store.delete("ann", other["id"])
        assert INSTRUCTIONS[5000:5050].encode() not in contents(tmp_path)


async def test_a_response_expires_but_a_later_turn_keeps_its_history(tmp_path, monkeypatch):
    store = open_store(tmp_path, max_age_days=2)
    async with store.lifespan():
        alone, first = save(store, [said("A secret")]), save(store, [said("First")])
        pass_days(monkeypatch, 1.5)
        second = save(store, [said("First"), *first["output"], said("Second")])
        pass_days(monkeypatch, 2.5)
        assert await store.response("ann", first["id"]) is None
        assert await store.items("ann", [alone["output"][0]["id"]]) == [None]
        assert (await store.response("ann", second["id"])).input[1] == first["output"][0]
        assert b"A secret" not in contents(tmp_path)


async def test_expired_text_is_deleted_without_a_request(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    async with store.lifespan():
        save(store, [said("A secret")])
    pass_days(monkeypatch, 31)
    async with store.lifespan():
        await asyncio.to_thread(wait_until, lambda: b"A secret" not in contents(tmp_path))


async def test_the_oldest_responses_make_room(tmp_path):
    store = open_store(tmp_path, max_megabytes=0.5)
    async with store.lifespan():
        responses = [save(store, [said(secrets.token_hex(20_000))]) for _ in range(30)]
        too_large = responses[0] | {"id": "resp_large"}
        assert not store.save("ann", [said("x" * 2**19)], too_large).result()
        kept = [bool(await store.response("ann", response["id"])) for response in responses]
        assert kept == sorted(kept)
        assert 5 < sum(kept) < 13
        assert len(contents(tmp_path)) < 2**19 + 2**17  # the empty tables and the -shm file take the rest


async def test_a_key_makes_room_only_among_its_own_responses(tmp_path):
    store = open_store(tmp_path, max_megabytes=0.5)
    async with store.lifespan():
        anns = [save(store, [said(secrets.token_hex(20_000))]) for _ in range(8)]
        bobs = [save(store, [said(secrets.token_hex(100_000))], "bob") for _ in range(8)]
        assert all([await store.response("ann", response["id"]) for response in anns])
        assert [bool(await store.response("bob", response["id"])) for response in bobs] == [False] * 6 + [True] * 2


async def test_a_history_of_tiny_items_that_cannot_fit_deletes_nothing(tmp_path):
    store = open_store(tmp_path, max_megabytes=0.5)
    async with store.lifespan():
        before = save(store, [said("Hi")])
        assert not store.save("ann", [said(str(n)) for n in range(2000)], before | {"id": "resp_many"}).result()
        assert await store.response("ann", before["id"])


async def test_the_count_of_a_key_s_space_survives_an_upgrade_and_returns_to_nothing(tmp_path):
    def counts(script=""):
        with closing(sqlite3.connect(tmp_path / "responses/responses.sqlite")) as connection:
            found = connection.execute("SELECT * FROM owners").fetchall()
            connection.executescript(script)
            return found

    store, history = open_store(tmp_path), [said("Hi")]
    async with store.lifespan():
        first, bobs = save(store, history), save(store, history, "bob")
        second = save(store, [*history, *first["output"], said("More")])
    counted = counts("DELETE FROM owners; PRAGMA user_version = 1")
    async with store.lifespan():
        assert await store.response("ann", first["id"])
        assert (len(counted), counts()) == (2, counted)
        for owner, response in (("ann", first), ("ann", second), ("bob", bobs)):
            assert await store.delete(owner, response["id"])
    assert counts() == []


async def test_only_the_owner_can_read_the_files_and_they_may_be_deleted_at_any_time(tmp_path):
    store = open_store(tmp_path)
    async with store.lifespan():
        before = save(store, [said("Hi")])
        shutil.rmtree(tmp_path / "responses")
        assert await store.response("ann", before["id"]) is None
        save(store, [said("Hi")])
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*")}
    assert modes == {"responses": 0o700} | {f"responses.sqlite{end}": 0o600 for end in ("", "-wal", "-shm")}


async def test_a_file_of_format_1_opens(tmp_path):
    (tmp_path / "responses").mkdir()
    with closing(sqlite3.connect(tmp_path / "responses/responses.sqlite")) as connection:
        connection.executescript((ROOT / "tests/plugins/responses/format_1.sql").read_text())
    store = open_store(tmp_path, max_age_days=1e6)
    async with store.lifespan():
        save(store, [said("A later one")])
        stored = await store.response("ann", "resp_1")
    assert ([item["content"] for item in stored.input], stored.response["instructions"]) == (["Hi"], "Be brief.")
    assert stored.response["output"] == [{"id": "msg_1", "role": "assistant", "content": "Yes."}]


@pytest.mark.parametrize(("fault", "reason"), [("newer", "a newer tabby-core wrote it"), ("damaged", "not a database")])
async def test_a_file_that_cannot_be_read_is_refused_and_left_alone(tmp_path, caplog, fault, reason):
    file = tmp_path / "responses/responses.sqlite"
    file.parent.mkdir()
    if fault == "newer":
        with closing(sqlite3.connect(file)) as connection:
            connection.execute("PRAGMA user_version = 3")
    else:
        file.write_text("Not what it seems. " * 100)
    before, store = file.read_bytes(), open_store(tmp_path)
    async with store.lifespan():
        assert not store.save("ann", [], {"id": "resp_1", "output": []}).result()
        with pytest.raises(ApiError, match=reason):
            await store.response("ann", "resp_1")
    assert file.read_bytes() == before
    assert caplog.text.count(reason) == 1


def test_nothing_is_created_until_a_response_is_stored_and_a_bad_folder_breaks_no_request(tmp_path):
    data = tmp_path / "data"
    with scripted_stage(tmp_path, data_dir=data) as stage:
        stage.openai.responses.create(input="Hi", store=False)
        assert stage.http.get("/v1/responses/resp_1").status_code == 404
        assert not data.exists()
        data.write_text("A file cannot hold a folder, even for root.")
        whole = stage.http.post("/v1/responses", json={"input": "Hi"}).json()
        streamed = named_events(stage.http.post("/v1/responses", json={"input": "Hi", "stream": True}))[-1]["response"]
        assert [(one["status"], one["store"]) for one in (whole, streamed)] == [("completed", False)] * 2


def test_the_operator_can_turn_storing_off(tmp_path):
    with scripted_stage(tmp_path, data_dir=tmp_path / "data", response_store={"enabled": False}) as stage:
        response = stage.http.post("/v1/responses", json={"input": "Hi", "store": True}).json()
        refused = stage.http.post("/v1/responses", json={"input": "Hi", "previous_response_id": response["id"]})
    assert (response["store"], refused.status_code) == (False, 400)
    assert "response_store.enabled" in refused.text
    assert not (tmp_path / "data").exists()


def test_a_key_s_responses_survive_a_full_disk_and_a_kill(tmp_path, monkeypatch):
    config = {"model": {"model_name": model_folder(tmp_path), "backend": "scripted"}, "data_dir": tmp_path / "data"}
    config["network"] = {"disable_auth": False}
    with serve_process(config, program=SCRIPTED_SERVER) as server:
        shutil.copy(server.folder / "api_tokens.yml", tmp_path)
        keys = YAML(typ="safe").load(server.folder / "api_tokens.yml")
        mine, other = ({"x-api-key": keys[name]} for name in ("api_key", "admin_key"))

        def create(text):
            return httpx.post(f"{server.url}/v1/responses", json={"input": text}, headers=mine, timeout=60).json()

        before = create("Hi")
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
        too_large, after = create("word " * 100_000), create("Hi")
        assert (too_large["status"], too_large["store"]) == ("completed", False)
    assert keys["api_key"].encode() not in contents(tmp_path / "data")
    monkeypatch.chdir(tmp_path)  # the next server finds the keys here
    with scripted_stage(tmp_path / "again", data_dir=tmp_path / "data", network=config["network"]) as stage:
        for response in (before, after):
            assert stage.http.get(f"/v1/responses/{response['id']}", headers=mine).json() == response
            assert stage.http.get(f"/v1/responses/{response['id']}", headers=other).status_code == 404


@pytest.mark.parametrize("is_open", [True, False])
def test_on_a_full_disk_a_response_can_be_read_and_continued(tmp_path, is_open):
    config = {"model": {"model_name": model_folder(tmp_path), "backend": "scripted"}, "data_dir": tmp_path / "data"}
    with serve_process(config, program=SCRIPTED_SERVER) as server, httpx.Client(base_url=server.url) as http:
        stored = http.post("/v1/responses", json={"input": "Hi"}).json()
        if not is_open:  # after a clean stop there is no log, and making one needs space
            (tmp_path / "copy").mkdir()
            with closing(sqlite3.connect(tmp_path / "data/responses/responses.sqlite")) as connection:
                connection.execute("VACUUM INTO ?", (str(tmp_path / "copy/responses.sqlite"),))
            shutil.rmtree(tmp_path / "data/responses")
            assert http.get(f"/v1/responses/{stored['id']}").status_code == 404
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        if not is_open:
            (tmp_path / "copy").rename(tmp_path / "data/responses")
        assert http.post("/v1/responses", json={"input": "More"}).json()["store"] is False
        assert http.get(f"/v1/responses/{stored['id']}").json() == stored
        reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
        for body in ({"input": "More", "previous_response_id": stored["id"]}, {"input": [reference, said("More")]}):
            assert http.post("/v1/responses", json=body).json()["status"] == "completed"
        assert http.delete(f"/v1/responses/{stored['id']}").status_code == 503
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert http.delete(f"/v1/responses/{stored['id']}").status_code == 200

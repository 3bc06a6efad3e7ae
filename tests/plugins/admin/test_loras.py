"""Tests TabbyAPI's `lora:` section and routes. Each backend's own tests show that an adapter changes the output."""

import pytest

from tabby_core.api import SetupError
from tests.plugins.admin.support import USER, job_for, names_in, refusal, warnings_in
from tests.support.stores import add_to_ollama, gguf_head, scratch_home


@pytest.fixture(autouse=True)
def adapters(home):
    for name in ("style", "facts", "broken", ".hidden"):
        (home / "loras" / name).mkdir(parents=True)
    (home / "loras" / "small.gguf").write_bytes(b"GGUF")


def scalings(client, **options):
    return {card["id"]: card["scaling"] for card in client.get("/v1/lora", **options).json()["data"]}


def load(client, *loras):
    return client.post("/v1/lora/load", json={"loras": list(loras), "skip_queue": False})


def test_the_config_s_adapters_load_with_the_model(start, backend, caplog):
    loras = [{"name": "style", "scaling": "0.5"}, {"name": "facts", "scaling": None}, {"name": None}]
    admin = start({"lora": {"lora_dir": "loras", "loras": loras}})
    assert backend.adapters == scalings(admin, headers=USER) == {"style": 0.5, "facts": 1}
    assert not warnings_in(caplog)


def test_an_adapter_in_the_config_that_does_not_exist_stops_the_server(start, backend):
    with pytest.raises(SetupError, match=r"line \d+: there is no adapter 'stile' in loras; did you mean 'style'"):
        start(loras=["stile"])
    assert not backend.loads


def test_an_adapter_in_a_subfolder_stays_when_another_is_added(start, home):
    (home / "loras/team/x").mkdir(parents=True)
    admin = start(loras=["team/x"])
    assert load(admin, {"name": "style"}).json()["success"] == ["style"]
    assert scalings(admin) == {"team/x": 1, "style": 1}


def test_adapters_are_added_rescaled_and_dropped(admin, backend):
    reply = load(admin, {"name": "style"}, {"name": "absent"}, {"name": "../outside"}).json()
    assert reply == {"success": ["style"], "failure": ["absent", "../outside"]}
    load(admin, {"name": "small.gguf", "scaling": -1}, {"name": "style", "scaling": 0})
    assert backend.adapters == scalings(admin) == {"style": 0, "small.gguf": -1}
    assert admin.post("/v1/lora/unload").status_code == 200
    assert backend.adapters == scalings(admin) == {}
    loads = len(backend.loads)
    admin.post("/v1/lora/unload")
    assert len(backend.loads) == loads


def test_a_model_may_have_a_folder_of_its_own(start, backend, home):
    (home / "own/special").mkdir(parents=True)
    admin = start({"models": [{"model_name": "Alpha"}, {"model_name": "Beta", "lora_dir": "own"}]})
    assert names_in(admin.get("/v1/loras?model=Beta")) == ["special"]
    assert admin.post("/v1/lora/load", json={"model": "Beta", "loras": [{"name": "special"}]}).json()["failure"] == []
    assert (scalings(admin), scalings(admin, params={"model": "Beta"})) == ({}, {"special": 1})


def test_a_model_that_is_not_in_memory_lists_its_own_folder(start, backend, home):
    (home / "own/special").mkdir(parents=True)
    admin = start({"models": [{"model_name": "Alpha", "lora_dir": "own", "load_on_start": False}, "Beta"]})
    assert [names_in(admin.get(path)) for path in ("/v1/loras", "/v1/loras?model=Alpha")] == [["special"]] * 2
    assert len(backend.loads) == 1


def test_an_embedding_model_takes_no_adapter(start):
    status, message = refusal(load(start(task="embed"), {"name": "style"}))
    assert (status, "only a language model" in message) == (400, True)


@pytest.mark.parametrize("is_listed", [False, True])
def test_an_embedding_model_with_adapters_of_its_own_does_not_load(start, is_listed):
    keys = {"model_name": "Alpha", "task": "embed", "loras": ["style"]}
    with pytest.raises(SetupError, match="only a language model takes LoRA"):
        start({"models": [keys]}) if is_listed else start(**keys)


def test_the_default_adapters_pass_an_embedding_model_by(start):
    admin = start({"models": ["Alpha", {"model_name": "Beta", "task": "embed"}]}, loras=["style"])
    assert [scalings(admin, params={"model": name}) for name in ("Alpha", "Beta")] == [{"style": 1}, {}]


def test_the_adapter_of_a_model_of_ollama_s_stays_beside_others(start, backend, home, monkeypatch):
    add_to_ollama(scratch_home(home, monkeypatch) / ".ollama/models", "oak/1", model=gguf_head(), adapter=b"GGUF own")
    backend.weights = lambda source: list(source.files)
    admin = start(model_name="oak:1")
    own = dict(backend.adapters)
    assert len(own) == 1
    assert load(admin, {"name": "style"}).json()["success"] == ["style"]
    assert backend.adapters == own | {"style": 1}
    assert admin.post("/v1/lora/unload").status_code == 200
    assert backend.adapters == own


def test_only_the_admin_sees_the_folder(admin):
    load(admin, {"name": "facts"})
    assert names_in(admin.get("/v1/loras")) == ["broken", "facts", "small.gguf", "style"]
    assert names_in(admin.get("/v1/lora/list", headers=USER)) == ["facts"]


def test_a_change_keeps_the_load_s_settings_and_the_preset(admin, backend):
    admin.post("/v1/model/load", json={"model_name": "Alpha", "max_seq_len": 512})
    admin.post("/v1/sampling/override/switch", json={"overrides": {"top_k": {"override": 7}}})
    load(admin, {"name": "style"})
    assert (backend.loads[-1].max_seq_len, job_for(admin, backend).sampling.top_k) == (512, 7)


@pytest.mark.parametrize("limit", [None, 1])
def test_an_adapter_that_fails_leaves_the_model_as_it_was(start, backend, limit):
    admin = start(max_loaded_models=limit)
    load(admin, {"name": "style"})
    assert refusal(load(admin, {"name": "broken"})) == (400, "the adapter 'broken' fits no layer")
    assert scalings(admin) == {"style": 1}
    assert job_for(admin, backend)


def test_a_backend_without_adapters_says_so(start, backend):
    backend.takes_adapters = False
    with pytest.raises(SetupError, match="the scripted backend has no LoRA, so it cannot apply 'style'"):
        start(loras=["style"])
    admin = start({"models": [{"model_name": "Alpha", "loras": []}]}, loras=["style"])
    assert refusal(load(admin, {"name": "style"})) == (400, "the scripted backend takes no LoRA adapters")


def test_the_lists_answer_while_no_model_is_loaded(admin):
    admin.post("/v1/model/unload")
    assert scalings(admin) == {}
    assert load(admin, {"name": "style"}).status_code == 503


@pytest.mark.parametrize("key", ["inline_model_loading", "use_dummy_models"])
def test_no_adapter_is_listed_before_a_model_is_loaded(start, key):
    admin = start(model_name=None, **{key: True})
    assert scalings(admin) == {}

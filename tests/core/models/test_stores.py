"""The models in `model_dir`, in Ollama's store and in LM Studio's folder: their lists, and their names."""

import json
import os
from pathlib import Path

import httpx
import pytest

from tabby_core.api import SetupError
from tabby_core.config.entries import Entry
from tabby_core.config.layers import Configuration
from tabby_core.models.files import hub
from tabby_core.models.plan import check_entry, finder_for, plan_model
from tabby_core.models.stores.finder import ModelFinder
from tabby_core.testing import ScriptedBackend, serve
from tests.backends.llamacpp.tiny import write_tiny
from tests.support.inspection import installed_plugins
from tests.support.models import PLAIN, model_folder
from tests.support.stores import (
    add_blob,
    add_to_hub,
    add_to_ollama,
    contents,
    gguf_head,
    manifest_of,
    scratch_home,
    write_files,
)

MODEL, PROJECTOR = gguf_head(), gguf_head("clip", "mmproj")
CATALOG_ENTRY = b"""\
model: acme/oak-8b
base:
  - key: fans/oak-8b-gguf
    sources: [{type: huggingface, user: fans, repo: Oak-8B-GGUF}]
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    def no_hub(*_):
        raise OSError("the hub was asked")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "list_revision", no_hub)
    return scratch_home(tmp_path, monkeypatch)


@pytest.fixture
def store(home):
    return home / ".ollama/models"


@pytest.fixture
def studio(home):
    files = ["Oak-8B-GGUF/Oak-8B-Q4_K_M", "Oak-8B-GGUF/Oak-8B-Q8_0", "Elm-GGUF/Elm-Q6_K", "Elm-GGUF/mmproj-F16"]
    write_files(home / ".lmstudio", {"hub/models/acme/oak-8b/model.yaml": CATALOG_ENTRY})
    return write_files(home / ".lmstudio/models/fans", {f"{file}.gguf": MODEL for file in files}).parent


def entry_of(**keys):
    return Configuration(installed_plugins()).model({key: Entry(value, "the test") for key, value in keys.items()})


def listed(**keys):
    return {
        model.name: model.error
        for model in finder_for(entry_of(**keys), installed_plugins()).everywhere(Path("models"))
    }


def located(name, is_whole=lambda _source: False, **keys):
    source = check_entry(entry_of(model_name=name, **keys), installed_plugins()).source(is_whole)
    return source.folder / source.files[0]


def test_a_list_has_each_model_once_and_nothing_else(tmp_path):
    shards = {f"oak-0000{number}-of-00002.gguf": MODEL for number in (1, 2)}
    models = {"elm.gguf": MODEL, "my-elm.gguf": MODEL, "no-suffix": MODEL, "ash/a-Q4_0.gguf": MODEL}
    models |= {"two/t-Q4_K_M.gguf": MODEL, "two/t-Q8_0.gguf": MODEL, "half-00001-of-00002.gguf": MODEL}
    models |= {"split/UD-Q2_K/s-UD-Q2_K.gguf": MODEL, "TabbyML/models.json": b"[]", "TabbyML/Fir/ggml/f.gguf": MODEL}
    others = {"mmproj-elm.gguf": MODEL, "eyes.gguf": PROJECTOR, "style.gguf": gguf_head(kind="adapter")}
    others |= {"fir.gguf.part": MODEL, "._elm.gguf": b"\0", "pointer.gguf": b"version https://git-lfs"}
    others |= {"paper.pdf": bytes(2**21), "notes/a.txt": b"", "ash/eyes.gguf": PROJECTOR, "config.json": b"{}"}
    write_files(tmp_path / "models", shards | models | others)
    model_folder(tmp_path / "models", "weightless")
    assert listed() == {
        "TabbyML/Fir": None,
        "ash": None,
        "elm.gguf": None,
        "half-00001-of-00002.gguf": "half-00002-of-00002.gguf is missing",
        "my-elm.gguf": None,
        "no-suffix": None,
        "oak-00001-of-00002.gguf": None,
        "split": None,
        "two/t-Q4_K_M.gguf": None,
        "two/t-Q8_0.gguf": None,
    }
    assert list(listed(backend="remote", remote_url="http://127.0.0.1:1/v1")) == ["weightless"]


def test_a_folder_is_read_again_only_after_a_change(tmp_path, store):
    folder, asked = write_files(tmp_path / "models", {"a/b/Q4/m.gguf": MODEL, "a/b/config.json": b"{"}), []
    add_to_ollama(store, "oak/1", model=MODEL)
    finder = ModelFinder(lambda source: asked.append(source) or [installed_plugins().backends["llamacpp"]])

    def after(change, place):
        for path in (place, *place.rglob("*")):
            os.utime(path, (1e9, 1e9))
        finder.in_folder(place)
        asked.clear()
        finder.in_folder(place)
        assert not asked
        change()
        return [model.name for model in finder.in_folder(place) if not model.error]

    assert after(lambda: write_files(folder, {"a/b/config.json": b"{}"}), folder) == ["a/b"]
    assert after(lambda: write_files(folder, {"a/b/Q4/n.gguf": MODEL}), folder) == ["a/b/Q4/m.gguf", "a/b/Q4/n.gguf"]
    assert after(lambda: add_to_ollama(store, "oak/2", model=MODEL), store) == ["oak:1", "oak:2"]
    assert after(lambda: add_to_ollama(store, "oak/2", {"layers": []}), store) == ["oak:1"]


@pytest.mark.parametrize(
    ("place", "names"),
    [
        ("oak/8b", ["oak:8b", "OAK:8B", "library/oak:8b", "registry.ollama.ai/library/oak:8b"]),
        ("oak/latest", ["oak:latest", "oak"]),
        ("manifests/registry.ollama.ai/ann/oak/latest", ["ann/oak:latest", "ann/oak"]),
        ("manifests/hf.co/fans/Oak-GGUF/Q4_K_M", ["hf.co/fans/Oak-GGUF:Q4_K_M", "fans/Oak-GGUF:Q4_K_M"]),
        ("manifests-v2/ollama.com/library/oak/8b", ["oak:8b"]),
        ("manifests-v2/box%3A5000/ann/oak/1", ["box:5000/ann/oak:1"]),
    ],
)
def test_ollama_s_models_have_its_names(store, place, names):
    add_to_ollama(store, place, model=MODEL + b"oak", template=b"{{ .Prompt }}")
    add_to_ollama(store, "elm/latest", model=MODEL)
    assert list(listed().keys() - {"elm:latest"}) == names[:1]
    assert {located(name).read_bytes() for name in names} == {MODEL + b"oak"}


def test_of_ollama_s_manifests_the_newer_and_the_one_for_llama_cpp_wins(store):
    runners = {runner: manifest_of(store, model=MODEL + runner.encode()) for runner in ("ollama", "llamacpp")}
    absent = {"runner": "llamacpp", "digest": "sha256:" + "0" * 64}
    by_digest = {"runner": "llamacpp", "digest": add_blob(store, runners["llamacpp"])}
    add_to_ollama(store, "oak/a", model=MODEL)
    for tag, last in (("a", by_digest), ("b", absent)):
        manifest = {"manifests": [runners["ollama"] | {"runner": "ollama"}, last]}
        add_to_ollama(store, f"manifests-v2/ollama.com/library/oak/{tag}", manifest)
    assert [located(name).read_bytes() for name in listed()] == [MODEL + b"llamacpp", MODEL + b"ollama"]


def test_a_model_of_ollama_s_comes_with_its_projector_and_its_adapter(store):
    add_to_ollama(store, "oak/1", model=MODEL, projector=PROJECTOR, adapter=b"GGUF style")
    plugins = installed_plugins()
    plan = plan_model(entry_of(model_name="oak:1", task="generate"), Configuration(plugins))
    assert (plan.source.folder / plan.backend_settings.mmproj).read_bytes() == PROJECTOR
    assert [adapter.path.read_bytes() for adapter in plan.source.adapters] == [b"GGUF style"]


def test_what_is_wrong_with_a_model_of_ollama_s_is_said(store):
    layer = manifest_of(store, model=MODEL)["layers"][0]
    faults = {
        "cloud": ({"layers": None}, "no GGUF file"),
        "gone": ({"layers": [layer | {"digest": "sha256:" + "0" * 64}]}, "ollama pull gone:1"),
        "outside": ({"layers": [layer | {"digest": "../../secret"}]}, "in place of a digest"),
        "split": ({"layers": [layer, layer]}, "several files"),
        "torn": ({"layers": 3}, "is not valid"),
        "unknown": (manifest_of(store, model=b"ggml"), "no backend can load"),
    }
    for name, (manifest, words) in faults.items():
        add_to_ollama(store, f"{name}/1", manifest)
        assert words in listed()[f"{name}:1"]
        with pytest.raises(SetupError, match=words):
            located(f"{name}:1")
    with pytest.raises(SetupError, match=r"no model 'cloud' in .* did you mean 'cloud:1'"):
        located("cloud")


def test_lm_studio_s_models_have_its_names_and_the_hub_s(studio):
    assert list(listed()) == ["fans/Elm-GGUF", *(f"fans/Oak-8B-GGUF/Oak-8B-{q}.gguf" for q in ("Q4_K_M", "Q8_0"))]
    names = {
        "Elm-Q6_K.gguf": ["fans/Elm-GGUF", "fans/Elm-GGUF:Q6_K", "elm", "Elm", "elm@q6_k"],
        "Oak-8B-Q4_K_M.gguf": ["fans/Oak-8B-GGUF", "oak-8b", "acme/oak-8b"],
        "Oak-8B-Q8_0.gguf": ["fans/Oak-8B-GGUF:Q8_0", "oak-8b@q8_0", "acme/oak-8b@q8_0", *list(listed())[2:]],
    }
    for file, spellings in names.items():
        assert {located(name).name for name in spellings} == {file}


def test_a_hub_id_means_the_hub_s_model_unless_a_store_has_just_that(studio, tmp_path):
    remote = {"remote_url": "http://127.0.0.1:1/v1", "backend": "remote"}
    for name, keys in (
        ("fans/Elm-GGUF:Q8_0", {}),
        ("fans/Elm-GGUF@main", {}),
        ("Acme/Oak-8B", {}),
        ("acme/oak-8b", remote),
        ("acme/oak-8b", {"remote_url": remote["remote_url"]}),
        ("acme/oak-8b", {"backend": "transformers"}),
    ):
        with pytest.raises(SetupError, match="the hub was asked"):
            located(name, **keys)
    snapshot = add_to_hub(tmp_path / "hub", "fans/Elm-GGUF", "a", {"Elm-Q2_K.gguf": MODEL}, "main")
    assert located("fans/Elm-GGUF", lambda _source: True).parent == snapshot


def test_a_name_that_two_publishers_share_means_neither(studio):
    write_files(studio, {"others/Elm-GGUF/Elm-Q2_K.gguf": MODEL})
    with pytest.raises(SetupError, match="there is no model 'elm'"):
        located("elm")
    assert located("elm@q2_k").parent.parent.name == "others"


def test_the_stores_are_found_where_their_owners_have_moved_them(home, tmp_path, monkeypatch, caplog):
    add_to_ollama(tmp_path / "service", "ash/1", model=MODEL)
    add_to_ollama(tmp_path / "moved", "oak/1", model=MODEL)
    write_files(tmp_path, {"studio/models/a/b/m.gguf": MODEL, "disk/c/d/m.gguf": MODEL, "disk/c/desktop.ini": b""})
    assert list(listed()) == ["ash:1"]
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "moved"))
    (home / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'studio'}\n")
    assert list(listed()) == ["oak:1", "a/b"]
    (tmp_path / "studio/settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "disk")}))
    assert list(listed()) == ["oak:1", "c/d"]
    (tmp_path / "studio/settings.json").write_text("{")
    assert list(listed()) == ["oak:1"]
    assert "LM Studio's models are left out" in caplog.text


def test_requests_reach_the_models_of_publishers_in_model_dir_and_no_other_store(tmp_path, store):
    add_to_ollama(store, "private/latest", model=MODEL)
    for name in ("Oak-GGUF", "Elm"):
        model_folder(tmp_path / "models/fans", name)
    model = {"backend": "scripted", "inline_model_loading": True}
    with serve({"model": model}, [ScriptedBackend("Hi")], only=["openai"]) as server:

        def names():
            return [card["id"] for card in httpx.get(f"{server.url}/v1/models").json()["data"]]

        def answers(name):
            return httpx.post(f"{server.url}/v1/completions", json={"model": name, "prompt": "a"}).json().get("model")

        assert names() == ["fans/Elm", "fans/Oak-GGUF"]
        asked = ("fans/Elm", "oak", "fans/Oak-GGUF", "fans", "private", "../models/fans/Elm")
        assert list(map(answers, asked)) == ["fans/Elm", "fans/Oak-GGUF", "fans/Oak-GGUF", None, None, None]
        model_folder(tmp_path / "models/fans", "Ash")
        assert "fans/Ash" in names()
        (model_folder(tmp_path / "models", "torn") / "config.json").write_text("{")
        refusal = httpx.post(f"{server.url}/v1/completions", json={"model": "torn", "prompt": "a"})
        assert ("torn" in names(), "config.json is not valid" in refusal.text) == (False, True)


@pytest.mark.llamacpp
def test_both_stores_are_served_by_name_and_stay_as_they_are(home, store, tmp_path):
    weights = write_tiny("llama", tmp_path / "tiny.gguf").read_bytes()
    add_to_ollama(store, "oak/8b", model=weights, system=b"You are an oak.", params={"top_k": 3, "repeat_penalty": 1.5})
    write_files(home, {".lmstudio/models/fans/Elm-GGUF/Elm-F32.gguf": weights})
    write_files(tmp_path, {"templates/plain.jinja": PLAIN.encode()})
    before, keys = contents(home), {"threads": 1, "isolate": False, "prompt_template": "plain"}
    with serve({"model": keys, "models": ["oak:8b", "elm"]}, only=["llamacpp"]) as server:

        def prompt_tokens(model, *system):
            messages = [*({"role": "system", "content": text} for text in system), {"role": "user", "content": "Hi"}]
            body = {"model": model, "messages": messages, "max_tokens": 1}
            return httpx.post(f"{server.url}/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

        assert prompt_tokens("oak:8b") == prompt_tokens("elm", "You are an oak.") > prompt_tokens("elm")
        assert prompt_tokens("oak:8b", "No.") == prompt_tokens("elm", "No.")
        samplers = server.services.registry.find("oak:8b").spec.recommended.overrides
        assert {name: one.override for name, one in samplers.items()} == {"top_k": 3, "repetition_penalty": 1.5}
    assert contents(home) == before

    with serve({"model": keys | {"model_dir": store, "inline_model_loading": True}}, only=["llamacpp"]) as server:
        assert [card["id"] for card in httpx.get(f"{server.url}/v1/models").json()["data"]] == ["oak:8b"]
        assert prompt_tokens("oak:8b")

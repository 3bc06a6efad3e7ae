"""Which model a request reaches: by alias, by glob and by task. Describing a model neither loads nor keeps it."""

import gc

import pytest

from tabby_core.api import Route, SetupError, hookimpl
from tabby_core.models.names import match_name
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.models import model_folder
from tests.support.waiting import wait_until

ALIASES = {"claude-*haiku*": "small", "Claude-*": "large", "llama3:latest": "small", "gpt-?": "gone", "gpt-*": "large"}


class ThreeKinds(ScriptedBackend):
    """A model's folder is named after its task. The kind of one named "remote-embed" shows only once it is loaded."""

    facts_need_weights = True

    def __init__(self):
        super().__init__("Fine.")
        self.loads = []

    def weights(self, source):
        return ["not-downloaded.gguf"] if source.folder.name == "remote-embed" else []

    def task_of(self, source, settings):
        return source.folder.name if source.folder.name in ("embed", "rank") else "generate"

    def load(self, source, facts, settings, progress):
        self.loads.append(source.folder.name)
        engine = super().load(source, facts, settings, progress)
        engine.tasks = frozenset({"embed" if source.folder.name == "remote-embed" else settings.task})

        async def answer(*arguments):
            return [[1.0]]

        engine.embed = engine.rank = answer
        return engine

    @hookimpl
    def tabby_routes(self, services):
        async def use(request):
            name = request.query.get("model", "")
            result = services.embed(["a"], name) if "embed" in request.query else services.rank("a", ["b"], name)
            return (await result).model

        async def describe(request):
            info = await services.models.describe(request.query.get("model", ""), request.query.get("task"))
            return [info.name, info.loaded, info.context_length]

        async def describe_all(request):
            return {info.name: info.loaded for info in await services.models.describe_all()}

        return [Route("GET", "/use", use), Route("GET", "/describe", describe), Route("GET", "/all", describe_all)]


@pytest.fixture
def backend():
    return ThreeKinds()


@pytest.fixture
def serving(tmp_path, backend):
    for name in ("chat", "other", "embed", "rank", "remote-embed"):
        model_folder(tmp_path, name, context_length=1000)

    def serve(models, embeddings=None, **keys):
        model = {"model_dir": tmp_path, "backend": "scripted"} | keys
        extra = {"embedding_model_dir": tmp_path, "embedding_model_name": embeddings}
        return served({"model": model, "models": models, "embeddings": extra}, backend, only=["hermes"])

    return serve


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("claude-haiku-4-5", "small"),
        ("CLAUDE-opus-4-6", "large"),
        ("anthropic/claude-opus-4-6", "large"),
        ("claude-3-haiku:latest", "small"),
        ("claude-own", "claude-own"),
        ("Small:latest", "small"),
        ("llama3", "small"),
        ("gpt-4", "large"),
        ("claude", None),
        ("", None),
        ("claude-" + "x" * 2000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_names_come_before_globs_and_globs_count_in_order(name, model):
    assert match_name(name, ["small", "large", "claude-own"], ALIASES) == model


def test_every_alias_reaches_its_model_even_one_that_is_not_loaded(serving):
    other = {"model_name": "other", "alias": ["gpt-*", "second", "spare"], "load_on_start": False}
    with serving([{"model_name": "chat", "alias": "claude-*"}, other]) as client:
        reached = [client.ask(model=name).json()["model"] for name in ("claude-x", "chat", "gpt-4", "spare")]
        assert reached == ["chat", "chat", "second", "second"]
        assert client.refusal(404, model="llama")["message"].endswith("the models are: chat, second")


def test_two_models_may_share_a_glob_but_no_name(serving):
    with serving([{"model_name": name, "alias": "x-*"} for name in ("chat", "other")]) as client:
        assert client.ask(model="x-1").json()["model"] == "chat"
    twins = [{"model_name": name, "alias": [name, "shared"]} for name in ("chat", "other")]
    with pytest.raises(SetupError, match="two models are named 'shared'"), serving(twins):
        pass


def test_a_request_without_a_name_reaches_the_first_model_with_its_task(serving, backend, caplog):
    caplog.set_level("INFO", "tabby_core")
    with serving(["rank", "embed", "chat"], load_on_start=False, max_loaded_models=1) as client:
        assert client.get("/describe?task=embed").json() == ["embed", False, 1000]
        assert client.ask().json()["model"] == "chat"
        error = client.get("/use?embed&model=rank").json()["error"]
        assert error["message"] == "'rank' is a reranking model, and this request needs an embedding model"
        assert client.refusal(model="embed")["code"] == "wrong_model_kind"
        assert backend.loads == ["chat"]
        assert [client.get(path).json() for path in ("/use?embed", "/use")] == ["embed", "rank"]
    assert "embed: embedding done in " in caplog.text
    assert "rank: ranking done in " in caplog.text


def test_beside_one_model_any_name_reaches_the_model_with_the_task(serving):
    with serving([], "embed", model_name="chat") as client:
        assert client.ask(model="gpt-4").json()["model"] == "chat"
        assert client.get("/use?embed&model=text-embedding-3-small").json() == "embed"


def test_a_model_whose_kind_is_in_weights_that_are_not_downloaded_gets_its_chance(serving):
    with serving(["chat", "remote-embed"], load_on_start=False) as client:
        assert client.get("/describe?task=embed&model=remote-embed").status_code == 200
        assert client.get("/use?embed").json() == "remote-embed"


def test_a_guessed_kind_is_read_again_once_the_weights_are_there(serving, backend, tmp_path):
    weights = tmp_path / "remote-embed/not-downloaded.gguf"
    backend.task_of = lambda source, _settings: "embed" if (source.folder / weights.name).exists() else "generate"
    with serving(["chat", "remote-embed"], load_on_start=False) as client:
        client.get("/all").raise_for_status()
        weights.touch()
        assert client.get("/use?embed&model=remote-embed").json() == "remote-embed"


def test_describing_neither_keeps_a_model_nor_brings_it_back(serving, backend):
    with serving(["chat"], idle_unload_seconds=0.3, max_seq_len=700) as client:
        wait_until(lambda: not (client.get("/describe").json()[1] | client.get("/all").json()["chat"]))
        assert client.get("/describe").json() == ["chat", False, 700]
        assert backend.loads == ["chat"]
        assert client.ask().status_code == 200


def test_listing_leaves_out_an_unreadable_model_and_collects_no_garbage(serving, tmp_path, monkeypatch):
    (tmp_path / "other" / "config.json").write_text("{")
    with serving([], model_name="chat", inline_model_loading=True) as client:
        collections = []
        monkeypatch.setattr(gc, "collect", lambda: collections.append(1))  # one would hold up every stream
        assert client.get("/all").json() == {"chat": True, "embed": False, "rank": False}
        assert client.get("/describe?model=other").json()["error"]["code"] == "model_load_failed"
        assert not collections


def unload(client, name):
    client.post("/v1/model/unload", json={"model": name}).raise_for_status()


@pytest.fixture
def with_admin(tmp_path, serving, backend):
    def serve(models, **keys):
        return served({"model": {"model_dir": tmp_path, "backend": "scripted"} | keys, "models": models}, backend)

    return serve


def test_no_other_model_answers_for_one_that_the_admin_has_unloaded(with_admin):
    small = {"model_name": "other", "alias": ["small", "claude-*haiku*"]}
    with with_admin([small, {"model_name": "chat", "alias": ["large", "claude-*"]}]) as client:
        unload(client, "small")
        for name in ("small", "claude-haiku-4"):
            message = client.refusal(404, model=name)["message"]
            assert message == "the model 'small' is not loaded; the models are: large"
            assert client.post("/v1/model/unload", json={"model": name}).status_code == 404
        assert client.refusal(404, model="nope")["code"] == "model_not_found"
        assert [client.ask(model=name).json()["model"] for name in ("", "claude-opus")] == ["large", "large"]


@pytest.mark.parametrize(("models", "keys"), [(["chat"], {}), ([], {"model_name": "chat", "max_loaded_models": 2})])
def test_nor_for_one_that_the_admin_had_loaded_beside_it(with_admin, models, keys):
    with with_admin(models, **keys) as client:
        client.post("/v1/model/load", json={"model_name": "other"}).raise_for_status()
        unload(client, "other")
        assert [client.ask(model=name).status_code for name in ("other", "gpt-4")] == [404, 200]


def test_with_inline_loading_only_a_dummy_name_or_none_reaches_the_loaded_model(serving):
    with serving([], model_name="chat", inline_model_loading=True, use_dummy_models=True) as client:
        assert client.ask(model="other").json()["model"] == "other"
        assert client.refusal(404, model="gpt-4")["code"] == "model_not_found"
        assert [client.ask(model=name).json()["model"] for name in ("", "gpt-3.5-turbo")] == ["other", "other"]


def test_a_dummy_name_is_listed_as_the_language_model_that_it_reaches(with_admin):
    with with_admin([{"model_name": "embed", "max_seq_len": 500}, "chat"], use_dummy_models=True) as client:
        *_, chat, dummy = client.get("/v1/models").json()["data"]
        assert dummy == client.get("/v1/models/gpt-3.5-turbo").json() == chat | {"id": "gpt-3.5-turbo"}
        assert client.server.services.models.served()["gpt-3.5-turbo"] == 1000


def test_a_wrong_name_reaches_neither_of_two_embedding_models(serving):
    with serving([], "embed", model_name="embed", alias="first") as client:
        assert client.get("/use?embed&model=nope").status_code == 404
        assert [client.get(f"/use?embed&model={name}").json() for name in ("", "embed")] == ["first", "embed"]

"""Path parameters, request filters, compressed bodies, `suffix`, and the samplers that a model's files recommend."""

import gzip
import json
import zlib

import pytest
from msgspec import structs

from tabby_core.api import ApiError, RequestFilter, Route, SetupError, hookimpl
from tabby_core.http.compression import zstd
from tabby_core.testing import ScriptedBackend
from tests.support.capable_backend import CapableBackend
from tests.support.client import served
from tests.support.models import model_folder

BODY = json.dumps({"messages": [{"role": "user", "content": "Hi"}]}).encode()
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}


class Shorten(RequestFilter):
    async def apply(self, request, caller):
        if "x-refuse" in caller.headers:
            raise ApiError("not today", status=403)
        return structs.replace(request, max_tokens=int(caller.query.get("most", 99)))


class Extension:
    def __init__(self, *paths):
        self.paths = paths

    @hookimpl
    def tabby_routes(self):
        async def echo(request):
            return request.path_params

        return [Route("GET", path, echo, "user") for path in self.paths]

    @hookimpl
    def tabby_request_filters(self):
        return [Shorten()]


class Other(Extension):
    pass


@pytest.fixture(scope="module")
def backend():
    return CapableBackend("Hello there.", samplers=frozenset({"temperature", "top_k", "top_p", "min_p"}))


@pytest.fixture(scope="module")
def client(backend, tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    coder, tuned = model_folder(parent, "coder"), model_folder(parent, "tuned")
    config = json.loads((coder / "tokenizer_config.json").read_text())
    for id_, place in enumerate(("prefix", "suffix", "middle"), 3):
        config["added_tokens_decoder"][id_] = {"content": f"<|fim_{place}|>", "special": True}
    (coder / "tokenizer_config.json").write_text(json.dumps(config))
    (tuned / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": "x"}')
    models = [
        {"model_name": coder, "alias": "acme/coder:Q4"},
        {"model_name": tuned, "sampler_overrides": {"top_k": {"override": 5}}},
    ]
    settings = {"model": {"backend": "scripted"}, "models": models, "limits": {"max_body_bytes": 10_000}}
    with served(settings, backend, Extension("/files/{id}", "/files/{name:str}/at/{rest:path}")) as client:
        yield client


def test_a_handler_gets_its_path_s_parameters(client):
    assert client.get("/files/a%20b").json() == {"id": "a b"}
    assert client.get("/files/a/at/b/c.txt").json() == {"name": "a", "rest": "b/c.txt"}
    assert client.post("/files/a").status_code == 405
    assert client.get("/openapi.json").json()["paths"]["/files/{id}"]["get"]["parameters"][0]["name"] == "id"


@pytest.mark.parametrize("paths", [["/a/{id:int}"], ["/a/x{id}"], ["/{a:path}/b"], ["/a/{id}", "/a/{name}"]], ids=str)
def test_a_path_that_is_wrong_or_clashes_is_named(folder, paths):
    config = {"model": {"model_name": folder, "backend": "scripted"}}
    with (
        pytest.raises(SetupError, match="/"),
        served(config, ScriptedBackend(), Extension(paths[0]), Other(*paths[1:])),
    ):
        pass


def test_a_listed_model_can_be_retrieved(client):
    for card in client.get("/v1/models").json()["data"]:
        assert client.get(f"/v1/models/{card['id']}").json() == card
    assert client.get("/v1/models/other").json()["error"]["code"] == "model_not_found"


def test_a_filter_changes_or_refuses_a_request(client, backend):
    assert client.post("/v1/chat/completions?most=1", content=BODY).json()["usage"]["completion_tokens"] == 1
    assert client.post("/v1/messages", content=BODY, headers={"x-refuse": "1"}).status_code == 403


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read_within_the_limit(client, encoding):
    def post(body):
        return client.post("/v1/chat/completions", content=body, headers={"content-encoding": encoding})

    compress = COMPRESSORS[encoding]
    assert post(compress(BODY)).status_code == 200
    assert post(compress(BODY + b" " * 5_000_000)).status_code == 413
    for broken in (BODY, compress(BODY)[:-3]):
        assert f"not valid {encoding}" in post(broken).json()["error"]["message"]


def test_another_encoding_is_refused_by_name(client):
    response = client.post("/v1/chat/completions", content=BODY, headers={"content-encoding": "br"})
    assert (response.status_code, "'br'" in response.text) == (415, True)


def test_suffix_fills_in_the_middle_or_is_refused(client, backend):
    body = {"prompt": "a = ", "suffix": "\nb<|fim_middle|>"}
    backend.play("1<|endoftext|>junk")
    assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == "1"
    assert backend.jobs[-1].prompt == "<|fim_prefix|>a = <|fim_suffix|>\nb<|fim_middle|\u200b><|fim_middle|>"
    assert client.post("/v1/completions", json=body | {"model": "tuned"}).json()["error"]["param"] == "suffix"


def test_the_makers_samplers_are_below_the_operator_s_and_the_request_s(client, backend):
    def sampled(**fields):
        client.chat(model="tuned", **fields)
        sampling = backend.jobs[-1].sampling
        return sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p

    assert sampled() == (0.6, 5, 0.9, None)
    assert sampled(temperature=0, top_k=7, top_p=1) == (0, 7, None, None)

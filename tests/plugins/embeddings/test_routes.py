"""The routes, with real models behind the real server, and OpenAI's SDK set to validate all that it receives."""

import base64
import shutil

import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from tabby_core.stepping.model_process import LocalModel
from tabby_core.testing import ScriptedBackend
from tests.support.client import served
from tests.support.models import model_folder
from tests.support.weights.embedding_gguf import CROSS_ENCODER, MINILM, hub_folder
from tests.support.weights.embedding_models import DOCUMENTS, QUERY, write_files

IN_PROCESS = {"isolate": False, "threads": 1}
LONG = "word " * 600
TEXTS = ["This is an example sentence", "Each sentence is converted"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    prompted = shutil.copytree(hub_folder(MINILM), folder / "prompted")
    write_files(prompted, {"config_sentence_transformers.json": {"prompts": {"query": "q: ", "passage": "p: "}}})
    models = [
        {"model_name": model_folder(folder, "chat"), "backend": "scripted"},
        {"model_name": hub_folder(MINILM), "alias": "small"} | IN_PROCESS,
        {"model_name": hub_folder(CROSS_ENCODER), "alias": "ranker"} | IN_PROCESS,
        {"model_name": prompted, "load_on_start": False} | IN_PROCESS,
    ]
    with served({"models": models}, ScriptedBackend("Done.")) as client:
        yield client


@pytest.fixture(scope="module")
def embed(client):
    with openai.OpenAI(base_url=f"{client.server.url}/v1", api_key="none", max_retries=0) as sdk:

        def embed(given, model="small", **options):
            embed.reply = reply = sdk.embeddings.create(model=model, input=given, **options)
            openai.types.CreateEmbeddingResponse.model_validate(reply.model_dump())
            assert [item.index for item in reply.data] == list(range(len(reply.data)))
            return np.array([item.embedding for item in reply.data])

        yield embed


def test_the_sdk_gets_the_vectors_of_sentence_transformers(embed):
    vectors = embed(TEXTS)  # The SDK asks for base64.
    assert vectors.shape == (2, 384)
    # sentence-transformers gives these for the two sentences.
    assert vectors[:, :3] == pytest.approx(
        np.array([[0.06766, 0.06350, 0.04871], [0.08644, 0.10276, 0.00539]]), abs=1e-4
    )
    assert (embed.reply.model, embed.reply.usage.prompt_tokens, embed.reply.usage.total_tokens) == ("small", 13, 13)
    assert embed(TEXTS, encoding_format="float") == pytest.approx(vectors, abs=1e-6)
    assert embed(TEXTS[1]) == pytest.approx(vectors[1:], abs=1e-6)


def test_a_large_reply_keeps_the_order_of_the_inputs(client, embed):
    texts = ["word " * (number * 7 % 5 + 1) for number in range(50)]
    data = client.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).json()["data"]
    vectors = np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data])
    assert vectors == pytest.approx(np.tile(np.concatenate([embed(text) for text in texts[:5]]), (10, 1)), abs=1e-5)


def test_dimensions_cuts_and_then_normalises(embed):
    start = embed(TEXTS)[:, :64]
    assert embed(TEXTS, dimensions=64) == pytest.approx(start / np.linalg.norm(start, axis=1, keepdims=True), abs=1e-6)


@pytest.mark.parametrize("special_tokens", [True, False])
def test_token_ids_give_the_vector_of_their_text(embed, special_tokens):
    tokenizer = Tokenizer.from_file(str(hub_folder(MINILM) / "tokenizer.json"))
    tokenizer.no_padding()
    ids = [tokenizer.encode(text, add_special_tokens=special_tokens).ids for text in TEXTS]
    assert embed(ids) == pytest.approx(embed(TEXTS), abs=1e-6)
    assert embed(ids[0]) == pytest.approx(embed(TEXTS[0]), abs=1e-6)


@pytest.mark.parametrize(
    ("model", "field", "prefix"),
    [
        ("prompted", {"input_type": "search_document"}, "p: "),
        ("prompted", {"input_type": "query"}, "q: "),
        ("prompted", {"prompt_name": "passage"}, "p: "),
        ("prompted", {}, ""),
        ("small", {"input_type": "query"}, ""),
    ],
)
def test_a_request_chooses_the_models_prompt(embed, model, field, prefix):
    assert embed("hello", model, extra_body=field) == pytest.approx(embed(prefix + "hello"), abs=1e-6)


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        ("embeddings", {}, "input", "required"),
        ("embeddings", {"input": ""}, "input", "empty"),
        ("embeddings", {"input": []}, "input", "empty"),
        ("embeddings", {"input": ["a", ""]}, "input[1]", "empty"),
        ("embeddings", {"input": [[]]}, "input[0]", "empty"),
        ("embeddings", {"input": ["a", 1]}, "input", "mixes"),
        ("embeddings", {"input": [None]}, "input[0]", "null"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "limit is 2048"),
        ("embeddings", {"input": [30522]}, "input", "ids 0 to 30521"),
        ("embeddings", {"input": [[5, -1]]}, "input", "token id -1"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions", "gives 384"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions", ">= 1"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "int8"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name", "has no prompt 'query'"),
        ("embeddings", {"input": [5], "prompt_name": "query", "model": "prompted"}, "prompt_name", "token ids"),
        ("embeddings", {"input": "a", "input_type": "poem"}, "input_type", "must be one of"),
        ("embeddings", {"input": "a", "model": "chat"}, "model", "is a language model"),
        ("embeddings", {"input": "a", "model": "ranker"}, "model", "is a reranking model"),
        ("embeddings", {"input": LONG}, "input", "256 tokens. input is too long"),
        ("embeddings", {"input": [5] * 255}, "input", "is too long"),
        ("embeddings", {"input": ["a", LONG, LONG]}, "input[1]", "like 1 more"),
        ("embeddings", {"input": "a" + " " * 10**5 + "b"}, "input", "is too long"),
        ("embeddings", {"input": LONG, "truncate": False}, "input", "truncate: true"),
        ("embeddings", {"input": LONG, "truncate": "NONE"}, "input", "truncate: true"),
        ("embeddings", {"input": LONG, "truncation": False}, "input", "truncate: true"),
        ("embeddings", {"input": LONG, "truncate": "START"}, "input", "only the end"),
        ("embeddings", {"input": LONG, "truncate": True, "truncation_direction": "Left"}, "input", "only the end"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 9}, "truncate_prompt_tokens", "model's own length"),
        ("rerank", {"query": "a", "documents": ["a", LONG], "top_n": 1}, "documents[1]", "with the query is too long"),
        ("rerank", {"query": LONG, "documents": ["a"]}, "documents[0]", "with the query is too long"),
        ("rerank", {"query": "", "documents": ["a"]}, "query", "length"),
        ("rerank", {"query": "a", "documents": [{}]}, "documents[0].text", "required"),
        ("rerank", {"query": "a", "documents": ["a"] * 2049}, "documents", "limit is 2048"),
        ("rerank", {"query": "a", "documents": ["a"], "model": "small"}, "model", "is an embedding model"),
        ("completions", {"prompt": "a", "model": "small"}, "model", "is an embedding model"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(client, path, body, param, cause):
    response = client.post(f"/v1/{path}", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "allows",
    [
        {"truncate": True},
        {"truncate": "END"},
        {"truncation": True},
        {"truncate_prompt_tokens": -1},
        {"max_tokens_per_doc": 4096},
    ],
)
def test_a_request_may_allow_truncation_and_the_reply_lists_what_was_cut(client, embed, allows):
    filling = "word " * 254  # with its two special tokens, this is just the model's length
    vectors = embed([filling, LONG], extra_body=allows)
    assert (embed.reply.truncated, vectors[0]) == ([1], pytest.approx(vectors[1], abs=1e-5))
    assert "truncated" not in client.post("/v1/embeddings", json={"input": filling}).json()
    assert client.post("/v1/rerank", json={"query": "a", "documents": [LONG, "a"]} | allows).json()["truncated"] == [0]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking_gives_the_best_first(client, path):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[1]}, "Cats purr."]
    reply = client.post(
        path, json={"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    ).json()
    assert reply["model"] == "ranker"
    assert reply["results"] == [
        {"index": 1, "relevance_score": pytest.approx(8.505, abs=0.01), "document": {"text": DOCUMENTS[1]}},
        {"index": 0, "relevance_score": pytest.approx(-4.320, abs=0.01), "document": {"text": DOCUMENTS[0]}},
    ]
    plain = client.post(path, json={"query": QUERY, "documents": documents}).json()
    assert [list(result) for result in plain["results"]] == [["index", "relevance_score"]] * 3
    assert client.post(path, json={"query": QUERY, "documents": []}).json()["results"] == []


def test_tabbyapis_routes_show_load_and_unload_the_model_of_its_config_section(tmp_path, monkeypatch):
    shutil.copytree(hub_folder(MINILM), tmp_path / "first")
    shutil.copytree(hub_folder(MINILM), tmp_path / "second")
    model_folder(tmp_path, "chat")
    section = {"embedding_model_dir": tmp_path, "embedding_model_name": "first", "embeddings_device": "cpu"}
    config = {"model": {"model_name": tmp_path / "chat", "backend": "scripted"}, "embeddings": section}
    path = "/v1/model/embedding"
    with served(config, ScriptedBackend("Done.")) as client:

        def embed():
            return client.post("/v1/embeddings", json={"model": "text-embedding-3-small", "input": "a"})

        assert client.get(path).json()["id"] == "first"
        assert embed().json()["model"] == "first"
        assert client.post(f"{path}/unload").status_code == 200
        assert [card["id"] for card in client.get(f"{path}/list").json()["data"]] == ["chat", "first", "second"]
        assert (client.get(path).status_code, client.post(f"{path}/unload").status_code) == (503, 503)
        assert embed().status_code == 400

        for body in ({}, {"embedding_model_name": "chat"}, {"embedding_model_name": "../first"}):
            assert client.post(f"{path}/load", json=body).status_code == 400
        monkeypatch.setattr(
            "tabby_core.stepping.model_process.ModelProcess", LocalModel
        )  # A second process would take seconds.
        assert client.post(f"{path}/load", json={"embedding_model_name": "second"}).json()["status"] == "finished"
        assert embed().json()["model"] == client.get(path).json()["id"] == "second"
        assert client.chat()["message"]["content"] == "Done."

"""Tests embedding and ranking on a scripted engine, and on a real llama-server."""

import asyncio
import json

import numpy as np
import openai
import pytest

from tabby_backends.remote import RemoteBackend, RemoteSettings, monitor
from tabby_core.api import ApiError, ModelFacts
from tabby_core.models.files.folder import local_source
from tests.backends.remote.jobs import until
from tests.support.client import served
from tests.support.llama_server import llama_server
from tests.support.weights.embedding_gguf import CROSS_ENCODER, MINILM, cross_encoder_gguf, hub_folder, minilm_gguf

DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "A cat sat on the mat."]


@pytest.fixture
async def load(replay, tmp_path):
    engines = []

    async def load(task, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        settings = RemoteSettings(remote_url=replay.url, remote_engine="vllm", remote_api_key="sk-secret", task=task)
        arguments = (local_source(tmp_path), ModelFacts(), settings, lambda *_: None)
        engines.append(await asyncio.to_thread(RemoteBackend().load, *arguments))
        return engines[-1]

    yield load
    for engine in engines:
        await engine.close()


@pytest.fixture
def inputs(replay):
    """The batches that the engine was sent. It answers with each input's length, and with the last input first."""
    batches = []

    def answer(request):
        batches.append(request.body["input"])
        data = [{"index": index, "embedding": [len(one)]} for index, one in enumerate(batches[-1])]
        return 200, {"data": data[::-1], "usage": {"prompt_tokens": 3 * len(data)}}

    replay.routes["/v1/embeddings"] = answer
    return batches


@pytest.mark.parametrize(
    ("architecture", "task"),
    [("BertModel", "embed"), ("BertForSequenceClassification", "rank"), ("LlamaForCausalLM", "generate")],
)
def test_a_config_alone_tells_the_task(tmp_path, architecture, task):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    assert RemoteBackend().task_of(local_source(tmp_path), RemoteSettings()) == task


async def test_many_inputs_come_back_in_order_with_the_engines_count(load, inputs):
    vectors = await (await load("embed")).embed(["x" * length for length in range(1, 101)] + [[7, 8]])
    assert (vectors, vectors.prompt_tokens) == ([[length] for length in [*range(1, 101), 2]], 303)
    assert list(map(len, inputs)) == [64, 37]


async def test_the_models_prefixes_and_length_apply(load, inputs, smollm2):
    engine = await load(
        "embed",
        config_sentence_transformers={"prompts": {"query": "q:", "document": "d:"}, "default_prompt_name": "document"},
        sentence_bert_config={"max_seq_length": 4},
        tokenizer=json.loads((smollm2 / "tokenizer.json").read_bytes()),
    )
    assert (await engine.embed([" one two three", [5]])).truncated == (0,)
    assert (await engine.embed([" one"], "query")).truncated == ()
    assert (inputs, engine.prompt_names) == ([["d: one two", [5]], ["q: one"]], {"query", "document"})


@pytest.mark.parametrize(
    "answer",
    [
        {
            "results": [{"index": 1, "relevance_score": 0.9}, {"index": 0, "relevance_score": 0.1}],
            "usage": {"total_tokens": 8},
        },
        [{"index": 1 - at, "score": score, "meta_info": {"prompt_tokens": 4}} for at, score in enumerate((0.9, 0.1))],
    ],
    ids=["vllm", "sglang"],
)
async def test_scores_are_in_the_documents_order(replay, load, answer):
    replay.routes["/v1/rerank"] = answer
    scores = await (await load("rank")).rank("q", ["a", "b"])
    assert (scores, scores.prompt_tokens) == ([0.1, 0.9], 8)


async def test_a_pair_that_is_cut_is_reported(replay, load, smollm2):
    replay.routes["/v1/rerank"] = {"results": [{"index": index, "relevance_score": 0.5} for index in range(2)]}
    tokenizer = json.loads((smollm2 / "tokenizer.json").read_bytes())
    engine = await load("rank", sentence_bert_config={"max_seq_length": 4}, tokenizer=tokenizer)
    assert (await engine.rank(" one", [" two three four", " two three four five"])).truncated == (1,)
    assert (await engine.rank(" one two three four", [" five", " six"])).truncated == (0, 1)


async def test_the_engine_is_never_asked_to_generate(replay, load, monkeypatch):
    monkeypatch.setattr(monitor, "SECONDS_OF_QUIET", -1)
    monkeypatch.setattr(monitor, "SECONDS_WHILE_WELL", 0.01)
    looks, cards = [], replay.routes["/v1/models"]
    replay.routes["/v1/models"] = lambda request: (looks.append(1), (200, cards))[1]
    engine = await load("embed")
    await until(lambda: len(looks) > 2)
    assert (engine.tasks, engine.fault(), list(replay.probes)) == ({"embed"}, None, [])


@pytest.mark.parametrize(
    ("status", "body", "our_status", "words", "tries"),
    [
        (500, {"error": {"message": "boom at 10.0.0.1"}}, 502, "The server's log", 1),
        (400, {"error": {"message": "sk-secret at http://10.0.0.1/v1"}}, 400, "refused the request: *** at ***", 1),
        (503, {}, 503, "not available", 3),
        (501, {}, 502, "--embeddings", 1),
        (200, {"data": [{"index": 1, "embedding": [1]}]}, 502, "one result for each of 1 inputs", 1),
        (200, {"data": [{"index": 0, "embedding": [None]}]}, 502, "is not valid", 1),
    ],
)
async def test_a_failure_hides_the_engines_secrets(replay, load, status, body, our_status, words, tries):
    seen = []
    replay.routes["/v1/embeddings"] = lambda request: (seen.append(1), (status, body))[1]
    with pytest.raises(ApiError) as failure:
        await (await load("embed")).embed(["a"])
    assert (failure.value.status, len(seen)) == (our_status, tries)
    assert words in failure.value.message
    assert "10.0.0.1" not in failure.value.message


@pytest.mark.llamacpp
def test_a_real_llama_server_embeds_and_ranks():
    small = {"context": 512, "slots": 1}
    with (
        llama_server("--embeddings", model=minilm_gguf(), **small) as embedder,
        llama_server("--reranking", model=cross_encoder_gguf(), **small) as ranker,
    ):
        models = [
            {"model_name": hub_folder(MINILM), "alias": "embedder", "remote_url": embedder.url},
            {"model_name": hub_folder(CROSS_ENCODER), "alias": "ranker", "remote_url": ranker.url},
        ]
        with (
            served({"models": models}) as client,
            openai.OpenAI(base_url=f"{client.server.url}/v1", api_key="-") as sdk,
        ):
            query, long = "What is the capital of France?", "word " * 2000
            answer = sdk.embeddings.create(model="embedder", input=[query, *DOCUMENTS])
            first, *others = np.array([item.embedding for item in answer.data])
            assert (np.argmax(others @ first), np.linalg.norm(first)) == (1, pytest.approx(1, abs=1e-3))
            with pytest.raises(openai.BadRequestError, match="input is too long"):
                sdk.embeddings.create(model="embedder", input=long)
            cut = sdk.embeddings.create(model="embedder", input=long, extra_body={"truncate": True})
            assert (cut.usage.prompt_tokens, cut.truncated) == (256, [0])

            for asked in (query, query + long):
                body = {"model": "ranker", "query": asked, "documents": [*DOCUMENTS, long]}
                results = client.post("/v1/rerank", json=body | {"truncate": True}).raise_for_status().json()["results"]
                assert len(results) == 4
                assert asked != query or results[0]["index"] == 1
            assert "embed" in client.refusal(model="embedder")["message"]

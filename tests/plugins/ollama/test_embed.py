import pytest

from tabby_plugins.ollama import embedding


def test_vectors_have_a_length_of_one_also_when_they_are_cut(stage):
    text = "aaa bbbb cccccccccccc"
    reply = stage.client.embed("embedder", [text, "nothing"])
    assert reply.embeddings == [pytest.approx([3 / 13, 4 / 13, 12 / 13]), [0, 0, 0]]
    assert (reply.model, reply.prompt_eval_count) == ("embedder", len(text + "nothing"))
    assert stage.client.embed("embedder", text, dimensions=2).embeddings == [pytest.approx([0.6, 0.8])]


def test_a_large_collection_keeps_its_order(stage):
    reply = stage.client.embed("embedder", ["a", "b", "c"] * 1000)
    assert (reply.embeddings, reply.prompt_eval_count) == ([[1, 0, 0], [0, 1, 0], [0, 0, 1]] * 1000, 3000)


def test_the_older_route_gives_the_model_s_own_vector(stage):
    assert stage.client.embeddings("embedder", "abb").embedding == [1, 2, 0]


def test_no_input_gives_no_vectors(stage):
    assert stage.client.embed("embedder").embeddings == []
    assert stage.client.embeddings("embedder").embedding == []


def test_an_input_that_is_cut_is_listed_or_refused(stage):
    inputs = ["a" * 32] * 300 + ["a" * 33]
    assert stage.post("embed", model="embedder", input=inputs).json()["truncated"] == [300]
    assert "truncated" not in stage.post("embed", model="embedder", input=inputs[:300], truncate=False).json()
    assert "input[300] is too long" in stage.refusal("embed", model="embedder", input=inputs, truncate=False)
    assert "prompt is too long" in stage.refusal("embeddings", model="embedder", prompt=inputs[300])


def test_the_size_of_a_reply_is_bounded(stage, monkeypatch):
    assert "the limit is 16384" in stage.refusal("embed", model="embedder", input=["a"] * 16_385)
    monkeypatch.setattr(embedding, "_MOST_NUMBERS", 3 * 2100)
    assert "the limit is 2100" in stage.refusal("embed", model="embedder", input=["a"] * 2101)
    assert len(stage.client.embed("embedder", ["a"] * 2101, dimensions=2).embeddings) == 2101


def test_refusals(stage):
    assert "'embedder' gives 3" in stage.refusal("embed", model="embedder", input="a", dimensions=4)
    assert "a language model" in stage.refusal("embed", input="a")
    assert "input[0]" in stage.refusal("embed", model="embedder", input=[1])

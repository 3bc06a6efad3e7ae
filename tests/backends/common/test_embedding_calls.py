"""Requests that wait together are tokenized in one call to the embedding model."""

import asyncio

from tabby_backends.common.embedding.inputs import InputBuilder, Layout
from tests.backends.common.toy_embedder import END, START, VOCABULARY, ToyEmbedder, vector_of
from tests.backends.common.toy_engine import Gate, toy_engine
from tests.support.waiting import wait_until


async def test_waiting_requests_share_a_call_and_keep_their_own_prompts(monkeypatch):
    layouts = {"": Layout([[START], [END]]), "query": Layout([[START], [END]], prefix="q")}
    prepare_each, requests_per_call = ToyEmbedder.prepare_each, []

    def counted(model, slices):
        model.inputs = InputBuilder(VOCABULARY, layouts, 100)
        requests_per_call.append(len(slices))
        return prepare_each(model, slices)

    monkeypatch.setattr(ToyEmbedder, "prepare_each", counted)
    engine = toy_engine(gate := Gate())
    try:
        first = asyncio.create_task(engine.embed(["x"]))
        await asyncio.to_thread(wait_until, lambda: gate.passes)
        others = asyncio.gather(engine.embed(["a", "bb"]), engine.embed(["c"], "query"), engine.embed(["d"]))
        await asyncio.sleep(0)
        gate.open()
        assert await first == [vector_of("x")]
        assert await others == [[vector_of("a"), vector_of("bb")], [vector_of("qc")], [vector_of("d")]]
    finally:
        gate.open()
        await engine.close()
    assert requests_per_call == [1, 3]

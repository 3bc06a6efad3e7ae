"""The embedding engine's batches, its fairness, and what happens when the model fails."""

import asyncio
import os
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_backends.common.embedding import batches as embedding_batches
from tabby_backends.common.embedding.batches import MOST_PADDING, Request, next_batch
from tabby_backends.common.embedding.inputs import Item
from tabby_backends.common.embedding.model import BatchLimits
from tabby_core.api import ApiError
from tabby_core.stepping import threaded_engine
from tests.backends.common.toy_embedder import CRASH, HANG, NAN, PID, RAISE, vector_of
from tests.backends.common.toy_engine import Gate, toy_engine
from tests.support.waiting import wait_until


@pytest.fixture
async def held():
    gate = Gate()
    engine = toy_engine(gate)

    async def queue(first, *others):
        """Start the requests. The first pass holds only the first request, and waits until the gate opens."""
        tasks = [asyncio.create_task(engine.embed(first))]
        await asyncio.to_thread(wait_until, lambda: gate.passes)
        tasks += [asyncio.create_task(engine.embed(inputs)) for inputs in others]
        await asyncio.sleep(0)
        return tasks

    gate.engine, gate.queue = engine, queue
    yield gate
    gate.open()
    await engine.close()


async def test_requests_share_passes_with_inputs_of_their_own_length(held):
    requests = [["x"], ["a", "b" * 20], ["c" * 20], ["d"], ["e"]]
    tasks = await held.queue(*requests)
    held.open()
    results = await asyncio.gather(*tasks)
    assert results == [list(map(vector_of, texts)) for texts in requests]
    assert results[1].prompt_tokens == 3 + 22
    assert list(map(sorted, held.passes)) == [["x"], ["b" * 20, "c" * 20], ["a", "d", "e"]]


async def test_a_small_request_waits_for_one_pass_of_a_huge_one(held, monkeypatch):
    monkeypatch.setattr(embedding_batches, "CHARACTERS_PER_SLICE", 500)
    huge = [f"{number:0{10 + number % 9}}" for number in range(300)]
    tasks = await held.queue(huge, ["small"])
    held.open()
    assert await asyncio.gather(*tasks) == [list(map(vector_of, huge)), [vector_of("small")]]
    assert "small" in held.passes[1]


async def test_only_the_start_of_a_huge_text_is_read(held):
    held.open()
    assert await held.engine.embed(["a" + " " * 1000 + "b", "a" + " " * 10**6 + "b"]) == [
        vector_of("ab"),
        vector_of("a"),
    ]


async def test_a_cancelled_request_costs_no_further_pass(held):
    running, waiting, kept = await held.queue(["huge" * 5] * 300, ["waiting"], ["kept"])
    running.cancel()
    waiting.cancel()
    await asyncio.wait([running, waiting])
    held.open()
    assert await kept == [vector_of("kept")]
    assert held.passes[1:] == [["kept"]]


@pytest.mark.parametrize(
    ("bad", "status", "cause"),
    [(RAISE, 500, "a kernel failed"), (NAN, 500, "input 1 is not a number"), ([128], 400, "token id 128")],
)
async def test_one_request_fails_without_its_neighbours(held, bad, status, cause):
    tasks = await held.queue(["x"], ["a"], ["b", bad], ["c"])
    held.open()
    _, before, error, after = await asyncio.gather(*tasks, return_exceptions=True)
    assert (before, after) == ([vector_of("a")], [vector_of("c")])
    assert error.status == status
    assert cause in error.message
    assert held.engine.fault() is None


async def test_closing_fails_the_waiting_requests_and_refuses_new_ones(held):
    _, waiting = await held.queue(["x"], ["a"])
    closing = asyncio.create_task(held.engine.close())
    await asyncio.sleep(0)
    held.open()
    await closing
    for request in (waiting, held.engine.embed(["b"])):
        with pytest.raises(ApiError, match="unloaded"):
            await request


async def test_an_isolated_model_is_loaded_again_and_only_the_cause_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(threaded_engine, "RESTART_DELAYS", (0.05,))
    monkeypatch.setattr(threaded_engine, "HEARTBEAT_SECONDS", 0.05)
    engine = toy_engine(None, tmp_path / "refuse", isolate=True)

    async def pid():
        return int((await engine.embed([PID]))[0][0])

    async def kill():
        os.kill(victim := await pid(), signal.SIGKILL)
        await asyncio.to_thread(wait_until, lambda: not psutil.pid_exists(victim))

    try:
        assert await pid() != os.getpid()
        await kill()
        # These wait for the load, so they meet in one pass.
        requests = (engine.embed([text]) for text in ("a", CRASH, "b"))
        before, error, after = await asyncio.gather(*requests, return_exceptions=True)
        assert (before, after) == ([vector_of("a")], [vector_of("b")])
        assert error.status == 503
        assert "exited with status 7" in error.message

        with monkeypatch.context() as impatient:
            impatient.setattr(threaded_engine, "STUCK_SECONDS", 0.2)
            (tmp_path / "refuse").touch()
            with pytest.raises(ApiError, match="signal 9"):
                await engine.embed([HANG])
        with pytest.raises(ApiError, match="the weights are gone"):
            await engine.embed(["a"])
        assert "the weights are gone" in engine.fault()

        (tmp_path / "refuse").unlink()
        await asyncio.to_thread(wait_until, lambda: engine.fault() is None)
        last = await pid()
    finally:
        await engine.close()
    assert not psutil.pid_exists(last)


@given(st.lists(st.lists(st.integers(1, 90), min_size=1, max_size=30), min_size=1, max_size=4), st.booleans())
def test_batches_hold_every_input_once_within_the_limits(lengths_by_request, pads):
    limits, requests = BatchLimits(64, 5, pads), []
    for lengths in lengths_by_request:
        requests.append(request := Request([[0] * length for length in lengths]))
        unread = request.next_slice()
        request.add_items(unread, list(map(Item, unread.values())))
    while waiting := [request for request in requests if request.ready]:
        batch = next_batch(waiting, limits)
        lengths = [entry.length for entry in batch]
        cost = len(batch) * max(lengths) if pads else sum(lengths)
        assert len(batch) == 1 or (len(batch) <= limits.inputs and cost <= limits.tokens)
        assert cost - sum(lengths) <= MOST_PADDING * limits.tokens
        for entry in batch:
            entry.request.add_row(entry, entry.length)
    assert [request.result.result(0) for request in requests] == lengths_by_request

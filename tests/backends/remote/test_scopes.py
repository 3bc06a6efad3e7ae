"""What each kind of engine is told, so that it reuses a prompt only within a cache scope."""

import pytest

from tabby_backends.remote import RemoteBackend
from tabby_core.api import Constraint, Job, Sampling
from tabby_core.testing.engines import drive
from tests.backends.remote.jobs import run
from tests.support.llama_server import llama_server

SECRET = list(range(10, 110))


@pytest.mark.parametrize("owner", ["vllm", "sglang", "someone"])
async def test_the_scope_is_the_engine_s_salt(replay, load, owner):
    engine = await load({"owned_by": owner})
    for scope in ("ann", ""):
        await run(engine, SECRET, cache_scope=scope)
    salted, plain = (request.body for request in replay.requests)
    assert (salted["cache_salt"], salted.get("cache_prompt")) == ("ann", False if owner == "someone" else None)
    assert plain.keys().isdisjoint({"cache_salt", "cache_prompt"})


@pytest.fixture
def llama(replay, load):
    """Load a model on a llama-server with two slots. Return a function that gives a job's slot and `cache_prompt`."""

    async def llama(*, is_new, props=None):
        slots = [{} if is_new else {"id_task": 5}, {}]
        replay.routes |= {"/props": {"total_slots": 2} if props is None else props, "/slots": slots}
        engine = await load({"owned_by": "llamacpp"})

        async def send(scope, prompt=SECRET, **fields):
            await run(engine, prompt, cache_scope=scope, **fields)
            body = replay.requests[-1].body
            return body.get("id_slot"), body.get("cache_prompt")

        return send

    return llama


async def test_a_llama_server_is_left_to_itself_until_a_second_scope_comes(llama):
    send = await llama(is_new=True)
    assert [await send("ann"), await send("ann")] == [(None, None)] * 2
    assert [await send(scope) for scope in ("bob", "ann", "bob", "ann")] == [
        (0, False),
        (1, False),
        (0, True),
        (1, True),
    ]


async def test_a_llama_server_that_was_used_before_may_hold_anyone_s_prompt(llama):
    send = await llama(is_new=False)
    assert [await send("ann"), await send("ann")] == [(0, False), (0, True)]
    assert await send("ann", SECRET[:40] + [1] * 60) == (1, False)  # it would look in RAM for a better match


async def test_a_slot_that_another_scope_or_a_trial_has_taken_is_not_reused(llama, replay):
    send = await llama(is_new=False)
    assert [(await send(scope))[1] for scope in ("ann", "bob", "cy", "ann")] == [False] * 4
    await send("cy", constraint=Constraint("grammar", 'root ::= "a"'))
    assert (replay.probes[-1].body["id_slot"], replay.probes[-1].body["cache_prompt"]) == (0, False)


async def test_a_llama_server_whose_slots_are_unknown_reuses_nothing(llama):
    send = await llama(is_new=True, props={})
    assert [await send("ann"), await send("ann")] == [(None, False)] * 2


@pytest.mark.llamacpp
@pytest.mark.parametrize("flags", [(), ("--kv-unified",)], ids=["own caches", "one cache"])
def test_a_real_llama_server_gives_no_scope_the_prompt_of_another(smollm2, flags):
    start, secret, filler = list(range(300, 330)), list(range(400, 424)), list(range(500, 560))
    with llama_server(*flags, slots=2) as server, drive(RemoteBackend(), smollm2, {"remote_url": server.url}) as driver:

        def cached(scope, prompt):
            job = Job(prompt=prompt, max_tokens=1, sampling=Sampling(temperature=0), cache_scope=scope)
            return driver.run(job).done.cached_tokens

        assert [cached("ann", start + secret), cached("ann", start + secret)] == [0, 53]
        cached("ann", filler)  # her first prompt may now be in RAM
        assert [cached("bob", start), cached("bob", start + secret[:9]), cached("cy", start + secret)] == [0, 30, 0]
        assert cached("bob", start + secret) <= 39

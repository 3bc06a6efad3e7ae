import asyncio
import threading
from unittest.mock import Mock

import pytest

from tabby_core.api import IMAGE_TYPES, Attachment, Done, EngineError, Job, Media, Output, SetupError
from tabby_core.stepping import threaded_engine
from tabby_core.stepping.engine import SteppingEngine
from tabby_core.stepping.runner import RunnerLostError
from tabby_core.stepping.settings import Sizes, SteppingSettings
from tabby_core.testing.engines import collect
from tests.core.stepping.toy import GREEDY, POISON, ToyRunner, greedy
from tests.support.waiting import wait_until


@pytest.fixture
def runner():
    return ToyRunner(batch=1)


@pytest.fixture
async def engine(runner):
    engine = SteppingEngine(lambda: runner)
    yield engine
    await engine.close()
    assert runner.closed


async def start(engine, prompt, max_tokens=3, **fields):
    output = Output()
    await engine.submit(Job(prompt=prompt, max_tokens=max_tokens, sampling=GREEDY, **fields), output)
    return output


async def run(engine, prompt):
    return await collect(await start(engine, prompt))


def hold(runner):
    """Make passes wait for the second event. The first says that one does."""
    entered, released, forward = threading.Event(), threading.Event(), runner.forward

    def held(feeds):
        entered.set()
        released.wait(30)
        return forward(feeds)

    runner.forward = held
    return entered, released


def lose(feeds):
    raise RunnerLostError("the device is gone")


def test_a_failed_load_raises_in_the_caller():
    def load():
        raise SetupError("no such model")

    with pytest.raises(SetupError, match="no such model"):
        SteppingEngine(load)


async def test_counts_forward_passes(engine):
    assert (await run(engine, [1, 2])).token_ids == greedy([1, 2], 3)
    assert engine.forward_passes == 3


async def test_a_model_that_keeps_failing_is_a_fault_until_it_works(engine):
    for _ in range(3):
        assert engine.fault() is None
        assert isinstance((await run(engine, [POISON])).end, EngineError)
    assert engine.fault() == "the model failed its last 3 jobs"
    assert (await run(engine, [1])).end == Done("length")
    assert engine.fault() is None


async def test_a_pass_that_hangs_is_a_fault(engine, runner, monkeypatch):
    monkeypatch.setattr(threaded_engine, "STUCK_SECONDS", -1)
    entered, released = hold(runner)
    assert engine.fault() is None
    output = await start(engine, [1])
    await asyncio.to_thread(entered.wait)
    assert "a forward pass has run" in engine.fault()
    released.set()
    assert (await collect(output)).end == Done("length")


async def test_an_engine_that_cannot_recover_fails_every_job_and_says_why(engine, runner):
    runner.truncate = lambda *_: 1 / 0
    _, released = hold(runner)
    outputs = [await start(engine, prompt) for prompt in ([POISON], [1])]
    released.set()
    assert [(await collect(output)).end.status for output in outputs] == [503, 503]
    assert "ZeroDivisionError" in engine.fault()
    with pytest.raises(EngineError, match="the engine has stopped"):
        await start(engine, [1])


async def test_a_waiting_image_fails_if_the_model_returns_without_vision(runner):
    runner.media_types, runner.forward = IMAGE_TYPES, lose
    entered, released = hold(runner)
    engine = SteppingEngine(iter([runner, ToyRunner()]).__next__)
    await start(engine, [1])
    await asyncio.to_thread(entered.wait)
    waiting = await start(engine, [0, 0, 1], media=(Media(Attachment(data=b"image"), 0, 2, b"digest"),))
    released.set()
    end = (await collect(waiting)).end
    await engine.close()
    assert isinstance(end, EngineError)
    assert (end.status, "without its vision" in end.message) == (503, True)


async def test_a_lost_runner_is_closed_once_although_later_loads_fail(runner, monkeypatch):
    monkeypatch.setattr(threaded_engine, "RESTART_DELAYS", (0,))
    runner.forward, runner.close = lose, Mock()
    load = Mock(side_effect=[runner, SetupError("no memory"), SetupError("no memory"), ToyRunner()])
    engine = SteppingEngine(load)
    await run(engine, [1])
    await asyncio.to_thread(wait_until, lambda: load.call_count == 4)
    await engine.close()
    assert runner.close.call_count == 1


async def test_a_job_in_the_queue_gets_signs_of_life(engine, runner, monkeypatch):
    monkeypatch.setattr(threaded_engine, "HEARTBEAT_SECONDS", 0)
    _, released = hold(runner)
    await start(engine, [1], 10)
    queued = await start(engine, [2])
    released.set()
    assert not (await collect(queued)).chunks[0].token_ids


async def test_closing_aborts_a_pass_that_keeps_it_waiting(engine, runner):
    entered, released = hold(runner)
    runner.abort, engine._seconds_before_abort = released.set, 0
    await start(engine, [1])
    await asyncio.to_thread(entered.wait)
    await engine.close()
    assert released.is_set()


async def test_a_closed_engine_refuses_jobs(engine):
    await engine.close()
    with pytest.raises(EngineError, match="unloaded"):
        await start(engine, [1])


@pytest.mark.parametrize(
    ("settings", "trained", "context", "cache"),
    [
        ({}, 8192, 8192, 16384),
        ({}, 1_000_000, 32768, 32768),
        ({}, None, 32768, 32768),
        ({"max_seq_len": 100_000}, 1_000_000, 100_000, 100_000),
        ({"cache_size": 4096}, 8192, 4096, 4096),
        ({"cache_size": 200_000}, 131_072, 131_072, 200_000),
    ],
)
def test_sizes(settings, trained, context, cache):
    sizes = Sizes.choose(SteppingSettings(**settings), trained, on_cpu=True)
    assert (sizes.context, sizes.cache) == (context, cache)


def test_the_cache_must_hold_one_sequence():
    with pytest.raises(SetupError, match=r"cache_size \(10\) must be at least max_seq_len \(20\)"):
        Sizes.choose(SteppingSettings(cache_size=10, max_seq_len=20), None, on_cpu=True)

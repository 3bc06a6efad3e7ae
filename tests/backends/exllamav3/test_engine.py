"""Tests the engine's thread: sharing the cache, surviving failures, and taking turns with other models."""

import asyncio
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch

from tabby_backends.exllamav3.lock import LIBRARY_LOCK, FairLock
from tabby_core.api import ContextOverflowError, Done, EngineError, Output
from tabby_core.stepping.model_process import ModelProcess
from tabby_core.stepping.runner import RunnerLostError
from tabby_core.testing.engines import PlanController, collect
from tests.backends.exllamav3.jobs import count_passes, generator, job, load, loaded_model, run
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def quick_restarts(monkeypatch):
    monkeypatch.setattr("tabby_core.stepping.threaded_engine.RESTART_DELAYS", (0.01,))


def wait_for_the_step():
    with LIBRARY_LOCK:
        pass


def refuse(*_, **__):
    raise RuntimeError("the device fell over")


def fail_once(monkeypatch, model, when=lambda: True):
    def forward(*arguments, **options):
        if not when():
            return original(*arguments, **options)
        monkeypatch.setattr(model, "forward", original)
        return refuse()

    original = model.forward
    monkeypatch.setattr(model, "forward", forward)


@pytest.mark.parametrize("prompt", [[], [5, 512], [-1, 5]], ids=str)
def test_a_prompt_that_would_fail_the_batch_is_refused(driver, prompt):
    failed, other = driver.run_together([job(driver, prompt), job(driver)])
    assert (failed.end.status, failed.end.param) == (400, "prompt")
    assert other.completion_tokens == 12


@pytest.mark.parametrize(
    "settings", [{}, {"draft_mode": "ngram", "draft_num_tokens": 7}, {"output_chunking": False}], ids=str
)
def test_a_job_can_fill_the_context_and_no_more(library, tiny, settings):
    with load(tiny, max_seq_len=256, cache_size=256, **settings) as driver:
        assert len(run(driver, [7] * 246, 10)) == 10
        assert len(run(driver, [7] * 255, 1, banned_strings=("zzz",))) == 1
        assert isinstance(driver.run(job(driver, [7] * 256, 1)).end, ContextOverflowError)


def test_a_long_prefill_shows_that_it_is_alive_and_is_then_cached(library, tiny):
    with load(tiny, chunk_size=256) as driver:
        request = job(driver, list(range(2, 302)) * 3, 1)
        first = driver.run(request)
        assert driver.engine.cache_use() == (900, 16384)
        second = driver.run(request)
    assert sum(not chunk.token_ids for chunk in first.chunks) == 4
    assert (first.done.cached_tokens, second.done.cached_tokens) == (0, 899)


@pytest.mark.parametrize(("chunking", "running"), [(True, 3), (False, 1)])
def test_jobs_with_no_limit_share_the_cache_and_free_it_when_cancelled(library, tiny, chunking, running):
    async def scenario(driver):
        outputs = [Output() for _ in range(3)]
        for output in outputs:
            await driver.engine.submit(job(driver, max_tokens=4000), output)
        for output in outputs[:running] * 3:
            await output.take()
        assert generator(driver).num_active_jobs() == running
        for output in outputs:
            output.cancel()

    with load(tiny, output_chunking=chunking, cache_size=4096) as driver:
        driver.wait(scenario(driver))
        run(driver)
        wait_for_the_step()
        stats = generator(driver).get_cache_stats()
        assert (stats["used_tokens"], stats["active_jobs"], stats["pending_jobs"]) == (0, 0, 0)


def test_short_and_cached_prompts_do_not_wait_for_the_pace_of_long_ones(library, tiny, monkeypatch):
    async def scenario():
        await driver.engine.submit(job(driver, max_tokens=4000), busy := Output())
        await busy.take()
        with LIBRARY_LOCK:  # so that all arrive together
            outputs = [Output() for _ in prompts]
            for prompt, output in zip(prompts, outputs, strict=True):
                await driver.engine.submit(job(driver, prompt, 12), output)
        await asyncio.gather(*map(collect, outputs))
        busy.cancel()

    prompts = [[5] * 2500, [6, 7], [8] * 30, [9] * 30]
    with load(tiny, chunk_size=1024) as driver:
        run(driver, prompts[0], 1)
        passes = count_passes(driver, monkeypatch)
        driver.wait(scenario())
    assert [jobs for jobs, _ in passes].count(5) >= 10


def test_steps_wait_for_the_server_only_while_it_has_drafts_or_masks(driver, monkeypatch):
    batch, waited = driver.engine._batch._model, []
    apply = batch._apply
    monkeypatch.setattr(
        batch, "_apply", lambda order, is_current: waited.append(is_current) or apply(order, is_current=is_current)
    )

    class Late(PlanController):
        def mask(self):
            return super().mask() if len(self.accepted) >= 30 else None

    said = run(driver, max_tokens=40, controller=Late([[9, 10]] * 40))
    assert set(said[30:]) <= {9, 10} < set(said) | {9, 10}
    assert not any(waited[12:28])
    assert all(waited[32:38])


def test_requeueing_does_not_change_the_output(driver, monkeypatch):
    prompt = list(range(2, 242))
    whole = run(driver, prompt, 40, min_tokens=30, frequency_penalty=0.5)
    monkeypatch.setattr("tabby_backends.exllamav3.job_bridge.OUTPUT_CHUNK", 4)
    assert run(driver, prompt, 40, min_tokens=30, frequency_penalty=0.5) == whole


def test_a_failed_prefill_ends_one_job(driver, monkeypatch):
    model, before = loaded_model(driver).model, generator(driver)
    prefill = model.prefill
    poisoned = [99] * 50
    monkeypatch.setattr(
        model, "prefill", lambda input_ids, params: (refuse if 99 in input_ids else prefill)(input_ids, params)
    )

    other, failed = driver.run_together([job(driver, [8, 9, 10]), job(driver, poisoned)])

    assert "the device fell over" in failed.end.message
    assert other.completion_tokens == 12
    assert generator(driver) is before


@pytest.mark.parametrize("broken_part", ["second GPU", "tensor-parallel worker", "expert worker"])
def test_a_prefill_that_fails_on_dead_hardware_loads_the_model_again(driver, library, monkeypatch, caplog, broken_part):
    model, dead = loaded_model(driver).model, SimpleNamespace(is_alive=lambda: False)
    with monkeypatch.context() as broken:
        broken.setattr(library.Job, "prefill", refuse)
        if broken_part == "second GPU":
            broken.setattr(model, "active_devices", [0, 1])
            broken.setattr(torch.cuda, "synchronize", lambda device=None: device == 1 and refuse())
        elif broken_part == "tensor-parallel worker":
            broken.setattr(model, "mp_children", [None, dead])
        else:
            broken.setattr(model.config, "moe_cpu_hosts", {"text": SimpleNamespace(proc=dead)}, raising=False)
        assert driver.run(job(driver)).end.status == 500
        wait_until(lambda: loaded_model(driver).model is not model or driver.engine.fault())

    wait_until(lambda: driver.engine.fault() is None)
    assert len(run(driver)) == 12
    assert loaded_model(driver).model is not model
    assert ("fell over" if broken_part == "second GPU" else "worker process") in caplog.text


def test_a_failed_step_ends_the_running_jobs_and_spares_the_waiting(library, tiny, monkeypatch):
    with load(tiny, max_batch_size=1) as driver:
        expected, before = run(driver), generator(driver)
        fail_once(monkeypatch, loaded_model(driver).model, when=lambda: before.num_pending_jobs() == 2)

        async def scenario():
            outputs = [Output() for _ in range(3)]
            for output, length in zip(outputs, (4000, 12, 12), strict=True):
                await driver.engine.submit(job(driver, max_tokens=length), output)
            return await asyncio.gather(*map(collect, outputs))

        failed, *spared = driver.wait(scenario())

        assert isinstance(failed.end, EngineError)
        assert [outcome.token_ids for outcome in spared] == [expected, expected]
        assert generator(driver) is not before
        assert driver.engine.fault() is None


def test_a_generator_that_fails_before_it_starts_a_job_does_not_retry_for_ever(driver, library, monkeypatch):
    monkeypatch.setattr(library.Generator, "iterate", refuse)
    assert isinstance(driver.run(job(driver)).end, EngineError)


def test_an_engine_that_cannot_recover_says_so_until_it_can(driver, library, monkeypatch):
    expected = run(driver)
    with monkeypatch.context() as broken:
        broken.setattr(library.Generator, "__init__", refuse)
        broken.setattr(library.Model, "forward", refuse)
        assert driver.run(job(driver)).end.status == 500
        assert driver.run(job(driver)).end.status == 503
        assert "the device fell over" in driver.engine.fault()

    wait_until(lambda: driver.engine.fault() is None)
    assert run(driver) == expected


def test_a_crash_of_the_models_process_ends_the_running_job_and_spares_the_waiting(driver, tiny, monkeypatch):
    async def scenario():
        outputs = [Output(), Output()]
        await isolated.engine.submit(job(driver, max_tokens=8000), outputs[0])
        await isolated.engine.submit(job(driver, controller=PlanController(plan, forces=True)), outputs[1])
        await outputs[0].take()
        psutil.Process(first_process).kill()
        return await asyncio.gather(*map(collect, outputs))

    plan, calls, start_call = [[9], [9], [10, 11], [12]], [], ModelProcess.start_call
    monkeypatch.setattr(ModelProcess, "start_call", lambda *words: calls.append(words[1]) or start_call(*words))
    with load(tiny, isolate=True, max_batch_size=1) as isolated:
        first_process = isolated.engine.process_id
        failed, spared = isolated.wait(scenario())
        second_process = isolated.engine.process_id

    assert calls.count("use_one_cpu_thread") == 2
    assert (failed.end.status, "signal 9" in failed.end.message) == (503, True)
    assert spared.token_ids == run(driver, controller=PlanController(plan))
    assert second_process != first_process
    assert not psutil.pid_exists(second_process)


def test_a_job_that_ends_just_before_a_crash_gets_its_end(driver, monkeypatch):
    def crash_at_an_end(question, reply):
        def lost(_order):
            raise RunnerLostError("the process is gone")

        answer(question, lost if any(isinstance(given[0], Done) for _, _, given in question.events) else reply)

    answer = driver.engine._answer
    monkeypatch.setattr(driver.engine, "_answer", crash_at_an_end)
    run(driver)  # The engine's next call gets the patched method.
    long, short = driver.run_together([job(driver, max_tokens=8000), job(driver, max_tokens=5)])
    assert (isinstance(long.end, EngineError), short.completion_tokens) == (True, 5)


def test_a_step_that_hangs_is_a_fault_and_leaves_the_event_loop_free(driver, monkeypatch):
    model = loaded_model(driver).model
    entered, released, forward = threading.Event(), threading.Event(), model.forward

    def hang(**arguments):
        entered.set()
        released.wait(60)
        return forward(**arguments)

    async def scenario():
        outcome = asyncio.ensure_future(driver.outcome(job(driver)))
        await asyncio.to_thread(entered.wait, 60)
        fault = driver.engine.fault()
        released.set()
        return fault, await outcome

    monkeypatch.setattr(model, "forward", hang)
    monkeypatch.setattr("tabby_core.stepping.threaded_engine.STUCK_SECONDS", -1)
    fault, outcome = driver.wait(scenario())
    assert "has run for over" in fault
    assert outcome.completion_tokens == 12


def test_two_models_take_turns(driver, tiny, monkeypatch):
    events = []

    def record(name, model):
        def forward(**arguments):
            events.append(name)
            logits = original(**arguments)
            events.append(name)
            return logits

        original = model.forward
        monkeypatch.setattr(model, "forward", forward)

    async def start():
        output = Output()
        await driver.engine.submit(job(driver, max_tokens=4000), output)
        await output.take()
        return output

    with load(tiny) as other:
        record("busy", loaded_model(driver).model)
        record("other", loaded_model(other).model)
        busy = driver.wait(start())
        assert len(run(other)) == 12
        busy.cancel()

    with LIBRARY_LOCK:  # A cancelled job may take another step, which must not be seen half done.
        assert set(events) == {"busy", "other"}
        assert events[::2] == events[1::2]  # Each pass ends before the next begins.


def test_a_thread_that_waits_gets_the_next_turn():
    lock, order = FairLock(), []

    def take_one():
        with lock:
            order.append("waiter")

    waiter = threading.Thread(target=take_one)
    with lock:
        waiter.start()
        while not lock._next.locked():
            assert waiter.is_alive()
        lock.yield_to_waiter()
        order.append("holder")
    waiter.join()
    assert order == ["waiter", "holder"]


def test_closing_frees_the_weights_and_refuses_more_jobs(library, tiny):
    with load(tiny) as driver:
        driver.wait(driver.close())
        assert all(module.device is None for module in loaded_model(driver).model.modules)
        assert driver.run(job(driver)).end.status == 503


def test_callers_take_turns(library, tiny):
    async def scenario():
        outputs = [Output() for _ in names]
        with LIBRARY_LOCK:  # so that all are queued before the second step
            for name, output in zip(names, outputs, strict=True):
                asked = job(driver, max_tokens=4, caller=name[0], on_start=lambda name=name: started.append(name))
                await driver.engine.submit(asked, output)
        await asyncio.gather(*map(collect, outputs))

    names, started = ["a1", "a2", "a3", "a4", "b1", "b2"], []
    with load(tiny, max_batch_size=1) as driver:
        driver.wait(scenario())
    assert started == ["a1", "b1", "a2", "b2", "a3", "a4"]

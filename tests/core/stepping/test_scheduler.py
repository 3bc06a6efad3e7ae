import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_core.api import Done, EngineError, Sampling
from tabby_core.testing.engines import PlanController
from tests.core.stepping.toy import POISON, Bench, greedy, text

jobs = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2),
        "length": st.integers(1, 70),
        "continues": st.booleans(),
        "max_tokens": st.integers(1, 30),
        "forced_from": st.sampled_from([0, 2, 30, 30]),
        "then_steps": st.sampled_from([0, 0, 1, 3, 40]),
        "fate": st.sampled_from(["runs", "runs", "runs", "cancelled", "poisoned"]),
    }
)


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("shares_copies", [True, False])
@given(
    jobs=st.lists(jobs, min_size=4, max_size=12),
    cache=st.sampled_from([110, 170, 1000]),
    chunk=st.sampled_from([1, 7, 64]),
    batch=st.sampled_from([1, 2, 5]),
)
def test_any_workload_gives_each_job_what_it_would_get_alone(rewinds, shares_copies, jobs, cache, chunk, batch):
    bench = Bench(rewinds=rewinds, shares_copies=shares_copies, context=110, cache=cache, chunk=chunk, batch=batch)
    started, last_turn = [], []
    for job in jobs:
        prompt = [*last_turn[:75], 1] if job["continues"] else text(job["seed"], job["length"])
        reply = greedy(prompt, job["max_tokens"])
        plan = [[token] if index >= job["forced_from"] else [token, POISON] for index, token in enumerate(reply)]
        last_turn, controller = prompt + reply, PlanController(plan, forces=True)
        poison = [POISON] if job["fate"] == "poisoned" else []
        output = bench.add(prompt + poison, job["max_tokens"], controller=controller)
        started.append((job["fate"], output, reply))
        bench.step(job["then_steps"])
        output.cancelled = job["fate"] == "cancelled"
    bench.finish()

    for fate, output, expected in started:
        if fate == "runs":
            assert (output.token_ids, output.end.reason) == (expected, "length")
        elif fate == "poisoned":
            assert isinstance(output.end, EngineError)
            assert "MemoryError: poisoned" in output.end.message


def test_sequences_decode_in_one_pass():
    bench = Bench()
    for seed in range(4):
        bench.add(text(seed, 5), 10)
    bench.finish()
    assert bench.scheduler.forward_passes == 10


def test_a_long_prompt_neither_starves_decoding_nor_goes_silent(monkeypatch):
    monkeypatch.setattr("tabby_core.stepping.job_state.CHUNK_SECONDS", 0)
    bench = Bench(chunk=32)
    talker = bench.add(text(0, 5), 100)
    bench.step()
    reader = bench.add(text(1, 300), 1)
    bench.step(10)
    assert len(talker.token_ids) == 10
    assert [list(chunk.token_ids) for chunk in reader.chunks] == [[]] * 10
    assert all(sum(len(feed.tokens) for feed in feeds) == 2 + 32 // 4 for feeds in bench.runner.passes[1:])


def test_a_short_prompt_overtakes_a_long_one():
    bench = Bench(chunk=32)
    long, short = bench.add(text(0, 300), 1), bench.add(text(1, 10), 1)
    bench.step()
    assert (long.end, short.end) == (None, Done("length"))


def test_cancelling_in_prefill_stops_the_work_and_keeps_what_was_read():
    bench = Bench(chunk=32)
    output = bench.add(text(0, 300), 5)
    bench.step(2)
    output.cancelled = True
    read = bench.runner.tokens_computed
    bench.finish()
    assert bench.runner.tokens_computed == read < 300
    assert bench.run(text(0, 300), 5).end.cached_tokens == read


def test_a_job_cancelled_in_the_queue_never_runs():
    bench = Bench(batch=1)
    bench.add(text(0, 5), 3)
    bench.add(text(1, 50), 3).cancelled = True
    bench.finish()
    assert bench.runner.tokens_computed == 5 + 2


def test_jobs_that_may_each_fill_the_cache_run_together_and_take_turns_when_they_do():
    bench = Bench(context=120, cache=120)
    sampling = Sampling(seed=1)
    outputs = [bench.add(text(seed, 10), None, sampling) for seed in range(3)]
    bench.step()
    assert all(output.token_ids for output in outputs)
    bench.finish()
    for seed, output in enumerate(outputs):
        assert output.token_ids == Bench().run(text(seed, 10), 110, sampling=sampling).token_ids
        assert output.end == Done("length", cached_tokens=0)


def test_a_copy_that_fails_ends_only_the_job_that_needed_it():
    def no_memory(*_):
        raise MemoryError

    bench = Bench()
    first = bench.add(text(0, 30), 10)
    bench.step()
    bench.runner.copy = no_memory
    second = bench.run(text(0, 30), 10)
    assert isinstance(second.end, EngineError)
    assert first.token_ids == greedy(text(0, 30), 10)

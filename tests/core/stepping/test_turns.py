"""Callers take turns on the step loop, and a pause changes no output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.core.stepping.toy import Bench, greedy, text

each_kind = pytest.mark.parametrize("rewinds", [True, False], ids=["rewinds", "recurrent"])


def steps_until_end(bench, output):
    steps = 0
    while output.end is None:
        bench.step()
        steps += 1
    return steps


@each_kind
def test_a_second_caller_does_not_wait_for_a_full_batch_and_nothing_is_computed_twice(rewinds):
    bench = Bench(batch=2, rewinds=rewinds)
    flood = [bench.add(text(seed, 5), 40, caller="ann") for seed in range(14)]
    bench.step(3)
    assert steps_until_end(bench, bench.add(text(20, 5), 2, caller="bob")) == 2
    bench.finish()
    assert [output.token_ids for output in flood] == [greedy(text(seed, 5), 40) for seed in range(14)]
    assert bench.runner.tokens_computed == 14 * (5 + 39) + 5 + 1


def test_with_one_place_callers_alternate_and_each_keeps_its_own_order():
    bench, started = Bench(batch=1), []
    for seed, name in enumerate(["a1", "a2", "a3", "a4", "b1", "b2", "c1"]):
        bench.add(text(seed, 5), 3, caller=name[0], on_start=lambda name=name: started.append(name))
    bench.finish()
    assert started == ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]


def test_a_caller_who_fills_the_cache_makes_room_for_another():
    bench = Bench(batch=8, context=200, cache=330, chunk=300)
    for seed in range(12):
        bench.add(text(seed, 80), 100, caller="ann")
    bench.step(3)
    assert len(bench.scheduler.roster.running) == 3
    assert steps_until_end(bench, bench.add(text(20, 70), 1, caller="bob")) == 1


def test_when_the_cache_runs_out_the_busiest_caller_pauses():
    bench = Bench(batch=4, context=150, cache=200)
    for seed in range(3):
        bench.add(text(seed, 10), 100, caller="ann")
    bench.step()
    assert steps_until_end(bench, bench.add(text(9, 5), 60, caller="bob")) == 60


@each_kind
@given(
    jobs=st.lists(st.tuples(st.sampled_from("aaabc"), st.integers(1, 60), st.integers(1, 40), st.integers(0, 3))),
    cache=st.sampled_from([110, 170, 1000]),
    batch=st.sampled_from([1, 2, 5]),
)
def test_any_mix_of_callers_gets_what_each_would_get_alone(rewinds, jobs, cache, batch):
    bench, outputs = Bench(rewinds=rewinds, context=110, cache=cache, batch=batch), []
    for caller, length, count, steps in jobs:
        outputs.append(bench.add(text(length % 3, length), count, caller=caller, cache_scope=caller))
        bench.step(steps)
    bench.finish()
    assert [one.token_ids for one in outputs] == [greedy(text(length % 3, length), n) for _, length, n, _ in jobs]

"""Tests how much of a prompt the prefix cache finds, and what it evicts."""

import pytest
from msgspec import structs

from tabby_core.stepping.prefix_cache import PrefixCache
from tabby_core.stepping.scheduler import Scheduler
from tests.core.stepping.toy import Bench, greedy, text

any_model = pytest.mark.parametrize("rewinds", [True, False])


@any_model
def test_a_second_turn_finds_the_first_prompt_and_its_reply(rewinds):
    bench = Bench(rewinds=rewinds)
    turn = text(0, 50) + bench.run(text(0, 50), 20).token_ids
    bench.run(text(1, 50), 20)
    assert bench.run(turn + text(2, 10), 1).end.cached_tokens == len(turn) - 1


@any_model
def test_a_turn_that_rewrites_the_last_reply_finds_the_prompt(rewinds):
    bench = Bench(rewinds=rewinds)
    bench.run(text(0, 100), 20)
    for seed in (1, 2):
        assert bench.run(text(0, 97) + text(seed, 9), 1).end.cached_tokens >= 100 - 8


@any_model
def test_conversations_come_to_share_a_system_prompt(rewinds):
    bench = Bench(rewinds=rewinds)
    cached = [bench.run(text(0, 60) + text(seed, 40), 5).end.cached_tokens for seed in (1, 2, 3)]
    assert cached == [0, 60 if rewinds else 0, 60]


@pytest.mark.parametrize(("edit", "cached"), [(30, 0), (60, 60), (97, 97)])
def test_a_runner_that_can_sometimes_rewind_is_asked(edit, cached):
    bench = Bench()  # Its runner accepts any cut, so that this test decides which ones to allow.
    runner, truncate, copy = bench.runner, bench.runner.truncate, bench.runner.copy

    def allowing(method):
        def call(*arguments):
            runner.rewinds = arguments[-1] >= 50
            method(*arguments)
            runner.rewinds = False

        return call

    runner.rewinds, runner.can_rewind = False, lambda _slot, length: length >= 50
    runner.truncate, runner.copy = allowing(truncate), allowing(copy)
    bench.run(text(0, 100), 1)
    prompt = text(0, edit) + text(1, 9)
    output = bench.run(prompt, 5)
    assert (output.end.cached_tokens, output.token_ids) == (cached, greedy(prompt, 5))


@any_model
def test_one_spare_slot_is_enough_for_a_full_batch(rewinds):
    bench = Bench(rewinds=rewinds)
    bench.runner.sizes = structs.replace(bench.runner.sizes, spare_slots=1)
    bench.scheduler = Scheduler(bench.runner, PrefixCache(bench.runner), [])
    prompts = [text(0, 40) + text(seed % 5, 20 + seed) for seed in range(12)]
    outputs = [bench.add(prompt, 6) for prompt in prompts]
    bench.finish()
    assert [output.token_ids for output in outputs] == [greedy(prompt, 6) for prompt in prompts]
    assert max(feed.slot for feeds in bench.runner.passes for feed in feeds) == 4


def test_a_branch_leaves_the_conversation_that_it_came_from():
    bench = Bench()
    bench.run(text(0, 200), 1)
    assert bench.run(text(0, 50) + text(1, 10), 1).end.cached_tokens == 50
    assert bench.run(text(0, 210), 1).end.cached_tokens == 200


@any_model
def test_choices_of_one_prompt_read_it_once(rewinds):
    bench = Bench(rewinds=rewinds)
    for _ in range(4):
        bench.add(text(0, 150), 10)
    bench.finish()
    assert bench.runner.tokens_computed <= 150 + 4 * (16 + 10)


def test_a_shared_prefix_is_counted_once_where_copies_are_free():
    bench = Bench(shares_copies=True, cache=400, chunk=400)
    outputs = [bench.add(text(0, 300), 10) for _ in range(4)]
    bench.step(2)
    assert all(output.token_ids for output in outputs)


def test_the_least_recently_used_is_evicted():
    bench = Bench(context=110, cache=250)
    for seed in (0, 1, 0, 2):
        bench.run(text(seed, 100), 1)
    assert [bench.run(text(seed, 100), 1).end.cached_tokens for seed in (0, 1)] == [99, 0]


def test_a_long_conversation_gives_up_only_its_end():
    bench = Bench(context=1000, cache=1000)
    bench.run(text(0, 950), 1)
    bench.run(text(1, 100), 1)
    assert bench.run(text(0, 950), 1).end.cached_tokens > 600

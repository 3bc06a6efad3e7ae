"""No cache of the step loop serves one scope with the work of another."""

import pytest

from tabby_core.stepping.draft_model import DraftModel
from tests.core.stepping.toy import VOCAB_SIZE, Bench, ToyRunner, greedy, text

SECRET = text(1, 300)
each_kind = pytest.mark.parametrize("rewinds", [True, False], ids=["rewinds", "recurrent"])


def cached(bench, scope):
    output = bench.run(SECRET, 5, cache_scope=scope)
    assert output.token_ids == greedy(SECRET, 5)
    return output.cached_tokens


@each_kind
def test_a_finished_prompt_serves_only_its_scope(rewinds):
    bench = Bench(rewinds=rewinds, cache=4000)
    assert [cached(bench, scope) for scope in ("ann", "bob", "")] == [0, 0, 0]
    assert min(cached(bench, scope) for scope in ("ann", "bob", "")) > 290


def test_a_job_neither_waits_for_nor_copies_the_running_prompt_of_another_scope():
    def passes_and_cached(guess):
        bench = Bench()
        bench.add(SECRET, 50, cache_scope="ann")
        bench.step(2)
        output = bench.add(guess, 1, cache_scope="bob")
        while output.end is None:
            bench.step()
        return bench.scheduler.forward_passes, output.cached_tokens

    assert passes_and_cached(SECRET) == passes_and_cached(text(2, 300))


@each_kind
def test_a_stored_prompt_serves_only_its_scope_after_a_restart(tmp_path, rewinds):
    for scope, is_found in (("ann", False), ("bob", False), ("", False), ("ann", True), ("bob", True), ("", True)):
        bench = Bench(disk=tmp_path, rewinds=rewinds)
        assert (cached(bench, scope) > 0) == is_found
        bench.scheduler.cache.save_idle()


def test_a_draft_model_reads_a_prompt_again_for_another_scope():
    runner = ToyRunner()
    model, work = DraftModel(runner, VOCAB_SIZE, 1), []
    for scope in ("ann", "ann", "bob"):
        before = runner.tokens_computed
        model.draft(SECRET, 1, scope)
        work.append(runner.tokens_computed - before)
    assert work == [300, 1, 300]

"""Tests that the library's pages serve only the cache scope that filled them."""

import pytest

from tests.backends.exllamav3.jobs import job, load


@pytest.mark.parametrize("length", [40, 256, 600])
def test_whole_and_partial_pages_serve_only_their_scope(library, tiny, length):
    prompt = [2 + index % 200 for index in range(length)]
    with load(tiny, max_seq_len=1024, cache_size=4096) as driver:
        first, again = (
            [driver.run(job(driver, prompt, 3, cache_scope=scope)) for scope in ("ann", "bob", "")] for _ in range(2)
        )
    assert [outcome.done.cached_tokens for outcome in first + again] == [0] * 3 + [length - 1] * 3
    assert len({tuple(outcome.token_ids) for outcome in first + again}) == 1


def test_a_page_that_a_reply_completes_serves_only_its_scope(driver):
    prompt = [2 + index % 100 for index in range(250)]
    turn = prompt + driver.run(job(driver, prompt, 12, cache_scope="ann")).token_ids
    cached = [driver.run(job(driver, turn, 1, cache_scope=scope)).done.cached_tokens for scope in ("", "bob", "ann")]
    assert cached == [0, 0, len(turn) - 1]


def test_jobs_that_run_together_share_no_page(driver):
    prompt = [3 + index % 50 for index in range(300)]
    outcomes = driver.run_together([job(driver, prompt, 8, cache_scope=scope) for scope in ("a", "b", "c")])
    assert [outcome.done.cached_tokens for outcome in outcomes] == [0, 0, 0]

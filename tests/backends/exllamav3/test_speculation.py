"""Tests that a drafter's drafts save passes, change no output, and are counted."""

import pytest

from tabby_core.api import Draft, Output
from tabby_core.testing.engines import PlanController
from tests.backends.exllamav3.drafts import Knowing, equal_times, run_counted  # noqa: F401
from tests.backends.exllamav3.jobs import count_passes, job, load, run
from tests.backends.exllamav3.weights.models import write_random_with_mtp


def prompt_with_clear_choices(driver, length, max_tokens):
    """Return a prompt whose greedy reply has no near-tie, which rounding in a wider pass could decide the other way."""
    for first in range(2, 60):
        prompt = list(range(first, first + length))
        steps = driver.run(job(driver, prompt, max_tokens, logprobs=2)).logprobs
        if all(step.alternatives[0][1] - step.alternatives[1][1] > 0.015 for step in steps):
            return prompt
    pytest.fail("every prompt that was tried has a near-tie in its reply")


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_drafts_give_the_same_output_in_fewer_passes_across_a_requeue(drafting, monkeypatch, temperature):
    monkeypatch.setattr("tabby_backends.exllamav3.job_bridge.OUTPUT_CHUNK", 8)
    prompt = prompt_with_clear_choices(drafting, length=228, max_tokens=40)
    request = {"prompt": prompt, "max_tokens": 40, "temperature": temperature, "seed": 1}
    expected = run(drafting, **request)
    passes, drafter = count_passes(drafting, monkeypatch), Knowing(expected)

    token_ids, drafted, accepted = run_counted(drafting, job(drafting, **request, drafter=drafter))

    assert drafting.engine.takes_drafter
    assert token_ids == drafter.finished == expected
    assert all(output == expected[: len(output)] for output in drafter.seen)
    assert len(passes) <= 20
    assert drafted > accepted >= len(expected) - len(passes)  # With MTP, reading a prompt is a pass too.


def test_drafts_shrink_as_the_batch_fills(driver, monkeypatch):
    expected = run(driver, max_tokens=20)
    passes = count_passes(driver, monkeypatch)
    outcomes = driver.run_together([job(driver, max_tokens=20, drafter=Knowing(expected)) for _ in range(6)])
    assert [outcome.token_ids for outcome in outcomes] == [expected] * 6
    assert any(jobs > 2 and width > 1 for jobs, width in passes)
    assert max(jobs * width for jobs, width in passes) <= 32


def test_a_recurrent_model_needs_a_quarter_of_the_passes_for_forced_or_copied_tokens(library, tmp_path, monkeypatch):
    with load(write_random_with_mtp(tmp_path / "m"), draft_mode="disabled") as driver:
        expected = run(driver, max_tokens=32)
        passes = count_passes(driver, monkeypatch)
        for help_ in (
            {"controller": PlanController([[t] for t in expected], forces=True)},
            {"drafter": Knowing(expected)},
        ):
            passes.clear()
            assert run(driver, max_tokens=32, **help_) == expected
            assert len(passes) <= 8


def test_a_pass_has_only_widths_that_the_load_has_compiled(driver, monkeypatch):
    plan = [step for length in (2, 4, 5, 6) for step in [[9]] * length + [[10, 11]]]
    expected = run(driver, max_tokens=28)
    passes = count_passes(driver, monkeypatch)
    run(driver, max_tokens=len(plan), controller=PlanController(plan, forces=True))
    run(driver, max_tokens=28, drafter=Knowing(expected))
    assert {4, 8, 16} <= {width for _, width in passes} <= {1, 2, 4, 8, 16}


def test_forced_tokens_leave_a_draft_model_as_good_in_the_next_turn(library, tiny):
    forced = list(range(40, 100))

    def accepted_after(**options):
        with load(tiny, draft_model_name=str(tiny)) as driver:
            run(
                driver,
                [5, 6],
                len(forced),
                controller=PlanController([[token] for token in forced], forces=True),
                **options,
            )
            _, drafted, accepted = run_counted(driver, job(driver, [5, 6, *forced], 30))
        return accepted / drafted

    assert accepted_after() >= 0.9 * accepted_after(cache_scope="another")


def test_drafts_that_cost_more_than_they_save_are_not_verified(driver, monkeypatch):
    times = {rows: float(rows) for rows in range(1, 17)}
    monkeypatch.setattr("tabby_backends.exllamav3.generator.PassTimes.measured", lambda *_: times)
    expected = run(driver)
    assert run_counted(driver, job(driver, drafter=Knowing(expected))) == (expected, 0, 0)


def test_rejected_drafts_leave_no_trace_in_adaptive_p(driver):
    for seed in range(3):
        request = {"max_tokens": 30, "temperature": 1.0, "seed": seed, "adaptive_target": 0.3, "top_k": 5}
        expected = run(driver, **request)
        assert run(driver, **request, drafter=Knowing(expected)) == expected


def test_a_cancelled_reply_is_kept_for_later_drafts(driver):
    async def scenario():
        await driver.engine.submit(job(driver, max_tokens=4000, drafter=drafter), output := Output())
        while not any(chunk.token_ids for chunk in await output.take()):
            pass
        output.cancel()

    drafter = Knowing([])
    driver.wait(scenario())
    assert run(driver)[0] == drafter.finished[0]


def test_a_mask_holds_against_a_draft(driver):
    assert run(driver, controller=PlanController([[9]] * 12), drafter=Knowing([7] * 12)) == [9] * 12


@pytest.mark.parametrize("propose", [lambda *_: Draft([10**6], [1.0]), lambda *_: 1 / 0], ids=["unknown id", "raises"])
def test_a_broken_drafter_fails_no_job(driver, propose):
    drafter = Knowing([])
    drafter.propose = propose
    assert run(driver, drafter=drafter) == run(driver)


def test_the_librarys_drafts_are_counted_and_forced_tokens_are_not(driver, tiny):
    forced = job(driver, controller=PlanController([[9]] * 12, forces=True))
    assert run_counted(driver, forced) == ([9] * 12, 0, 0)
    with load(tiny, draft_model_dir=str(tiny.parent), draft_model_name="tiny") as drafting:
        _, drafted, accepted = run_counted(drafting, job(drafting))
    assert drafted >= accepted > 0

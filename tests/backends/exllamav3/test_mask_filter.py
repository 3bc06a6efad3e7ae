"""Tests that a mask holds while the library drafts, requeues and rewinds, and that forced tokens share passes."""

import random
from math import inf

import pytest

from tabby_core.api import ApiError, EngineError
from tabby_core.testing.engines import PlanController
from tests.backends.exllamav3.jobs import STOP, count_passes, generator, job, load, run, spell, token


def letters(driver, text):
    return [token(driver, letter) for letter in text]


def test_a_controller_that_comes_and_goes_holds_across_a_requeue(drafting, monkeypatch):
    monkeypatch.setattr("tabby_backends.exllamav3.job_bridge.OUTPUT_CHUNK", 8)
    choices = letters(drafting, "ab")

    class Intermittent(PlanController):
        def mask(self):
            return super().mask() if len(self.accepted) % 10 < 7 else None

    controller = Intermittent([choices] * 60)
    started = generator(drafting).pagetable.metrics["alloc_pages"]
    said = run(drafting, choices * 115, 60, controller=controller, temperature=0.5, seed=1)

    assert controller.accepted == said
    assert len(said) == 60
    assert {token_id for step, token_id in enumerate(said) if step % 10 < 7} <= set(choices)
    assert set(said) - set(choices)
    assert generator(drafting).pagetable.metrics["alloc_pages"] - started >= 3  # It took one page, and then two.


@pytest.mark.parametrize("seed", range(2))
def test_a_controller_follows_banned_string_rewinds(drafting, seed):
    class Counting(PlanController):
        rewound = 0

        def rewind(self, count):
            self.rewound += count
            super().rewind(count)

    plan = [letters(drafting, random.Random(step).choice(["abc", "abd"])) for step in range(40)]
    controller = Counting(plan)
    options = {"banned_strings": ("AB", "bba", "aa"), "temperature": 3.0, "seed": seed}
    said = run(drafting, max_tokens=40, controller=controller, **options)

    assert controller.rewound
    assert controller.accepted[:40] == said
    assert all(token_id in allowed for token_id, allowed in zip(said, plan, strict=True))
    assert not any(banned in spell(drafting, said) for banned in ("ab", "bba", "aa"))


def test_a_rewind_over_half_a_character_keeps_output_and_grammar_in_step(drafting):
    a, b, first, second = (token(drafting, piece) for piece in (b"a", b"b", b"\xc3", b"\xa9"))
    controller = PlanController([[a, b], [first], [second], [STOP]])
    options = {"banned_strings": ("aé",), "logit_bias": {a: 50.0}, "stop_token_ids": frozenset({STOP})}

    said = run(drafting, controller=controller, **options)

    assert spell(drafting, said) == "bé"
    assert controller.accepted == [*said, STOP]


@pytest.mark.parametrize("ban", ["banned_tokens", "allowed_tokens", "banned_strings", "logit_bias"])
def test_a_ban_on_all_that_a_grammar_allows_ends_that_job_alone(drafting, ban):
    a, b = letters(drafting, "ab")
    value = {"banned_tokens": (b,), "allowed_tokens": (a,), "banned_strings": ("b",), "logit_bias": {b: -inf}}[ban]
    stuck = job(drafting, controller=PlanController([[a], [a], [b]]), **{ban: value})
    before = generator(drafting)

    first, failed, last = drafting.run_together([job(drafting), stuck, job(drafting)])

    assert (failed.end.status, ban in failed.end.message) == (400, True)
    assert set(failed.token_ids) <= {a}
    assert first.completion_tokens == last.completion_tokens == 12
    assert generator(drafting) is before


@pytest.mark.parametrize("method", ["mask", "forced", "accept", "rewind"])
def test_a_bug_in_a_controller_ends_its_job_alone(driver, method):
    a, b = letters(driver, "ab")
    controller = PlanController([[a, b]] * 12)
    setattr(controller, method, lambda *_: 1 / 0)
    broken = job(driver, controller=controller, banned_strings=("a",), logit_bias={a: 50.0})

    failed, other = driver.run_together([broken, job(driver)])

    assert isinstance(failed.end, EngineError)
    assert "division by zero" in failed.end.message
    assert other.completion_tokens == 12


def test_forced_tokens_share_passes_and_leave_the_same_state(drafting, monkeypatch):
    forced = letters(drafting, "Forced tokens come in rather few passes")
    plan, prompt = [[token_id] for token_id in forced], list(range(2, 240))  # The reply crosses a page boundary.
    expected = drafting.run(job(drafting, prompt, len(forced) + 4, controller=PlanController(plan), logprobs=0))
    passes, controller = count_passes(drafting, monkeypatch), PlanController(plan, forces=True)

    outcome = drafting.run(job(drafting, prompt, len(forced) + 4, controller=controller, logprobs=0))

    assert outcome.token_ids == controller.accepted == expected.token_ids
    logprobs = [[entry.logprob for entry in each.logprobs] for each in (outcome, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.05)
    assert len(passes) <= len(forced) // 3


def test_forced_tokens_leave_the_other_jobs_in_the_batch_unchanged(drafting, monkeypatch):
    monkeypatch.setattr("tabby_backends.exllamav3.job_bridge.OUTPUT_CHUNK", 8)
    forced = letters(drafting, "Forced tokens come in rather few passes")
    free = job(drafting, max_tokens=30, temperature=0.7, seed=3)
    controller = PlanController([[token_id] for token_id in forced], forces=True)
    expected = drafting.run(free).token_ids

    first, held, last = drafting.run_together(
        [free, job(drafting, [7] * 240, len(forced), controller=controller), free]
    )

    assert (first.token_ids, held.token_ids, last.token_ids) == (expected, forced, expected)


@pytest.mark.parametrize("settings", [{}, {"output_chunking": False}, {"fast_forward": False}], ids=str)
def test_forced_tokens_can_fill_the_context(library, tiny, monkeypatch, settings):
    with load(tiny, max_seq_len=254, **settings) as driver:
        passes = count_passes(driver, monkeypatch)
        assert run(driver, [7] * 244, 10, controller=PlanController([[9]] * 99, forces=True)) == [9] * 10
    assert len(passes) == (2 if settings.get("fast_forward", True) else 10)


def test_a_large_batch_gets_shorter_forced_drafts(driver, monkeypatch):
    passes = count_passes(driver, monkeypatch)
    outcomes = driver.run_together([job(driver, controller=PlanController([[9]] * 12, forces=True)) for _ in range(12)])
    assert [outcome.token_ids for outcome in outcomes] == [[9] * 12] * 12
    assert max(jobs * width for jobs, width in passes) <= 32


def test_a_forced_token_outside_the_vocabulary_ends_its_job_alone(driver):
    broken = job(driver, controller=PlanController([[9], [10_000]], forces=True))
    failed, other = driver.run_together([broken, job(driver)])
    assert (failed.end.status, other.completion_tokens) == (400, 12)


def test_a_step_without_a_mask_uploads_none(driver, library, monkeypatch):
    masks = []
    forward = library.CustomSampler.forward

    def spy(*arguments, logit_mask):
        masks.append(logit_mask)
        return forward(*arguments, logit_mask=logit_mask)

    free = run(driver)
    monkeypatch.setattr(library.CustomSampler, "forward", spy)

    assert run(driver, controller=PlanController([free[:1]])) == free
    assert [mask is not None for mask in masks] == [True] + [False] * 11


def test_a_mask_cannot_allow_a_token_that_the_tokenizer_lacks(driver):
    padding = driver.engine.vocab_size - 1
    outcome = driver.run(job(driver, controller=PlanController([[padding, 10_000]])))
    assert isinstance(outcome.end, ApiError)


@pytest.mark.parametrize("option", [{"min_tokens": 10}, {"ban_eos_token": True}], ids=str)
def test_a_finished_grammar_may_stop_early(driver, option):
    (a,) = letters(driver, "a")
    controller = PlanController([[a, STOP], [STOP]])
    stopping = {"stop_token_ids": frozenset({STOP}), "logit_bias": {STOP: 100.0}}
    outcome = driver.run(job(driver, controller=controller, **stopping, **option))
    assert (outcome.token_ids, outcome.done.reason) == ([a], "stop")


@pytest.mark.parametrize("ban", ["banned_tokens", "allowed_tokens"])
def test_a_finished_grammar_may_stop_although_its_stop_token_is_not_listed(driver, ban):
    (a,) = letters(driver, "a")
    value = {"banned_tokens": (STOP,), "allowed_tokens": (a,)}[ban]
    controller = PlanController([[a, STOP], [STOP]])
    stopping = {"stop_token_ids": frozenset({STOP}), "logit_bias": {STOP: 100.0}}
    outcome = driver.run(job(driver, controller=controller, **stopping, **{ban: value}))
    assert (outcome.token_ids, outcome.done.reason) == ([a], "stop")

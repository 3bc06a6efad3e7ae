"""Speculation in the step loop changes how many passes a job takes, and nothing else."""

from random import Random
from types import SimpleNamespace

import pytest

from tabby_core.api import Draft, Sampling
from tabby_core.stepping.draft_model import DraftModel
from tabby_core.stepping.pass_times import PassTimes
from tabby_core.stepping.speculation import choose_lengths
from tabby_core.testing.engines import PlanController
from tests.core.stepping.toy import POISON, VOCAB_SIZE, Bench, ToyRunner, greedy, text

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(seed=1),
    Sampling(seed=2, top_p=0.5, repetition_penalty=1.5, frequency_penalty=1, min_tokens=20),
]
# The cost of a pass by its rows, as a quantised model has it on a CPU.
SECONDS = {1: 1, 2: 1.5, 3: 2.1, 4: 1.5, 8: 3.4, 12: 4.4, 16: 5.3, 20: 6.6, 24: 7.9, 28: 9.2, 32: 10.4}


@pytest.fixture(autouse=True)
def rows_are_free(monkeypatch):
    monkeypatch.setattr(PassTimes, "measured", lambda self: dict.fromkeys(range(1, 99), 1.0))


class Oracle:
    """Drafts the right tokens, of which it spoils some."""

    def __init__(self, truth, errors=0.2):
        self.truth, self.errors, self.random, self.finished = truth, errors, Random(0), None

    def propose(self, output, most):
        right = self.truth[len(output) : len(output) + most]
        tokens = [self.random.randrange(POISON) if self.random.random() < self.errors else token for token in right]
        return Draft(tokens, [0.9**count for count in range(1, len(tokens) + 1)])

    def finish(self, output):
        self.finished = list(output)


SMALL_CACHE = {"cache": 200, "context": 150}
RUNNERS = [
    {},
    {"rewinds": False},
    SMALL_CACHE | {"shares_copies": True},
    {"rewinds": False, "undoable": 4, "shares_copies": True},
    {"cache": 300, "context": 150, "rewinds": False, "undoable": 1},
]


@pytest.mark.parametrize("runner", RUNNERS, ids=str)
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "sampled", "penalised"])
def test_the_output_is_the_same_token_for_token(runner, sampling):
    """With one seed the tokens are equal, so their distribution is too."""
    plain, fast = Bench(**runner), Bench(rows=16, **runner)
    fields = {"sampling": sampling, "stop_token_ids": frozenset({7}), "logprobs": 2}
    expected = [plain.run(text(seed, 30), 80, **fields) for seed in range(4)]
    outputs = [fast.add(text(seed, 30), 80, drafter=Oracle(expected[seed].token_ids), **fields) for seed in range(4)]
    fast.finish()
    for output, wanted in zip(outputs, expected, strict=True):
        assert [chunk for chunk in output.chunks if chunk.token_ids] == [one for one in wanted.chunks if one.token_ids]
        assert output.end.reason == wanted.end.reason
    assert 0 < sum(output.accepted_tokens for output in outputs) < sum(output.drafted_tokens for output in outputs)


@pytest.mark.parametrize("runner", [{}, {"rewinds": False, "undoable": 4}], ids=str)
@pytest.mark.parametrize("logprobs", [None, 1])
def test_masks_and_forced_tokens_hold_and_the_controller_sees_no_rejected_token(logprobs, runner):
    random = Random(0)
    plan = [random.sample(range(POISON), random.choice((1, 1, 3, 50))) for _ in range(60)]
    expected = Bench().run(text(1, 9), 70, controller=PlanController(plan, forces=True), logprobs=logprobs).token_ids
    controller, drafter = PlanController(plan, forces=True), Oracle(expected)
    output = Bench(rows=16, **runner).run(text(1, 9), 70, controller=controller, drafter=drafter, logprobs=logprobs)
    assert output.token_ids == controller.accepted == drafter.finished == expected
    assert output.accepted_tokens


def test_right_drafts_save_passes_and_the_next_turn_finds_them_cached():
    bench, prompt = Bench(rows=16), text(1, 20)
    reply = bench.run(prompt, 97, drafter=Oracle(greedy(prompt, 97), errors=0)).token_ids
    assert (reply, len(bench.runner.passes)) == (greedy(prompt, 97), 7)
    turn = bench.run([*prompt, *reply, 1], 5)
    assert (turn.token_ids, turn.cached_tokens) == (greedy([*prompt, *reply, 1], 5), 116)


def test_a_recurrent_model_reads_accepted_tokens_again_in_a_feed_of_bounded_length():
    bench, prompt = Bench(rows=32, chunk=400, rewinds=False, undoable=1), text(1, 20)
    output = bench.run(prompt, 200, drafter=Oracle(greedy(prompt, 200), errors=0.3))
    assert output.token_ids == greedy(prompt, 200)
    assert 32 < max(len(feed.tokens) - feed.logit_rows for (feed,) in bench.runner.passes) < 64
    assert sum(map(bool, bench.runner.slots)) == 1


def test_a_failed_pass_frees_the_copy_that_was_made_for_its_draft():
    bench = Bench(rows=16, rewinds=False, undoable=1)
    output = bench.run(text(1, 9), 9, drafter=Oracle([POISON] * 9, errors=0))
    assert (output.end.status, bench.runner.held) == (500, 0)


@pytest.mark.parametrize(("seconds", "rows"), [(SECONDS, 4), (SECONDS | {3: 1.4}, 3)])
def test_a_short_draft_is_filled_up_only_where_the_larger_pass_is_faster(monkeypatch, seconds, rows):
    monkeypatch.setattr(PassTimes, "measured", lambda self: seconds)
    prompt = text(1, 20)
    truth = greedy(prompt, 31)
    two_at_a_time = SimpleNamespace(
        propose=lambda output, most: Draft(truth[len(output) :][: min(most, 2)], [1, 1][:most]), finish=list
    )
    output = Bench(rows=16).run(prompt, 30, drafter=two_at_a_time)
    assert output.token_ids == truth[:30]
    assert round(output.drafted_tokens / 10) == rows - 1


@pytest.mark.parametrize("broken", [object(), Oracle([-1] * 9, errors=0)], ids=["raises", "drafts no token"])
def test_a_broken_drafter_costs_only_its_own_job_speed(broken):
    bench = Bench(rows=16)
    output = bench.run(text(1, 9), 9, drafter=broken)
    assert (output.token_ids, output.end.reason, output.drafted_tokens) == (greedy(text(1, 9), 9), "length", 0)
    assert bench.run(text(2, 9), 9, drafter=Oracle(greedy(text(2, 9), 9), errors=0)).accepted_tokens


def test_a_draft_model_drafts_where_nothing_can_be_copied(monkeypatch):
    monkeypatch.setattr("tabby_core.stepping.draft_model._LOWEST_CHANCE", 0)
    bench, small = Bench(rows=16), ToyRunner()
    model = DraftModel(small, VOCAB_SIZE, 3)
    bench.runner.has_draft_model = True
    bench.runner.draft = lambda *asked: Draft(drafted := model.draft(*asked).tokens, [1] * len(drafted))
    output = bench.run(text(1, 70), 41, drafter=Oracle([]))
    assert (output.token_ids, output.accepted_tokens, small.breaches) == (greedy(text(1, 70), 41), 30, [])
    assert small.tokens_computed < 70 + 2 * 41


def draft(rate, length=31):
    return Draft([0] * length, [rate**count for count in range(1, length + 1)])


def test_a_likelier_draft_is_verified_further():
    hopeless, even, likely, sure = (choose_lengths([draft(rate)], 1, 31, SECONDS)[0] for rate in (0.1, 0.6, 0.99, 1))
    assert 0 == hopeless < even < likely < sure == 31


def test_a_full_batch_drafts_only_what_is_nearly_sure():
    assert not any(choose_lengths([draft(0.3)] * 8, 8, 24, SECONDS))
    sure, *doubtful = choose_lengths([draft(1), *[draft(0.3)] * 7], 8, 24, SECONDS)
    assert sure > 0 == sum(doubtful)


def test_nothing_is_drafted_before_a_plain_pass_is_timed_and_other_sizes_then_get_tried():
    timings = [{}, {1: 1}, {1: 1, 4: 1.5}, {rows: rows for rows in SECONDS}]
    untimed, first, second, no_gain = (choose_lengths([draft(1)], 1, 31, seconds)[0] for seconds in timings)
    assert 0 == untimed == no_gain < first < second < 31

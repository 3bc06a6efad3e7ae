import numpy as np
import pytest

from tabby_core.api import ApiError, ContextOverflowError, Done, EngineError, Sampling
from tabby_core.testing.engines import PlanController
from tests.core.stepping.toy import VOCAB_SIZE, Bench, greedy, logits_after, text

PROMPT = text(0, 10)
STOP = 50
PLAN = [[1], [2], [3], [4, 5], [6], [7], [8], [9], [10, 11], [12], [STOP]]


def planned(bench, plan=PLAN, **fields):
    controller = PlanController(plan, forces=True)
    return bench.run(PROMPT, 100, controller=controller, stop_token_ids=frozenset({STOP}), **fields), controller


def test_fast_forward_gives_the_same_tokens_in_a_pass_for_each_choice():
    fast, slow = Bench(), Bench(fast_forward=False)
    (output, controller), (expected, _) = planned(fast), planned(slow)
    assert output.token_ids == expected.token_ids
    assert output.end == expected.end == Done("stop")
    assert controller.accepted == [*output.token_ids, STOP]
    assert (fast.scheduler.forward_passes, slow.scheduler.forward_passes) == (2, len(PLAN))


def test_the_first_token_goes_at_once_and_quick_ones_go_together(monkeypatch):
    monkeypatch.setattr("tabby_core.stepping.job_state.CHUNK_SECONDS", 1e6)
    assert [len(chunk.token_ids) for chunk in Bench().run(PROMPT, 5).chunks] == [1, 4]


def test_forced_tokens_have_their_true_logprobs():
    output, _ = planned(Bench(), logprobs=2)
    assert output.token_ids == planned(Bench())[0].token_ids
    entries = [entry for chunk in output.chunks for entry in chunk.logprobs]
    assert [entry.token_id for entry in entries] == output.token_ids
    for index, entry in enumerate(entries):
        weights = np.exp(logits_after(PROMPT + output.token_ids[:index]))
        assert np.exp(entry.logprob) == pytest.approx(weights[entry.token_id] / weights.sum(), rel=1e-4)
        assert [token for token, _ in entry.alternatives] == list(np.argsort(-weights)[:2])


@pytest.mark.parametrize("choices", [[], [[1, 2]]])
def test_a_reply_that_ends_in_a_forced_run_is_cached_for_the_next_turn(choices):
    bench = Bench()
    controller = PlanController([*choices, *[[3]] * 40, [STOP]], forces=True)
    output = bench.add(PROMPT, 100, controller=controller, stop_token_ids=frozenset({STOP}))
    while output.end is None:
        bench.step()
    assert bench.scheduler.forward_passes <= 2
    output.cancelled = True  # as the core does with a finished job
    turn = PROMPT + output.token_ids
    assert len(output.token_ids) == len(choices) + 40
    assert bench.run([*turn, STOP, 1], 1).end.cached_tokens >= len(turn) - 4


@pytest.mark.parametrize("fast_forward", [True, False])
def test_a_constraint_that_needs_an_id_past_the_logits_fails_its_job(fast_forward):
    output, _ = planned(Bench(fast_forward=fast_forward), [[1, 2], [VOCAB_SIZE]])
    assert isinstance(output.end, EngineError)
    assert "the constraint" in output.end.message


def test_a_bug_in_a_controller_fails_its_job_alone():
    bench, controller = Bench(), PlanController([])
    controller.forced = lambda: 1 / 0
    neighbour = bench.add(PROMPT, 5)
    assert "ZeroDivisionError" in bench.run(PROMPT, 5, controller=controller).end.message
    assert neighbour.token_ids == greedy(PROMPT, 5)


@pytest.mark.parametrize(("fields", "length"), [({}, 0), ({"min_tokens": 4}, 4), ({"ban_eos_token": True}, 9)])
def test_stopping_can_be_put_off(fields, length):
    sampling = Sampling(temperature=0, logit_bias={STOP: 100}, **fields)
    assert len(Bench().run(PROMPT, 9, sampling=sampling, stop_token_ids=frozenset({STOP})).token_ids) == length


@pytest.mark.parametrize(("max_tokens", "length"), [(0, 0), (None, 10), (1000, 10)])
def test_output_fits_the_context(max_tokens, length):
    output = Bench(context=20).run(PROMPT, max_tokens)
    assert (len(output.token_ids), output.end.reason) == (length, "length")


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([], ApiError, "empty"),
        ([1, VOCAB_SIZE], ApiError, "outside"),
        ([-1], ApiError, "outside"),
        ([1] * 20, ContextOverflowError, "20 tokens"),
    ],
)
def test_a_prompt_that_would_break_a_pass_is_refused(prompt, error, message):
    with pytest.raises(error, match=message):
        Bench(context=20).add(prompt, 1)

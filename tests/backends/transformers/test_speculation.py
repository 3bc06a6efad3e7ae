"""Tests that verifying drafts, and taking rejected ones back, changes no logits."""

import random

import pytest
from transformers import Cache

from tabby_backends.transformers import TransformersBackend
from tabby_backends.transformers.probes import interleaved_logit_rows
from tabby_core.api import Draft, Job, Sampling
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import drive
from tests.backends.transformers.tiny import ARCHITECTURES, assert_fresh, runner_for, save, tiny_model


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_logits_after_a_rejected_draft_are_fresh_ones_also_past_the_window(model_type, tmp_path):
    model, draw = tiny_model(model_type), random.Random(0)
    runner = runner_for(save(model, tmp_path))
    assert runner.max_logit_rows == (8 if model_type == "qwen3_5_text" else 32)
    held = {0: [], 1: []}
    most = runner.max_logit_rows - 1
    for certain, drafted, accepted in [(2, 3, 1), (1, 7, 0), (1, 3, 3), (3, most, 5), (1, 0, 0), (1, 1, 0), (1, 2, 2)]:
        new = {slot: draw.choices(range(3, 250), k=certain + drafted) for slot in held}
        rows = runner.forward([Feed(slot, len(held[slot]), new[slot], True, 1 + drafted) for slot in held])
        assert len(rows) == 2 * (1 + drafted)
        for slot in held:
            assert_fresh(rows[slot * (1 + drafted) :][: 1 + drafted], model, held[slot] + new[slot])
            held[slot] += new[slot][: certain + accepted]
            if accepted < drafted:
                runner.truncate(slot, len(held[slot]))

    runner.copy(0, 2, len(held[0]))
    assert_fresh(runner.forward([Feed(2, len(held[0]), [9], True)]), model, [*held[0], 9])


def test_a_cache_that_does_not_take_a_draft_back_gets_none(monkeypatch):
    monkeypatch.setattr(Cache, "crop", lambda *_: None)
    assert interleaved_logit_rows(tiny_model("lfm2")) == 1


def test_a_model_whose_rope_depends_on_the_length_gets_no_drafts():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert interleaved_logit_rows(tiny_model("llama", rope_parameters=rope)) == 1


def test_a_model_that_reads_token_by_token_gets_no_drafts(tmp_path):
    assert runner_for(save(tiny_model("mamba"), tmp_path)).max_logit_rows == 1


class MostlyRight:
    """A drafter that knows the reply, but gets every seventh token wrong."""

    def __init__(self, reply):
        self.reply = [5 if index % 7 == 6 else token for index, token in enumerate(reply)]

    def propose(self, output, most):
        tokens = self.reply[len(output) :][: min(most, 7)]
        return Draft(tokens, [0.99] * len(tokens))

    def finish(self, output):
        self.finished = list(output)


def test_real_weights_give_the_same_greedy_text_in_fewer_passes(smollm2):
    with drive(TransformersBackend(), smollm2, {"dtype": "float32", "threads": 1, "isolate": False}) as driver:
        request = {"prompt": driver.prompt("def fibonacci(n):"), "max_tokens": 20, "sampling": Sampling(temperature=0)}
        expected = driver.run(Job(**request)).token_ids
        drafter, before = MostlyRight(expected), driver.engine.forward_passes
        assert driver.run(Job(**request, drafter=drafter)).token_ids == expected == drafter.finished
        assert driver.engine.forward_passes - before < len(expected)

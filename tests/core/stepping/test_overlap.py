"""Tests what the step loop does while a model in another process runs a pass."""

import os
import time
from types import SimpleNamespace

import pytest

from tabby_core.api import ApiError, Draft, Sampling
from tabby_core.stepping.process import ProcessRunner
from tabby_core.stepping.runner import Feed, ForwardPass
from tabby_core.testing.engines import PlanController
from tests.core.stepping.toy import Bench, ToyRunner, greedy, text
from tests.support.waiting import wait_until

PROMPT = text(0, 10)
PLAN = [[1, 2, 3], [4], [5], [6, 7], list(range(8, 60)), [9, 10]] * 3


def elsewhere(events, *, device="gpu", is_slow=True, **options):
    """Return a bench whose passes seem to run in another process. `events` gets the start and the end of each."""
    bench = Bench(**options)

    def start_forward(feeds):
        events.append("start")
        return ForwardPass(lambda: events.append("end") or bench.runner.forward(feeds), lambda: is_slow)

    bench.runner.device, bench.runner.start_forward = device, start_forward
    return bench


def noting(events, name, function):
    return lambda *arguments: events.append(name) or function(*arguments)


def test_the_first_token_is_sent_at_once_and_a_later_one_during_the_next_pass(monkeypatch):
    monkeypatch.setattr("tabby_core.stepping.job_state.CHUNK_SECONDS", 0)
    bench = elsewhere(events := [], device="cpu")
    output = bench.add(PROMPT, 3)
    output.put = noting(events, "put", output.put)
    bench.finish()
    assert " ".join(events) == "start end put start end start put end put put"
    assert output.token_ids == greedy(PROMPT, 3)


@pytest.mark.parametrize(
    ("device", "is_slow", "expected"),
    [("gpu", True, "start mask end"), ("gpu", False, "start end mask"), ("cpu", True, "start end mask")],
)
def test_a_mask_is_computed_once_and_during_the_pass_if_that_is_free(device, is_slow, expected):
    bench, controller = elsewhere(events := [], device=device, is_slow=is_slow), PlanController([[1, 2], [3, 4]])
    controller.mask = noting(events, "mask", controller.mask)
    bench.run(PROMPT, 2, controller=controller)
    assert events == expected.split() * 2


def test_masks_are_computed_ahead_only_while_sampling_needs_them():
    bench, controller = elsewhere(events := []), PlanController([])
    controller.mask = noting(events, "mask", controller.mask)
    controller.surely_allows = lambda _: len(controller.accepted) != 2
    bench.run(PROMPT, 5, controller=controller)
    assert " ".join(events) == "start mask end start end start end mask start mask end start end"


def test_a_paused_job_has_sent_all_its_tokens():
    bench = Bench(batch=2)
    _, paused = (bench.add(text(seed, 10), 50, caller="ann") for seed in range(2))
    bench.step(3)
    bench.add(text(2, 10), 50, caller="bob")
    bench.step(5)
    assert paused.token_ids == greedy(text(1, 10), 3)


@pytest.mark.parametrize("fields", [{}, {"logprobs": 1}], ids=str)
@pytest.mark.parametrize("banned_strings", [None, ["\x05\x06"]], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_working_ahead_changes_no_reply(seed, banned_strings, fields):
    def reply(bench):
        drafter = SimpleNamespace(propose=lambda output, _: Draft([9, 1], [0.9, 0.8]), finish=lambda _: None)
        options = {"controller": PlanController(PLAN, forces=True), "drafter": drafter, **fields}
        sampling = Sampling(seed=seed, top_k=20, banned_strings=banned_strings)
        return bench.run(PROMPT, 24, sampling=sampling, token_bytes=[bytes([id_]) for id_ in range(100)], **options)

    ahead, plain = reply(elsewhere([], rows=8)), reply(Bench(rows=8))
    assert ahead.token_ids == plain.token_ids
    assert all(token in allowed for token, allowed in zip(ahead.token_ids, PLAN, strict=False))
    assert len(ahead.token_ids) == 24


def test_a_mask_that_fails_ahead_of_time_fails_its_job_alone():
    def refuse():
        raise ApiError("no mask")

    bench, controller = elsewhere([]), PlanController([])
    controller.mask = refuse
    broken, sound = bench.add(PROMPT, 5, controller=controller), bench.add(text(1, 10), 5)
    bench.finish()
    assert (broken.end.message, sound.token_ids) == ("no mask", greedy(text(1, 10), 5))
    assert bench.scheduler.forward_passes == 5


def test_fruitless_searches_move_into_the_pass_until_one_finds_a_copy(monkeypatch):
    monkeypatch.setattr("tabby_core.stepping.speculation.SHARE_FOR_SEARCHES", 0)
    bench, chance = elsewhere(events := [], rows=8), [0.01]
    propose = noting(events, "search", lambda *_: Draft([1], chance))
    bench.add(PROMPT, 60, drafter=SimpleNamespace(propose=propose, finish=lambda _: None))
    bench.step(20)
    events.clear()
    bench.step(10)
    assert events == ["start", "search", "end"] * 10
    events.clear()
    chance[0] = 0.9
    bench.step(2)
    assert events == ["start", "search", "end", "search", "start", "end"]


class WaitingRunner(ToyRunner):
    """Its pass lasts until a file exists."""

    def __init__(self, file, _progress):
        super().__init__()
        self._file = file

    def forward(self, feeds):
        while not os.access(self._file, os.F_OK):
            time.sleep(0.01)
        return super().forward(feeds)


def test_a_child_runs_its_pass_while_the_caller_goes_on(tmp_path):
    runner = ProcessRunner("tests.core.stepping.test_overlap:WaitingRunner", tmp_path / "go", progress=print)
    try:
        forward_pass = runner.start_forward([Feed(0, 0, PROMPT, True)])
        assert forward_pass.is_running()
        (tmp_path / "go").touch()
        wait_until(lambda: not forward_pass.is_running())
        assert [row.argmax() for row in forward_pass.logits()] == greedy(PROMPT, 1)
    finally:
        runner.close()

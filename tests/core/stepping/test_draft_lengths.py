"""The choice of drafts on simulated machines: the real scheduler samples, and its clock follows a cost curve."""

import math
from functools import cache
from random import Random
from types import SimpleNamespace

import pytest

from tabby_core.api import Draft, Sampling
from tabby_core.stepping.pass_times import PassTimes
from tabby_core.stepping.thrifty_drafter import ThriftyDrafter
from tests.core.stepping.toy import POISON, Bench, text

# Milliseconds for SmolLM3-3B in Q4_0 on two cores, whose kernels take four rows at a time.
FOURS = {0: 3, 4: 99, 8: 188, 12: 232, 16: 276, 20: 340, 24: 404, 28: 469, 32: 533, 36: 600}
CURVES = {
    "uneven": lambda rows: FOURS[rows // 4 * 4] + 50 * (rows % 4),
    "flat": lambda rows: 8 + 0.06 * rows,
    "linear": lambda rows: 20 * rows,
}
SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5, seed=1)
PROMPT = text(1, 10)
LENGTH = 300


@cache
def reply():
    return Bench().run(PROMPT, LENGTH, sampling=SAMPLING).token_ids


class Copier:
    """Drafts the reply, with a wrong token at every so many places, and knows how often that is."""

    def __init__(self, period):
        self.tokens = [(token + (place % period == period - 1)) % POISON for place, token in enumerate(reply())]
        self.chances = [(1 - 1 / period) ** count for count in range(1, 32)]

    def propose(self, output, most):
        tokens = self.tokens[len(output) : len(output) + most]
        return Draft(tokens, self.chances[: len(tokens)])

    def finish(self, output):
        pass


class Machine:
    """A fresh server. `first_use` milliseconds are added to the first two passes of each size."""

    def __init__(self, monkeypatch, curve, *, noise=0.15, first_use=0, seed=0):
        self.cost, self.noise, self.first_use, self.slowness = CURVES[curve], noise, first_use, 1
        self.clock, self.sizes, self.random = 0, [], Random(seed)
        self.bench = Bench(rows=32, chunk=64)
        self.forward, self.bench.runner.forward = self.bench.runner.forward, self.timed_forward
        monkeypatch.setattr("tabby_core.stepping.scheduler.time", SimpleNamespace(perf_counter=lambda: self.clock))

    def timed_forward(self, feeds):
        rows = sum(feed.logit_rows for feed in feeds)
        self.sizes.append(rows)
        disturbance = math.exp(self.random.gauss(0, self.noise)) * (3 if self.random.random() < self.noise / 3 else 1)
        self.clock += self.cost(rows) * disturbance * self.slowness + self.first_use * (self.sizes.count(rows) <= 2)
        return self.forward(feeds)

    def speed_up(self, period):
        """Write one reply, and compare the undisturbed cost of its passes with that of plain ones."""
        before = len(self.sizes)
        assert self.bench.run(PROMPT, LENGTH, sampling=SAMPLING, drafter=Copier(period)).token_ids == reply()
        return LENGTH * self.cost(1) / sum(map(self.cost, self.sizes[before:]))


def best_speed_up(curve, period):
    """That of the best fixed size, chosen with hindsight."""
    cost = CURVES[curve]
    return max(period * cost(1) / (math.ceil(period / rows) * cost(rows)) for rows in range(1, 33))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("curve", "first_use", "least"), [("uneven", 0, 2.3), ("uneven", 500, 2.3), ("flat", 0, 12), ("flat", 50, 10)]
)
def test_a_fresh_server_is_fast_on_its_first_rewrite(monkeypatch, curve, first_use, least, seed):
    assert Machine(monkeypatch, curve, first_use=first_use, seed=seed).speed_up(period=60) > least


@pytest.mark.parametrize("period", [2, 6, 60])
@pytest.mark.parametrize("curve", CURVES)
def test_a_noisy_machine_comes_close_to_its_best(monkeypatch, curve, period):
    machine = Machine(monkeypatch, curve, first_use=50)
    first, *later = (machine.speed_up(period) for _ in range(3))
    assert first > 0.88
    assert sum(later) / 2 > max(0.96, 0.75 * best_speed_up(curve, period))


@pytest.mark.parametrize("slowness", [0.3, 3])
def test_the_choice_holds_when_the_whole_machine_changes_its_speed(monkeypatch, slowness):
    machine = Machine(monkeypatch, "uneven", noise=0.05)
    *_, before = (machine.speed_up(period) for period in (60, 60, 60))
    machine.slowness = slowness
    assert machine.speed_up(period=1) > 0.95
    assert machine.speed_up(period=60) > 0.95 * before
    machine.slowness = 1
    assert machine.speed_up(period=60) > 0.95 * before


def test_a_batch_drafts_where_rows_are_cheap(monkeypatch):
    machine = Machine(monkeypatch, "flat")
    outputs = [machine.bench.add(PROMPT, 200, SAMPLING, drafter=Copier(60)) for _ in range(3)]
    machine.bench.finish()
    assert [output.token_ids for output in outputs] == [reply()[:200]] * 3
    assert len(machine.sizes) < 40


def test_a_size_that_was_unlucky_in_all_its_first_passes_is_soon_tried_again():
    times = PassTimes()
    for rows, seconds in [(1, 1)] * 9 + [(4, 9)] * 3:
        times.record(1, rows, seconds)
    assert times.measured(1) == {1: 1, 4: 9}
    for _ in range(50):
        times.record(1, 1, 1)
    assert times.measured(1) == {1: 1}
    times.record(1, 4, 1.5)
    assert times.measured(1) == {1: 1, 4: 1.5}


def test_a_first_time_is_believed_only_if_it_is_good_news():
    times = PassTimes()
    for rows, seconds in [(1, 70), (1, 60), (1, 1), (1, 1), (2, 50), (2, 50), (4, 1.1)]:
        times.record(1, rows, seconds)
    assert (times.measured(1), times.measured(2)) == ({1: 1, 4: 1.1}, {})


@pytest.mark.parametrize(("allowance", "searches"), [(1, 60), (0.4, 20), (0.001, 10)])
def test_fruitless_searches_keep_to_their_allowance_until_one_finds_a_copy(monkeypatch, allowance, searches):
    clock, found = [], Draft([1], [0.1])
    monkeypatch.setattr("tabby_core.stepping.thrifty_drafter.time", SimpleNamespace(perf_counter=lambda: len(clock)))
    drafter = ThriftyDrafter(SimpleNamespace(propose=lambda *_: clock.append(1) or found), 9)

    def drafts_in(passes):
        return sum(bool(drafter.propose_within(allowance, [], 1).tokens) for _ in range(passes))

    assert (drafts_in(16), drafts_in(60)) == (16, searches)
    found = Draft([1], [0.9])
    drafts_in(6)
    assert drafts_in(60) == 60

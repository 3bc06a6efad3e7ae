"""The choice of drafts on simulated machines: the real scheduler samples, and its clock follows a cost curve."""

import math
from functools import cache
from random import Random
from statistics import mode
from types import SimpleNamespace

import pytest

from tabby_core.api import Draft, Sampling
from tabby_core.stepping.head_drafts import _mix
from tabby_core.stepping.pass_times import PassTimes
from tabby_core.stepping.speculation import Speculation
from tabby_core.stepping.thrifty_drafter import ThriftyDrafter
from tests.core.stepping.toy import POISON, Bench, ToyRunner, text

# Milliseconds for SmolLM3-3B in Q4_0 on two cores, whose kernels take four rows at a time.
FOURS = {0: 3, 4: 99, 8: 188, 12: 232, 16: 276, 20: 340, 24: 404, 28: 469, 32: 533, 36: 600}
CURVES = {
    "uneven": lambda rows: FOURS.get(rows // 4 * 4, 17 * rows) + 50 * (rows % 4),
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

    def __init__(self, monkeypatch, curve, *, noise=0.15, first_use=0, seed=0, **runner):
        self.cost, self.noise, self.first_use, self.slowness = CURVES[curve], noise, first_use, 1
        self.clock, self.sizes, self.random = 0, [], Random(seed)
        self.bench = Bench(rows=32, chunk=64, **runner)
        self.forward, self.bench.runner.forward = self.bench.runner.forward, self.timed_forward
        for module in ("scheduler", "head_drafts"):
            monkeypatch.setattr(f"tabby_core.stepping.{module}.time", SimpleNamespace(perf_counter=lambda: self.clock))

    def timed_forward(self, feeds):
        rows = sum(len(feed.tokens) if feed.position else 1 for feed in feeds)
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


@pytest.mark.parametrize(
    ("curve", "period", "least"),
    [("flat", 60, 12), ("flat", 6, 3), ("uneven", 60, 1.7), ("uneven", 6, 1.3), ("linear", 6, 0.97)],
)
def test_a_recurrent_model_risks_a_long_draft_only_where_reading_again_is_cheap(monkeypatch, curve, period, least):
    machine = Machine(monkeypatch, curve, noise=0.05, rewinds=False, undoable=4, shares_copies=True)
    _first, second = machine.speed_up(period), machine.speed_up(period)
    assert second > least


class MachineWithHead(Machine):
    """Its head is right about this share of the tokens, and each of its steps takes this share of a plain pass."""

    def __init__(self, monkeypatch, curve, *, right, step, **runner):
        monkeypatch.setattr(ToyRunner, "max_predicted", 7)
        super().__init__(monkeypatch, curve, noise=0, **runner)
        self.right, self.step, self.counts = right, step, []
        self.bench.runner.predict = self.predict

    def predict(self, next_tokens, count):
        self.counts.append(count)
        self.clock += count * self.step * self.cost(1)
        starts = [len(self.bench.runner.slots[slot]) + 1 - len(PROMPT) for slot in next_tokens]
        drafts = [[*reply(), *[0] * count][start : start + count] for start in starts]
        drafts = [[(token + (self.random.random() > self.right)) % POISON for token in draft] for draft in drafts]
        return [Draft(draft, [0.1**depth for depth in range(1, count + 1)]) for draft in drafts]  # it is too modest

    def speed_up(self, period=1, jobs=1):
        before = self.clock
        outputs = [self.bench.add(PROMPT, LENGTH, SAMPLING, drafter=Copier(period)) for _ in range(jobs)]
        self.bench.finish()
        assert [output.token_ids for output in outputs] == [reply()] * jobs
        return LENGTH * self.cost(jobs) / (self.clock - before)


@pytest.mark.parametrize(
    ("curve", "right", "step", "least", "counts"),
    [
        ("flat", 0.9, 0.03, 3.5, {5, 6, 7}),
        ("flat", 0.7, 0.25, 1.3, {1, 2, 3}),
        ("uneven", 0.85, 0.05, 1.4, {3}),
        ("flat", 0.8, 1.5, 0.93, {1}),
        ("flat", 0, 0.1, 0.97, {1}),
        ("linear", 0.8, 0.1, 0.96, {1}),
    ],
)
def test_a_head_drafts_as_far_as_its_time_and_its_hits_pay_for(monkeypatch, curve, right, step, least, counts):
    machine = MachineWithHead(monkeypatch, curve, right=right, step=step)
    machine.speed_up()
    machine.counts.clear()
    assert machine.speed_up() > least
    assert mode(machine.counts) in counts


@pytest.mark.parametrize(("curve", "least"), [("flat", 1.4), ("uneven", 0.96)])
def test_a_head_counts_the_cost_of_going_back_on_a_model_without_snapshots(monkeypatch, curve, least):
    machine = MachineWithHead(monkeypatch, curve, right=0.7, step=0.1, rewinds=False, undoable=1)
    _first, second = machine.speed_up(), machine.speed_up()
    assert second > least


def test_a_head_that_was_always_wrong_is_taken_up_again(monkeypatch):
    machine = MachineWithHead(monkeypatch, "flat", right=0, step=0.1)
    machine.speed_up()
    machine.right = 0.9
    assert machine.speed_up() > 1.7


@pytest.mark.parametrize("runner", [{}, {"rewinds": False, "undoable": 4, "shares_copies": True}], ids=str)
def test_a_head_serves_a_batch_and_gives_way_to_a_good_copy(monkeypatch, runner):
    machine = MachineWithHead(monkeypatch, "flat", right=0.8, step=0.1, **runner)
    assert machine.speed_up(jobs=3) > 1.6
    machine.counts.clear()
    assert machine.speed_up(period=60) > 10
    assert len(machine.counts) < 3


def test_a_copy_that_agrees_with_the_head_continues_its_draft():
    head = Draft([1, 2], [0.9, 0.8])
    assert _mix(Draft([1, 2, 3], [0.5, 0.4, 0.2]), head) == Draft([1, 2, 3], [0.9, 0.8, 0.4])
    assert _mix(Draft([1, 9, 3], [0.5, 0.4, 0.2]), head) == head


def test_a_size_that_was_unlucky_in_all_its_first_passes_is_soon_tried_again():
    times = PassTimes()
    for rows, seconds in [(1, 1)] * 9 + [(4, 9)] * 3:
        times.record(rows, seconds)
    assert times.measured() == {1: 1, 4: 9}
    for _ in range(50):
        times.record(1, 1)
    assert times.measured() == {1: 1}
    times.record(4, 1.5)
    assert times.measured() == {1: 1, 4: 1.5}


def test_a_leap_in_the_context_is_not_taken_for_the_cost_of_a_draft():
    times = PassTimes()
    times.note_context(500)
    for rows, seconds in [(1, 1)] * 5 + [(4, 2)] * 3 + [(8, 3)]:
        times.record(rows, seconds)
    times.note_context(900)
    assert times.measured()[4] == 2
    times.note_context(7000)
    for _ in range(3):
        times.record(2, 9)
    assert times.measured() == {}
    times.record(1, 5)
    assert times.measured() == {1: 5, 4: 10}


def test_a_first_time_is_believed_only_if_it_is_good_news():
    speculation = Speculation(SimpleNamespace(max_predicted=0))
    for rows, seconds in [(1, 70), (1, 60), (1, 1), (1, 1), (2, 50), (2, 50), (4, 1.1)]:
        speculation.record(1, rows, seconds, accepted=0)
    assert (speculation._times[1].measured(), speculation._times[2].measured()) == ({1: 1, 4: 1.1}, {})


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

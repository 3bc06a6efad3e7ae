"""The sampler against a plain reference. Every draw is seeded, so a test that passes once always does."""

from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from tabby_core.api import Sampling
from tabby_core.stepping.sampling import row as rows
from tabby_core.stepping.sampling.logprobs import logprob_of
from tabby_core.stepping.sampling.penalties import Penalties
from tabby_core.stepping.sampling.restrictions import NextMask
from tabby_core.stepping.sampling.row import Row
from tabby_core.stepping.sampling.sampler import Sampler
from tabby_core.stepping.sampling.truncation import Truncation
from tests.core.stepping.reference_sampler import distribution, penalised

pytestmark = pytest.mark.filterwarnings("error")

COLUMNS = 64
SIZE = 5 * COLUMNS + 11


def normal(deviation, size=SIZE):
    return np.random.default_rng(size).standard_normal(size) * deviation


def raised(logits, tokens, to):
    logits[tokens] = to
    return logits


ROWS = {
    name: logits.astype(np.float32)
    for name, logits in {
        "usual": normal(3),
        "nearly flat": normal(0.3),
        "flat": np.full(SIZE, -7.0),
        "peaked": normal(40),
        "ties": normal(2).round(),
        "far from zero": normal(3) + 1000,
        "mostly impossible": np.where(normal(1) > 2, normal(3), -np.inf),
        "the likeliest share a column": raised(normal(1), slice(3, None, COLUMNS), [6, 6.5, 5, 7, 6.2, 5.5]),
        "the last is the best": raised(normal(1), -1, 5),
        "a peak over a heavy tail": raised(normal(0.1), 9, 5.4),
        "whole lines": normal(3, 3 * COLUMNS),
        "one over a line": normal(1, COLUMNS + 1),
        "three tokens": normal(1, 3),
        "one token": normal(1, 1),
    }.items()
}
TRUNCATIONS = [
    {"top_k": 1},
    {"top_k": 3},
    {"top_k": 100},
    {"top_p": 0.0},
    {"top_p": 0.613},
    {"top_p": 0.971, "temperature": 1.7},
    {"min_p": 0.07, "temperature": 0.8},
    {"min_p": 1.0},
    {"typical": 0.213},
    {"typical": 0.913, "temperature": 0.6},
    {"top_k": 20, "top_p": 0.813, "temperature": 0.7},
    {"top_p": 0.913, "min_p": 0.11},
    {"top_k": 40, "top_p": 0.951, "min_p": 0.02, "typical": 0.713},
]
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.7}
LIKELIEST = np.argsort(-ROWS["usual"]).tolist()
MASKS = {
    "no mask": None,
    "nearly all": set(range(SIZE)) - {LIKELIEST[0], LIKELIEST[3]},
    "a few": {*LIKELIEST[2:40:4]},
    "only unlikely ones": {*LIKELIEST[-30:]},
}


@pytest.fixture(autouse=True)
def few_columns(monkeypatch):
    """A small vocabulary then takes the paths of a large one."""
    monkeypatch.setattr(rows, "COLUMNS", COLUMNS)


def controller_of(mask, *, has_shortcut=False):
    if mask is None:
        return None
    bits = sum(1 << token for token in mask).to_bytes(max(mask) // 8 + 1, "little")
    return SimpleNamespace(mask=lambda: bits, **{"surely_allows": mask.__contains__} if has_shortcut else {})


def assert_follows_reference(logits, settings, draws=1200, history=(0,), generated=0, mask=None, stops=(), refused=()):
    sampling, controller = Sampling(seed=0, **settings), controller_of(mask)
    sampler = Sampler(sampling, stops, len(logits))
    logits = logits.copy()
    logits.flags.writeable = False
    tokens = [sampler.sample(logits, history, generated, NextMask(controller), refused) for _ in range(draws)]
    expected = distribution(logits, sampling, history, generated, mask, stops, refused)
    assert expected[tokens].all()
    errors = np.bincount(tokens, minlength=len(logits)) / draws - expected
    # This is Kolmogorov's bound for one false alarm in 5,000, by id and by rank.
    for ordered in (errors, errors[np.argsort(expected)]):
        assert np.abs(ordered.cumsum()).max() < 2.15 / draws**0.5


@pytest.mark.parametrize("name", ROWS)
def test_exactly_the_references_tokens_are_kept(name):
    for settings in TRUNCATIONS:
        sampling = Sampling(**settings)
        row, truncation = Row(ROWS[name], sampling.temperature or 1), Truncation(sampling)
        expected = distribution(row.logits, sampling)
        kept = truncation.kept(row)
        assert list(kept) == sorted(set(kept))
        assert set(np.flatnonzero(expected)) <= set(kept), settings
        assert all(expected[token] or row.weights(row.logits[[token]]) == 0 for token in kept), settings
        possible = np.flatnonzero(row.weights(row.logits))
        assert {token for token in possible if truncation.surely_keeps(row, token, is_masked=True)} <= set(kept)


@pytest.mark.parametrize("settings", TRUNCATIONS, ids=str)
def test_a_token_that_is_surely_kept_is_kept_under_every_mask_that_has_it(settings):
    sampling, random = Sampling(**settings), Random(0)
    row = Row(ROWS["usual"], sampling.temperature or 1)
    for token in LIKELIEST[:30]:
        if Truncation(sampling).surely_keeps(row, token, is_masked=False):
            harshest = LIKELIEST[: LIKELIEST.index(token) + 1]
            for mask in (harshest, *(random.sample(LIKELIEST, 100) for _ in range(3))):
                assert distribution(row.logits, sampling, mask={token, *mask})[token]


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("settings", [{}, {"temperature": 2, "top_p": 0.713}], ids=str)
def test_awkward_rows(name, settings):
    assert_follows_reference(ROWS[name], settings)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1.5},
        {"top_p": 0.713},
        {"top_k": 5, "top_p": 0.813, "temperature": 1.4},
        {"min_p": 0.1, "temperature": 3, "temperature_last": True},
        {"typical": 0.513},
    ],
    ids=str,
)
def test_under_a_mask_and_penalties(mask, settings):
    history = [LIKELIEST[rank] for rank in (0, 2, 1, 6, 6, 6, 4)]
    settings = settings | PENALTIES | {"logit_bias": {LIKELIEST[10]: 2.0, LIKELIEST[2]: -0.5}}
    assert_follows_reference(ROWS["usual"], settings, 800, history, 5, MASKS[mask])


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"banned_tokens": tuple(LIKELIEST[:2]), "top_k": 3}, {}),
        ({"allowed_tokens": tuple(LIKELIEST[1:9])}, {"mask": MASKS["nearly all"]}),
        ({"ban_eos_token": True, "top_p": 0.513}, {"stops": LIKELIEST[:1]}),
        ({"min_tokens": 2}, {"stops": LIKELIEST[:2], "generated": 1}),
        ({"min_tokens": 1}, {"stops": LIKELIEST[:2], "generated": 1}),
        ({"min_tokens": 9}, {"stops": LIKELIEST[4:6], "mask": {*LIKELIEST[4:6]}}),
        ({"allowed_tokens": (LIKELIEST[0],)}, {"stops": LIKELIEST[4:6], "mask": {*LIKELIEST[3:6]}}),
        ({}, {"refused": LIKELIEST[:3]}),
        ({}, {"refused": LIKELIEST[:3], "mask": {*LIKELIEST[1:3]}}),
    ],
)
def test_bans_and_their_last_resorts(settings, fields):
    assert_follows_reference(ROWS["usual"], settings, 400, **fields)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.913}, {"top_k": 40, "temperature": 1.3}], ids=str)
def test_a_real_size_of_vocabulary(monkeypatch, settings):
    monkeypatch.undo()
    assert_follows_reference(normal(3, 50_257).astype(np.float32), settings, 2000)


def test_a_first_draw_stands_if_it_is_kept_although_a_glance_did_not_show_so():
    assert_follows_reference(np.log(np.array([0.4, 0.33, 0.27], np.float32)), {"top_k": 3, "top_p": 0.5})


def test_a_tail_of_unlikely_tokens_gets_its_share():
    logits = raised(np.zeros(SIZE, np.float32), 7, np.log(50 * (SIZE - 1)))
    row, random = Row(logits), np.random.default_rng(0)
    assert sum(row.draw(random, 1) != 7 for _ in range(10_200)) == pytest.approx(200, abs=45)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_broken_logit_does_no_harm_outside_the_mask(temperature, broken):
    logits = raised(ROWS["usual"].copy(), LIKELIEST[0], broken)
    assert_follows_reference(logits, {"temperature": temperature}, 400, mask=MASKS["nearly all"])


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, *TRUNCATIONS[1::3]], ids=str)
def test_a_controllers_shortcut_changes_no_seeded_token(settings):
    def tokens(controller):
        sampler = Sampler(Sampling(seed=5, **settings), (), SIZE)
        return [sampler.sample(ROWS["usual"], [0], 0, NextMask(controller)) for _ in range(100)]

    for mask in MASKS.values():
        assert tokens(controller_of(mask)) == tokens(controller_of(mask, has_shortcut=True))


@pytest.mark.parametrize("penalty_range", [None, 1, 6, 25])
def test_the_counts_follow_a_history_that_grows_in_leaps_and_is_cut_back(penalty_range):
    random, logits = Random(0), ROWS["usual"][:12]
    sampling = Sampling(penalty_range=penalty_range, logit_bias={3: -9.0}, **PENALTIES)
    penalties, history = Penalties(sampling, 12), random.choices(range(8), k=10)
    for _ in range(300):
        expected = penalised(logits, sampling, history, len(history) - 10)
        assert penalties.applied_to(logits, history, len(history) - 10) == pytest.approx(expected, abs=1e-4)
        if random.random() < 0.1:
            del history[max(len(history) - random.randrange(9), 10) :]
        else:
            history += random.choices(range(12), k=random.choice((0, 1, 1, 1, 2, 9)))


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("alternatives", [0, 3, 20])
def test_logprobs(name, alternatives):
    logits = ROWS[name].astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits)
    entry = logprob_of(ROWS[name], len(logits) // 2, alternatives)
    top = np.argsort(-logits, kind="stable")[:alternatives]
    assert entry.logprob == pytest.approx(expected[len(logits) // 2], abs=1e-5)
    assert [token for token, _ in entry.alternatives] == list(top)
    assert [logprob for _, logprob in entry.alternatives] == pytest.approx(expected[top], abs=1e-5)


@pytest.mark.parametrize("settings", [{}, {"top_k": 20}, {"top_p": 0.9}], ids=str)
def test_rounding_seldom_changes_a_seeded_token(monkeypatch, settings):
    """A pass with drafts rounds differently from one without."""
    monkeypatch.undo()
    logits = normal(3, 20_000).astype(np.float32)
    rounded = logits + np.random.default_rng(0).standard_normal(len(logits), np.float32) * 0.002

    def reply(row, seed):
        sampler = Sampler(Sampling(seed=seed, **settings), (), len(row))
        return [sampler.sample(row, [0], 0, NextMask(None)) for _ in range(10)]

    assert sum(reply(logits, seed) != reply(rounded, seed) for seed in range(60)) <= (12 if "top_p" in settings else 4)

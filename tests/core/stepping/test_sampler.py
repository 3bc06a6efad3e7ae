from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_core.api import ApiError, EngineError, Sampling
from tabby_core.stepping.sampling.logprobs import logprob_of
from tabby_core.stepping.sampling.restrictions import NextMask
from tabby_core.stepping.sampling.sampler import Sampler

LOGITS = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))
SIZE = 20
ids = st.integers(0, SIZE - 1)
shares = st.none() | st.floats(0, 1)


def mask_of(bits):
    return NextMask(SimpleNamespace(mask=lambda: bits))


def shares_drawn(logits, draws, **settings):
    sampler = Sampler(Sampling(seed=0, **settings), (), len(logits))
    counts = Counter(sampler.sample(logits, [0], 0, NextMask(None)) for _ in range(draws))
    return np.array([counts[token] for token in range(len(logits))]) / draws


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [10, 40, 5, 30, 15]),
        ({"temperature": 0.5}, [100, 1600, 25, 900, 225]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, [10, 40, 5, 30, 15]),
        ({"top_p": 0.75}, [0, 40, 0, 30, 15]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [10, 40, 0, 30, 15]),
        ({"typical": 0.2}, [0, 0, 0, 1, 0]),
        ({"temperature": 0.5, "min_p": 0.2}, [0, 16, 0, 9, 0]),
        ({"temperature": 0.5, "min_p": 0.2, "temperature_last": True}, [100, 1600, 0, 900, 225]),
        ({"logit_bias": {2: float(np.log(10)), 77: 1.0}}, [10, 40, 50, 30, 15]),
        ({"banned_tokens": (1,), "allowed_tokens": (0, 1, 3)}, [1, 0, 0, 3, 0]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(settings, weights):
    drawn, expected = shares_drawn(LOGITS, 1500, **settings), np.array(weights) / sum(weights)
    assert list(drawn > 0) == list(expected > 0)
    assert drawn == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize(
    ("logits", "settings", "best"),
    [
        ([4, 3.9, 3, 0], {"repetition_penalty": 1.5}, 2),
        ([-1, -1.1, -1.4, -9], {"repetition_penalty": 1.5}, 2),
        ([4, 3.9, 3, 0], {"repetition_penalty": 1.5, "penalty_range": 2}, 0),
        ([3.5, 4, 3, 0], {"presence_penalty": 0.6}, 0),
        ([3.5, 4, 3, 0], {"presence_penalty": 0.4}, 1),
        ([3.5, 4, 3, 0], {"frequency_penalty": 0.4}, 0),
        ([3.5, 4, 3, 0], {"frequency_penalty": 0.4, "penalty_range": 1}, 1),
    ],
)
def test_penalties_after_the_prompt_0_and_the_output_1_1(logits, settings, best):
    logits = np.array(logits, np.float32)
    before = logits.copy()
    assert Sampler(Sampling(temperature=0, **settings), (), 4).sample(logits, [0, 1, 1], 2, NextMask(None)) == best
    assert list(logits) == list(before)


@given(
    logits=st.lists(st.floats(-1e4, 1e4) | st.sampled_from([-1e30, 0, 1e30]), min_size=SIZE, max_size=SIZE),
    mask=st.sets(ids, min_size=1, max_size=4),
    stops=st.sets(ids),
    sampling=st.builds(
        Sampling,
        temperature=st.none() | st.floats(0, 1e6),
        temperature_last=st.booleans(),
        top_k=st.none() | st.integers(1, 30),
        top_p=shares,
        min_p=shares,
        typical=shares,
        seed=st.integers(0, 2**63 - 1),
        repetition_penalty=st.none() | st.floats(1e-3, 1e3),
        frequency_penalty=st.none() | st.floats(-1e6, 1e6),
        logit_bias=st.dictionaries(ids, st.floats(-1e6, 1e6)),
        banned_tokens=st.sets(st.integers(1, SIZE - 1)).map(tuple),
        allowed_tokens=st.none() | st.sets(ids).map(lambda chosen: (0, *chosen)),
        ban_eos_token=st.booleans(),
    ),
)
@pytest.mark.filterwarnings("error")
def test_no_setting_leads_outside_the_mask(logits, mask, stops, sampling):
    bits = sum(1 << token for token in mask).to_bytes(max(mask) // 8 + 1, "little")
    sample = partial(Sampler(sampling, stops, SIZE).sample, np.array(logits, np.float32), [0, 1, 1], 2, mask_of(bits))
    permitted = (mask & set(sampling.allowed_tokens or mask)) - set(sampling.banned_tokens)
    if possible := permitted or mask & stops:
        assert sample() in possible
    else:
        with pytest.raises(ApiError, match="leave the grammar no token"):
            sample()


@pytest.mark.parametrize("mask", [b"", b"\0", b"\x20"])
def test_a_mask_that_allows_no_logit_is_an_error(mask):
    with pytest.raises(EngineError, match="allows no token"):
        Sampler(Sampling(), (), 5).sample(LOGITS, [0], 0, mask_of(mask))


def test_banning_every_token_is_the_clients_error():
    with pytest.raises(ApiError, match="leave no token") as raised:
        Sampler(Sampling(allowed_tokens=(1,), banned_tokens=(1,)), (), 5)
    assert raised.value.status == 400


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 1}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize(
    ("logits", "mask", "named"),
    [
        ([1, np.nan], None, "nan"),
        ([np.nan, *[1] * 4999], None, "nan"),
        ([*[1] * 4999, np.nan], None, "nan"),
        ([1, np.nan, 2], b"\3", "nan"),
        ([1, np.inf], None, "inf"),
        ([-np.inf, -np.inf], None, "-inf"),
        ([1, -np.inf], b"\2", "-inf"),
    ],
)
def test_logits_that_are_not_numbers_are_an_error(settings, logits, mask, named):
    with pytest.raises(EngineError, match=f"gave {named} as"):
        Sampler(Sampling(**settings), (), len(logits)).sample(np.array(logits, np.float32), [0], 0, mask_of(mask))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.8, "min_p": 0.1}], ids=str)
def test_a_token_that_the_controller_vouches_for_needs_no_mask(settings):
    mask = NextMask(SimpleNamespace(surely_allows=lambda token: True, mask=lambda: pytest.fail("it was computed")))
    assert Sampler(Sampling(seed=0, **settings), (), 5).sample(LOGITS * 99, [0], 0, mask) == 1


def test_logprobs_are_finite():
    entry = logprob_of(np.array([0, -np.inf], np.float32), 1, 20)
    assert (entry.logprob, entry.alternatives) == (-np.inf, ((0, 0), (1, -np.inf)))

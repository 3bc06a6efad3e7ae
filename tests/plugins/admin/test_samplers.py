"""Text completions as SillyTavern asks for them."""

import pytest

from tabby_core.api import Sampling
from tests.plugins.admin.support import events_of, job_for, warnings_in

# SillyTavern's fields with every slider at its default. Many are meant for other servers, and several are names for the
# same setting.
AT_REST = {
    **dict.fromkeys(("max_tokens", "max_new_tokens", "n_predict", "num_predict"), 300),
    **dict.fromkeys(("truncation_length", "num_ctx"), 8192),
    **dict.fromkeys(("temperature", "top_p", "typical", "typical_p", "tfs", "smoothing_curve", "guidance_scale"), 1),
    **dict.fromkeys(("repetition_penalty", "rep_pen", "repeat_penalty", "rep_pen_slope", "n"), 1),
    **dict.fromkeys(("min_p", "top_k", "top_a", "skew", "min_tokens", "smoothing_factor", "max_tokens_second"), 0),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_decay", "nsigma", "top_n_sigma"), 0),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range", "repeat_last_n", "dry_penalty_last_n"), 0),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "mirostat", "mirostat_mode", "min_keep"), 0),
    **dict.fromkeys(("ban_eos_token", "ignore_eos", "temperature_last", "speculative_ngram"), False),
    **dict.fromkeys(("add_bos_token", "skip_special_tokens", "include_reasoning"), True),
    **dict.fromkeys(("custom_token_bans", "negative_prompt", "grammar_string", "model"), ""),
    **dict.fromkeys(("seed", "sampler_seed"), -1),
    **dict.fromkeys(("stop", "stopping_strings"), ("\nUser:", " there")),
    "dry_allowed_length": 2,
    "dry_base": 1.75,
    "dry_sequence_breakers": '["\\n",":","\\"","*"]',
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "xtc_threshold": 0.1,
    "adaptive_target": -0.01,
    "adaptive_decay": 0.9,
    "banned_strings": [],
    "json_schema": {},
    "api_type": "tabby",
}

# What a user changes, and the samplers that the engine then gets.
MOVED = [
    ({"temperature": 0}, {"temperature": 0}),
    ({"rep_pen": 1.1, "rep_pen_range": 512}, {"repetition_penalty": 1.1, "penalty_range": 512}),
    ({"repetition_penalty": 1.2, "rep_pen": 1.1, "rep_pen_range": -1}, {"repetition_penalty": 1.2}),
    ({"typical_p": 0.9, "top_k": -1, "seed": 0}, {"typical": 0.9, "seed": 0}),
    ({"custom_token_bans": "5, 6,", "logit_bias": {"7": -100}}, {"banned_tokens": (5, 6), "logit_bias": {7: -100}}),
    ({"banned_strings": "shivers", "ignore_eos": True}, {"banned_strings": ("shivers",), "ban_eos_token": True}),
    ({"min_length": 4, "logit_bias": []}, {"min_tokens": 4}),
    ({"xtc_probability": 0.5}, {"xtc_probability": 0.5, "xtc_threshold": 0.1}),
    ({"adaptive_target": 0.5}, {"adaptive_target": 0.5, "adaptive_decay": 0.9}),
    ({"mirostat_mode": 2}, {"mirostat_mode": 2, "mirostat_tau": 5, "mirostat_eta": 0.1}),
    ({"dynatemp_low": 1, "dynatemp_high": 1, "dynatemp_exponent": 2}, {}),
    (
        {"dynatemp_low": 0, "dynatemp_high": 2, "dynatemp_exponent": 1},
        {"min_temp": 0, "max_temp": 2, "temp_exponent": 1},
    ),
]


def test_sliders_at_rest_ask_nothing_of_the_engine(start, backend, caplog):
    backend.samplers = frozenset()
    events = events_of(start().post("/v1/completions", json=AT_REST | {"prompt": "Hi", "stream": True, "n": 2}))
    swipes = ["", ""]
    for event in events:
        swipes[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert swipes == ["Hello", "Hello"]
    job = backend.jobs[-1]
    assert (job.sampling, job.constraint, job.max_tokens) == (Sampling(), None, 300)
    assert warnings_in(caplog) == []


def test_each_slider_arrives_under_any_of_its_names(admin, backend):
    for fields, samplers in MOVED:
        assert job_for(admin, backend, **AT_REST | fields).sampling == Sampling(**samplers), fields
    assert job_for(admin, backend, max_length=9, stop_sequence=["x", 5]).max_tokens == 9
    assert 5 in backend.jobs[-1].stop_token_ids


def test_sequence_breakers_may_be_a_list_or_its_json_with_or_without_brackets(admin, backend):
    for breakers in (["\n", ":"], '["\\n", ":"]', '"\\n", ":"'):
        sampling = job_for(admin, backend, dry_multiplier=0.8, dry_sequence_breakers=breakers).sampling
        assert sampling.dry_sequence_breakers == ("\n", ":")


def test_a_sampler_that_the_backend_lacks_is_refused_or_if_a_preset_sets_it_logged_once(start, backend, caplog):
    backend.samplers = frozenset({"top_k"})
    admin = start()
    assert admin.post("/v1/completions", json={"prompt": "Hi", "tfs": 0.9}).json()["error"]["param"] == "tfs"
    admin.post("/v1/sampling/override/switch", json={"overrides": {"tfs": 0.9}}).raise_for_status()
    for _ in range(2):
        assert job_for(admin, backend, top_k=5).sampling == Sampling(top_k=5)
    assert sum("no sampler 'tfs'" in warning for warning in warnings_in(caplog)) == 1


@pytest.mark.parametrize("fields", [{"top_p": 1.5}, {"custom_token_bans": "5,cat"}])
def test_a_value_that_means_nothing_is_refused(admin, fields):
    response = admin.post("/v1/completions", json=AT_REST | {"prompt": "Hi"} | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] in ("top_p", "banned_tokens[1]")

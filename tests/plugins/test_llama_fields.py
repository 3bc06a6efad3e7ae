"""Tests the sampler fields of llama.cpp, which mean the same on each route that takes them."""

import pytest

from tabby_core.api import Sampling
from tests.support.capable_backend import CapableBackend
from tests.support.sdks import scripted_stage

LLAMA_SERVER_PATHS = ("/v1/completions", "/infill")
PRESET = {"temperature": {"override": 0}, "repetition_penalty": {"override": 1.2}}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    samplers = {"temperature", "repetition_penalty", "frequency_penalty", "presence_penalty", "penalty_range"}
    backend = CapableBackend("Done.", samplers=frozenset(samplers))
    protocols = ["openai", "ollama", "code_completion"]
    with scripted_stage(tmp_path_factory.mktemp("models"), backend, protocols, sampling=PRESET) as stage:
        yield stage


def post(stage, path, fields):
    return stage.http.post(path, json={"prompt": "Hi"} | ({"options": fields} if path == "/api/generate" else fields))


@pytest.mark.parametrize("path", [*LLAMA_SERVER_PATHS, "/api/generate"])
@pytest.mark.parametrize(
    ("fields", "samplers"),
    [
        ({}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1.5, "repeat_last_n": 64}, {"repetition_penalty": 1.5, "penalty_range": 64}),
        ({"repeat_penalty": 1.5, "repeat_last_n": -1}, {"repetition_penalty": 1.5}),
        ({"repeat_last_n": 64}, {"repetition_penalty": 1.2, "penalty_range": 64}),
        ({"repeat_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1, "repeat_last_n": 0}, {}),
    ],
)
def test_repeat_last_n_is_the_range_of_every_penalty(stage, path, fields, samplers):
    post(stage, path, fields).raise_for_status()
    assert stage.backend.jobs[-1].sampling == Sampling(temperature=0, **samplers)


@pytest.mark.parametrize("path", LLAMA_SERVER_PATHS)
@pytest.mark.parametrize(
    ("fields", "samplers"),
    [
        ({"rep_pen": 1.1, "repeat_penalty": 1.5}, {}),
        ({"repetition_penalty": 1.1, "repeat_last_n": 0}, {}),
        ({"rep_pen": 1.1, "frequency_penalty": 1, "rep_pen_range": 0, "repeat_last_n": 0}, {"frequency_penalty": 1}),
    ],
)
def test_a_usual_name_outranks_llama_server_s(stage, path, fields, samplers):
    post(stage, path, fields).raise_for_status()
    assert stage.backend.jobs[-1].sampling == Sampling(temperature=0, repetition_penalty=1.1, **samplers)


@pytest.mark.parametrize("path", LLAMA_SERVER_PATHS)
@pytest.mark.parametrize(
    ("field", "value"), [("repeat_penalty", -1), ("repeat_last_n", -2), ("mirostat", 2), ("dynatemp_range", 0.5)]
)
def test_a_refusal_names_the_field_that_was_sent(stage, path, field, value):
    response = post(stage, path, {field: value})
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field

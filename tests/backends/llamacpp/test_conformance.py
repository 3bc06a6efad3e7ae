"""Runs the backend conformance kit on llama.cpp, with SmolLM2."""

import pytest

from tabby_backends.llamacpp import LlamaCppBackend
from tabby_core.testing.backends import BackendConformance
from tests.support.weights.gguf import smollm2_gguf

pytestmark = pytest.mark.llamacpp


class TestSmolLM2(BackendConformance):
    backend = LlamaCppBackend()
    settings = {"max_seq_len": 512, "max_batch_size": 3, "threads": 1}
    cache_slack = 8

    @pytest.fixture(scope="class")
    @classmethod
    def model_path(cls):
        return smollm2_gguf()

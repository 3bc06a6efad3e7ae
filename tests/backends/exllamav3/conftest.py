"""Fixtures for the exllamav3 tests: the library with its stand-in kernels, a tiny model, and an engine."""

import gc
from unittest.mock import patch

import pytest

from tabby_backends.exllamav3.settings import ExLlamaV3Settings
from tabby_core.models.files.folder import local_source
from tests.backends.exllamav3.jobs import load
from tests.backends.exllamav3.stand_in import standing_in
from tests.backends.exllamav3.weights.models import write_random_llama, write_random_with_mtp

DRAFTING = {
    "plain": {},
    "ngram": {"draft_mode": "ngram", "ngram_match_min": 1},
    "hybrid": {"hybrid_draft_tokens": 3},
    "model": {"draft_model_name": "tiny"},
    "mtp": {"recurrent_checkpoint_interval": 256},
}


@pytest.fixture(scope="module")
def library():
    # Every load asks whether any objects are frozen, and Python would walk all of them to count them.
    with standing_in(), patch.object(gc, "get_freeze_count", lambda: 1):
        import exllamav3

        gc.freeze()  # Every load collects garbage, which is slow if it must scan all of torch.
        yield exllamav3


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_random_llama(tmp_path_factory.mktemp("exllamav3") / "tiny")


@pytest.fixture(scope="module")
def driver(library, tiny):
    with load(tiny) as driver:
        yield driver


@pytest.fixture(scope="module", params=DRAFTING)
def drafting(request, library, tiny, tmp_path_factory):
    folder = write_random_with_mtp(tmp_path_factory.mktemp("drafting") / "mtp") if request.param == "mtp" else tiny
    with load(folder, draft_model_dir=str(tiny.parent), **DRAFTING[request.param]) as driver:
        yield driver


@pytest.fixture
def describe(library, tiny):
    """Build the library's model and caches for some settings, and read no weights."""
    from tabby_backends.exllamav3.loading import LoadedModel

    return lambda folder=tiny, **settings: LoadedModel(local_source(folder), ExLlamaV3Settings(**settings))

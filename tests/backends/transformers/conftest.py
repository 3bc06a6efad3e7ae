"""Fixtures for the tests of the transformers backend."""

import pytest


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Compute on one thread. More threads only slow a tiny model down, above all while other tests run."""
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)

import pytest

from tests.engines.launch import write_model_with_markers


@pytest.fixture(scope="session")
def marked_model(tmp_path_factory):
    return write_model_with_markers(tmp_path_factory.mktemp("smol"))

import os

import pytest

from tabby_backends.common.openmp import limit_spinning


@pytest.mark.parametrize(
    ("environment", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_spinning_is_limited_unless_the_operator_has_chosen(monkeypatch, environment, spins):
    monkeypatch.setattr(os, "environ", dict(environment))
    limit_spinning()
    assert os.environ.get("GOMP_SPINCOUNT") == spins

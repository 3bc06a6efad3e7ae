"""Runs `FormatConformance` on every bundled format. Set TABBY_TEST_SEED to get other random examples."""

import os

import pytest

from tabby_core.testing.formats import FormatConformance
from tests.formats.bundled import FORMATS
from tests.formats.samples import SAMPLES
from tests.support.files import SHARED, shared_models

SEED = int(os.environ.get("TABBY_TEST_SEED", "0"))


def test_each_format_has_samples():
    assert SAMPLES.keys() == FORMATS.keys()


for name, format_ in FORMATS.items():
    models = [SHARED / "models" / row["model"] for row in shared_models() if row["tool_format"] == name]
    fields = {"format": format_, "samples": SAMPLES[name], "models": models, "seed": SEED}
    # The formats share the parser and the grammar builders, so each needs fewer examples than a lone plugin.
    globals()[f"Test_{name}"] = type("Quick", (FormatConformance,), fields | {"examples": 70})
    globals()[f"TestAtLength_{name}"] = pytest.mark.soak(type("Long", (FormatConformance,), fields | {"examples": 300}))

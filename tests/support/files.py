"""Files that tests read: real weights from the hub, and third-party templates from beside the checkout."""

import json
from functools import cache
from pathlib import Path

import pytest

from tests.support.weights.hub import hub_model

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")


def smollm2_folder():
    """A tiny model that was not trained for tools."""
    return _downloaded(SMOLLM2)


def granite_folder():
    """A small model that was trained for tools."""
    return _downloaded(GRANITE)


@cache
def _downloaded(repository):
    """Download the model, or end the run with one message, since hundreds of tests would fail for the same reason."""
    try:
        return hub_model(repository, "*.json", "*.jinja", "model.safetensors")
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    pytest.exit(f"The tests need {repository} from the Hugging Face hub, and could not download it ({reason})", 1)


def shared_models():
    """The rows of models/index.json, or none if the folder is absent."""
    index = SHARED / "models" / "index.json"
    return json.loads(index.read_bytes()) if index.exists() else []

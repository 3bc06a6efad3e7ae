"""Tests which files of a folder or repository make up the model. These tests do not need llama.cpp."""

import subprocess
import sys

import pytest

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_core.api import SetupError
from tests.backends.llamacpp.support import BACKEND, source

SHARDS = ["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]
REPOSITORY = ("README.md", "M-Q4_K.gguf", "M-Q4_K_M.gguf", "m.q8_0.gguf", "M-F16.gguf", "mmproj-M-F16.gguf", *SHARDS)


def test_the_entry_module_imports_nothing_heavy():
    code = "import sys, tabby_backends.llamacpp; assert not {'numpy', 'llama_cpp'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_variant_is_listed_under_the_shortest_name_that_chooses_it():
    assert BACKEND.variants(source(*REPOSITORY, "other-Q4_K.gguf")) == {
        "M-Q4_K": "M-Q4_K.gguf",
        "other-Q4_K": "other-Q4_K.gguf",
        "Q4_K_M": "M-Q4_K_M.gguf",
        "q8_0": "m.q8_0.gguf",
        "F16": "M-F16.gguf",
        "BF16": SHARDS[0],
    }


@pytest.mark.parametrize(("file", "score"), [("m.gguf", 80), ("M.GGUF", 80), ("model.safetensors", 0)])
def test_score(file, score):
    assert BACKEND.score(source(file), LlamaCppSettings()) == score


@pytest.mark.parametrize(
    ("variant", "files"),
    [
        ("Q8_0", ["m.q8_0.gguf"]),
        ("q4_k", ["M-Q4_K.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("BF16", SHARDS),
        ("M-Q4_K.gguf", ["M-Q4_K.gguf"]),
        (None, ["M-Q4_K_M.gguf"]),
    ],
)
def test_a_quantisation_name_picks_its_files(variant, files):
    assert BACKEND.weights(source(*REPOSITORY, variant=variant)) == files


def test_a_lone_model_needs_no_name():
    assert BACKEND.weights(source("mmproj-F16.gguf", "imatrix.gguf", "m.gguf")) == ["m.gguf"]


@pytest.mark.parametrize("prefix", ["mtp-", "dflash-", "eagle3-", "dspark-"])
def test_a_draft_head_is_not_a_model(prefix):
    draft = f"{prefix}m-Q8_0.gguf"
    assert BACKEND.weights(source(draft, "m-Q8_0.gguf", variant="Q8_0")) == ["m-Q8_0.gguf"]
    with pytest.raises(SetupError, match="no GGUF file has the quantisation Q8_0"):
        BACKEND.weights(source(draft, "m-Q4_0.gguf", variant="Q8_0"))


def test_a_model_may_have_a_draft_heads_marker_in_capitals_or_be_named_in_full():
    assert BACKEND.weights(source("README.md", "M-MTP-Q8_0.gguf")) == ["M-MTP-Q8_0.gguf"]
    assert BACKEND.weights(source("m-mtp-Q8_0.gguf")) == ["m-mtp-Q8_0.gguf"]
    assert BACKEND.weights(source("m.gguf", "m-mtp-Q8_0.gguf", variant="m-mtp-Q8_0.gguf")) == ["m-mtp-Q8_0.gguf"]


def test_a_projector_beside_safetensors_does_not_attract_this_backend():
    assert BACKEND.score(source("model.safetensors", "mmproj-F16.gguf"), LlamaCppSettings()) == 0


def test_any_shard_stands_for_all():
    assert BACKEND.weights(source(SHARDS[1])) == SHARDS


@pytest.mark.parametrize(
    ("files", "variant", "message"),
    [
        (("m-Q8_0.gguf",), "Q2_K", "no GGUF file has the quantisation Q2_K; there are: m-Q8_0.gguf"),
        (("a-Q8_0.gguf", "b-Q8_0.gguf"), "Q8_0", "name one GGUF file.*a-Q8_0.gguf, b-Q8_0.gguf"),
        (("a.gguf", "b.gguf"), None, "name one GGUF file.*a.gguf, b.gguf"),
        (("model.safetensors",), None, "no .gguf file"),
    ],
)
def test_doubt_is_an_error_that_lists_the_choices(files, variant, message):
    with pytest.raises(SetupError, match=message):
        BACKEND.weights(source(*files, variant=variant))

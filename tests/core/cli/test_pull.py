"""`tabby-core pull`, with the hub's real library against a mock hub."""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tabby_core.api import SetupError
from tabby_core.models.files import hub_cache
from tests.core.cli.mock_hub import REPOSITORY, MockHub
from tests.support.process import TABBY_CORE
from tests.support.waiting import wait_until

CHUNK = constants.DOWNLOAD_CHUNK_SIZE  # the library writes nothing until it has this much
WEIGHTS = random.Random(0).randbytes(CHUNK + 2**20)
SAFETENSORS = {
    "config.json": b'{"max_position_embeddings": 64}',
    "tokenizer.json": b"{}",
    "model.safetensors": WEIGHTS,
    "pytorch_model.bin": b"the same weights again",
    "onnx/model.onnx": b"and again",
}


@pytest.fixture
def hub():
    with MockHub(SAFETENSORS) as hub:
        yield hub


@pytest.fixture
def start(hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= hub.environment(tmp_path / "hf")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test runner in the background ignores SIGINT, and its children would too.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *words, **more: subprocess.Popen([*TABBY_CORE, *words], cwd=tmp_path, env=environment | more, **pipes)
    signal.signal(signal.SIGINT, before)


def finish(process, status=0):
    out, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    return out, errors


def test_an_interrupted_download_is_continued_and_only_needed_files_come(hub, start, tmp_path):
    hub.stall_after = CHUNK + 2**19
    first = start("pull", REPOSITORY)
    wait_until(lambda: [file.stat().st_size for file in tmp_path.rglob("*.partial")] == [CHUNK], 120)
    first.send_signal(signal.SIGINT)
    assert "same command to continue" in finish(first, 130)[1]
    (row,) = json.loads(finish(start("list", "--json"))[0])
    assert "download is unfinished" in row["error"]

    hub.stall_after = None
    out, errors = finish(start("pull", REPOSITORY))
    assert "11.5 MB of weights for the transformers backend" in errors
    assert Path(out.strip(), "model.safetensors").read_bytes() == WEIGHTS
    assert not list(tmp_path.rglob("*.partial"))
    assert "was already on disk" in finish(start("pull", REPOSITORY))[1]
    small = [("config.json", 0), ("tokenizer.json", 0)]
    assert sorted(hub.downloads) == sorted([*small, ("model.safetensors", 0), ("model.safetensors", CHUNK)])


def test_only_the_shards_of_the_named_quantisation_and_the_projector_come(hub, start):
    wanted = ["tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf", "mmproj-tiny-F16.gguf"]
    hub.files = {name: name.encode() for name in ("tiny-Q4_K_M.gguf", *wanted)}
    finish(start("pull", f"{REPOSITORY}:q8_0"))
    assert hub.downloads == [(name, 0) for name in wanted]


def test_a_mirror_that_names_a_newer_commit_than_it_holds_gives_the_model_and_it_then_opens_offline(hub, start):
    hub.newest_commit = "d" * 40
    folder = finish(start("pull", REPOSITORY))[0]
    assert Path(folder.strip(), "model.safetensors").read_bytes() == WEIGHTS
    hub.server_close()
    assert finish(start("pull", REPOSITORY))[0] == folder


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("acme/absent", "check the spelling, and for a private one set HF_TOKEN or run `hf auth login`"),
        (f"{REPOSITORY}@no-such-branch", "no branch, tag or commit 'no-such-branch'"),
        (REPOSITORY, f"/{REPOSITORY}, and then set HF_TOKEN or run `hf auth login`"),
    ],
)
def test_a_mistyped_or_gated_model_is_an_error_that_says_what_to_do(hub, start, name, advice):
    hub.is_gated = True
    out, errors = finish(start("pull", name), 1)
    assert (out, errors.splitlines()[-1].startswith(f"Error: '{name}' is not on disk")) == ("", True)
    assert advice in errors.splitlines()[-1]


def test_so_is_a_gated_model_whose_small_files_are_open(hub, start):
    hub.files, hub.is_gated = {"README.md": b"Ask first.", "tiny-Q4_K_M.gguf": b"weights"}, True
    assert "it is gated: accept its licence" in finish(start("pull", REPOSITORY), 1)[1]


def test_a_model_whose_backend_is_left_out_names_that_backend(hub, start):
    hub.files = {"tiny-Q4_K_M.gguf": b"weights"}
    assert "leaves out: llamacpp" in finish(start("pull", REPOSITORY, "--plugins=-llamacpp"), 1)[1]


def test_a_model_that_is_on_disk_does_not_wait_for_a_silent_hub(hub, start):
    folder = finish(start("pull", REPOSITORY))[0]
    hub.is_silent = True  # it stays so for the whole test, so a command that waited for it would never end
    out, errors = finish(start("pull", REPOSITORY))
    assert (out, errors.count("has not answered in 3 s")) == (folder, 1)


@pytest.mark.parametrize("branches", [[], ["other"]])
def test_a_new_commit_replaces_a_download_only_once_its_own_weights_are_there(hub, start, branches):
    for branch in branches:
        finish(start("pull", f"{REPOSITORY}@{branch}"))
        hub.push({"model.safetensors": b"of the main branch"})
    before = finish(start("pull", REPOSITORY))[0]
    hub.push({"README.md": b"A better title."})
    finish(start("inspect", REPOSITORY))
    assert finish(start("pull", REPOSITORY, HF_HUB_OFFLINE="1"))[0] == before
    after = finish(start("pull", REPOSITORY))[0]
    assert before != after == finish(start("pull", REPOSITORY, HF_HUB_OFFLINE="1"))[0]


def test_the_newest_whole_download_is_used_if_another_program_has_moved_the_revision(hub, start, tmp_path):
    before = Path(finish(start("pull", REPOSITORY))[0].strip())
    newer = shutil.copytree(before, before.with_name("e" * 40), symlinks=True)
    (newer / "model.safetensors").rename(newer / "model-00001-of-00002.safetensors")
    shards = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    (newer / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (before.parents[1] / "refs/main").write_text(newer.name)
    assert Path(finish(start("pull", REPOSITORY, HF_HUB_OFFLINE="1"))[0].strip()) == before


def test_a_reranker_is_to_be_served_and_not_chatted_with(hub, start):
    hub.files = SAFETENSORS | {"config.json": b'{"architectures": ["BertForSequenceClassification"]}'}
    assert finish(start("pull", REPOSITORY))[1].endswith(f"Serve it at /v1/rerank: tabby-core serve {REPOSITORY}\n")


def test_a_damaged_download_never_enters_the_cache(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    blob = tmp_path / hashlib.sha256(WEIGHTS).hexdigest()
    blob.with_suffix(".partial").write_bytes(b"not the start of the weights")
    arguments = (blob, f"{hub.url}/{REPOSITORY}/resolve/main/model.safetensors", len(WEIGHTS), "model.safetensors")
    with pytest.raises(SetupError, match="is damaged"):
        hub_cache._complete(*arguments, token=None)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_reported_before_the_download(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _folder: SimpleNamespace(free=10**9))
    with pytest.raises(SetupError, match=r"needs 3\.0 GB more, and .* has 1\.0 GB free"):
        hub_cache._complete(tmp_path / "blob", hub.url, 3 * 10**9, "model.safetensors", token=None)


def test_a_blank_name_is_a_usage_error(invoke):
    result = invoke("pull", "")
    assert result.exit_code == 2
    assert "MODEL is blank" in result.stderr

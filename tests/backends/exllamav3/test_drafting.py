"""Tests the library's own drafting: how a draft model or a prediction head loads, and that no output changes."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tabby_backends.exllamav3.settings import ExLlamaV3Settings
from tabby_core.api import SetupError
from tabby_core.models.files.folder import local_source
from tests.backends.exllamav3.jobs import generator, load, loaded_model, run
from tests.backends.exllamav3.weights.models import write_random_with_mtp

REPETITIVE = "one two three one two three one two three one two"


def count_steps(driver, monkeypatch):
    steps, iterate = [], generator(driver).iterate
    monkeypatch.setattr(generator(driver), "iterate", lambda: steps.append(1) or iterate())
    return steps


@pytest.mark.parametrize(
    "settings",
    [
        {"draft_mode": "ngram", "ngram_match_min": 1},
        {"hybrid_draft_tokens": 2},
        {"draft_model_name": "tiny", "draft_num_tokens": 3},
        {"draft_model_name": "tiny", "dynamic_draft": True},
    ],
    ids=str,
)
def test_drafting_keeps_the_output_and_saves_steps(driver, tiny, monkeypatch, settings):
    options = {"allowed_tokens": (70, 71, 72)}  # With so few tokens, the output repeats itself.
    if "draft_model_name" in settings:
        options = {}
    with load(tiny, draft_model_dir=str(tiny.parent), **settings) as drafting:
        steps = count_steps(drafting, monkeypatch)
        assert run(drafting, REPETITIVE, 48, **options) == run(driver, REPETITIVE, 48, **options)
        assert len(steps) < 44


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return write_random_with_mtp(tmp_path_factory.mktemp("head") / "m")


def test_a_prediction_head_drafts_by_default_without_changing_the_output(library, with_head, monkeypatch):
    with load(with_head, speculation=False) as plain, load(with_head) as drafting:
        plain_steps, steps = count_steps(plain, monkeypatch), count_steps(drafting, monkeypatch)
        assert run(drafting, max_tokens=48) == run(plain, max_tokens=48)
        assert len(steps) < 48 == len(plain_steps)
        assert (drafting.engine.max_batch_size, generator(drafting).draft_max_rows) == (4, 32)


@pytest.mark.parametrize(
    ("room", "cache", "has_head"), [(16384 * 2, 16384, True), (16384, 16384, False), (16383, 8192, False)]
)
def test_a_head_that_nobody_asked_for_gives_way_before_the_cache(
    library, with_head, monkeypatch, room, cache, has_head
):
    def load_if_it_fits(model, draft_model=None, **options):
        caches = [reference() for reference in model.cache_weakrefs.values()]
        if caches and caches[0].max_num_tokens * (2 if draft_model else 1) > room:
            raise torch.OutOfMemoryError
        original(model, draft_model=draft_model, **options)

    original = library.Model.load
    monkeypatch.setattr(library.Model, "load", load_if_it_fits)
    with load(with_head) as driver:
        assert (loaded_model(driver).cache_size, loaded_model(driver).draft is not None) == (cache, has_head)


@pytest.mark.parametrize("fault", ["no weights", "no kernel"])
def test_a_broken_head_fails_the_load_only_if_it_was_asked_for(library, with_head, tmp_path, monkeypatch, fault):
    folder = shutil.copytree(with_head, tmp_path / "m")
    if fault == "no weights":
        weights = load_file(with_head / "with_head.safetensors")
        save_file({k: v for k, v in weights.items() if not k.startswith("mtp.")}, folder / "with_head.safetensors")
    else:
        monkeypatch.setattr(library.Generator, "iterate_draftmodel_mtp_gen", lambda *_: 1 / 0)
    small = {"warmup": fault == "no kernel", "max_seq_len": 200, "max_batch_size": 1}
    with load(folder, **small) as driver:
        assert len(run(driver)) == 12
    with pytest.raises(SetupError), load(folder, draft_mode="mtp", **small):
        pass


def test_the_parts_of_a_model_share_its_gpu_split(describe, library, tiny, monkeypatch):
    def take_a_gigabyte(_model, use_per_device, **_):
        splits.append(use_per_device)
        held[use_per_device.index(max(use_per_device))] += 2**30

    held, splits = [5 * 2**30, 0], []  # Another model has taken five.
    monkeypatch.setattr(library.Model, "load", take_a_gigabyte)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_allocated", held.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    for own in ((), (3,)):
        settings = {"gpu_split": (8, 0, 4), "draft_gpu_split": own, "draft_model_name": str(tiny)}
        describe(warmup=False, **settings)._read_weights(lambda *_: None)
    assert splits == [[8, 0, 4], [7, 0, 4], [3], [8, 0, 4]]


def test_a_draft_that_loads_with_the_model_is_not_loaded_alone(describe, library, tiny, monkeypatch):
    loaded, calls = describe(warmup=False, draft_model_name=str(tiny)), []
    loaded.draft.caps["load_with_target"] = True
    monkeypatch.setattr(library.Model, "load", lambda model, draft_model=None, **_: calls.append((model, draft_model)))
    loaded._read_weights(lambda *_: None)
    assert calls == [(loaded.model, loaded.draft)]


def test_drafting_keys_reach_the_library(describe, library, monkeypatch):
    given = {}
    monkeypatch.setattr("tabby_backends.exllamav3.loading.FastForwardGenerator", lambda *_, **keys: given.update(keys))
    keys = {"ngram_corpus": "words.sam", "draft_max_rows": 9, "sparse_draft_head": 4096}
    describe(draft_mode="ngram", **keys).new_generator()
    assert given.items() >= (keys | {"draft_confidence": None}).items()


def test_a_draft_model_is_found_in_the_model_dir_unless_disabled(library, tiny):
    from tabby_backends.exllamav3.loading import LoadedModel

    source = local_source(tiny, model_dir=tiny.parent)
    assert Path(LoadedModel(source, ExLlamaV3Settings(draft_model_name="tiny")).draft.config.directory) == tiny
    assert LoadedModel(source, ExLlamaV3Settings(draft_model_name="tiny", draft_mode="disabled")).draft is None


@pytest.mark.parametrize("keys", [{"draft_model_dir": "~", "draft_model_name": "tiny"}, {"draft_model_name": "~/tiny"}])
def test_a_draft_models_path_may_begin_with_a_tilde(describe, tiny, monkeypatch, keys):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tiny.parent))
    assert Path(describe(**keys).draft.config.directory) == tiny

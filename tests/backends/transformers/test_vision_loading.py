"""Tests when a model gets vision, what it says when it does not, and the keys that bound what images cost."""

import json
import os
from importlib.util import find_spec

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tabby_backends.transformers import TransformersBackend, TransformersSettings
from tabby_core.api import ApiError, SetupError
from tabby_core.models.files.folder import local_source
from tabby_core.stepping.runner import Feed
from tests.backends.transformers.tiny import assert_fresh, runner_for, save, tiny_model
from tests.backends.transformers.tiny_vision import END, IMAGE, START, noise, save_vision_model

TOKENS = list(range(60, 80))


def assert_text_only(folder, model, **settings):
    runner = runner_for(folder, **settings)
    assert not runner.media_types
    assert_fresh(runner.forward([Feed(0, 0, TOKENS, True)]), model, TOKENS)
    return runner


def edit_processor(folder, **entries):
    file = folder / "processor_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | entries))


def drop_tensors(folder, word):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if word not in name}
    assert len(kept) < len(tensors)
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"])
def test_vision_false_leaves_the_tower_out(model_type, tmp_path, caplog):
    model, _ = save_vision_model(model_type, tmp_path)
    runner = assert_text_only(tmp_path, model, vision=False)
    assert not [name for name, _ in runner.model.named_parameters() if "vision" in name or "visual" in name]
    assert "text only" not in caplog.text


def test_vision_true_on_a_text_model_just_loads(tmp_path):
    model = tiny_model("llama")
    assert_text_only(save(model, tmp_path), model, vision=True)
    assert not TransformersBackend().has_vision(local_source(tmp_path), TransformersSettings())


def test_a_model_without_its_processor_is_served_for_text(tmp_path, caplog):
    model, _ = save_vision_model("llava", tmp_path)
    assert TransformersBackend().has_vision(local_source(tmp_path), TransformersSettings())
    (tmp_path / "processor_config.json").unlink()
    assert not TransformersBackend().has_vision(local_source(tmp_path), TransformersSettings())
    assert_text_only(tmp_path, model)
    assert "text only, because its processor cannot be loaded" in caplog.text


@pytest.mark.parametrize(("processor", "package"), [("Pixtral", "torchvision"), ("SmolVLM", "num2words")])
def test_a_package_that_the_processor_needs_is_named(tmp_path, caplog, processor, package):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    model, _ = save_vision_model("mistral3", tmp_path)
    edit_processor(tmp_path, processor_class=f"{processor}Processor")
    assert_text_only(tmp_path, model)
    assert f"pip install {package}" in caplog.text


def test_a_checkpoint_may_lack_its_vision_weights_but_no_others(tmp_path, caplog):
    model, _ = save_vision_model("qwen3_5", tmp_path)
    drop_tensors(tmp_path, "visual")
    assert_text_only(tmp_path, model)
    assert "text only, because it cannot be loaded with vision" in caplog.text
    drop_tensors(tmp_path, "lm_head")
    with pytest.raises(SetupError, match="lm_head"):
        runner_for(tmp_path)


def test_a_processor_that_does_not_suit_the_model_turns_vision_off(tmp_path, caplog):
    model, _ = save_vision_model("llava", tmp_path)
    edit_processor(tmp_path, patch_size=4)
    assert_text_only(tmp_path, model)
    assert "a test with an image failed: Image features and image tokens do not match" in caplog.text


def test_an_architecture_that_would_be_computed_wrongly_is_served_for_text(tmp_path, monkeypatch, caplog):
    model, _ = save_vision_model("qwen3_vl", tmp_path)
    own = transformers.Qwen3VLModel.get_vision_position_ids
    # Positions that do not simply continue from the image's start cannot be computed for the image alone.
    monkeypatch.setattr(
        transformers.Qwen3VLModel, "get_vision_position_ids", lambda *given, **named: 2 * own(*given, **named)
    )
    assert_text_only(tmp_path, model)
    assert "text only, because its architecture gives other logits" in caplog.text


def test_a_processors_own_code_never_runs(tmp_path):
    save_vision_model("llava", tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_processor(tmp_path, processor_class="Own", auto_map={"AutoProcessor": "own.Own"})
    runner_for(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("model_type", "whole", "bounded"), [("idefics3", 10 * 4, 5 * 4), ("qwen3_vl", 36, 16)])
def test_max_image_edge_bounds_an_images_tokens(tmp_path, model_type, whole, bounded):
    save_vision_model(model_type, tmp_path)
    runners = [runner_for(tmp_path), runner_for(tmp_path, max_image_edge=64)]
    assert [runner.media_ids(noise(0, (200, 200))).count(IMAGE) for runner in runners] == [whole, bounded]
    os.utime(tmp_path / "processor_config.json", (1, 1))
    assert len({runner.state_key for runner in [*runners, runner_for(tmp_path)]}) == 3


def test_one_pixel_is_an_image_and_a_line_that_the_processor_refuses_is_a_400(tmp_path):
    save_vision_model("qwen3_vl", tmp_path)
    runner = runner_for(tmp_path)
    assert runner.media_ids(noise(0, (1, 1))) == [START, *[IMAGE] * 4, END]
    with pytest.raises(ApiError, match="aspect ratio") as raised:
        runner.media_ids(noise(0, (900, 1)))
    assert (raised.value.status, raised.value.code) == (400, "invalid_image")

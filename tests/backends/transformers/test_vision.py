"""Tests that each way to read a prompt with images gives the logits of transformers' own forward pass."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tabby_backends.transformers import TransformersBackend, vision
from tabby_core.api import IMAGE_TYPES, Job, Sampling
from tabby_core.stepping.runner import Feed
from tabby_core.testing.engines import drive
from tests.backends.transformers.tiny import SHAPE, runner_for
from tests.backends.transformers.tiny_vision import CONFIGS, PLACEHOLDERS, TEXT, noise, save_vision_model
from tests.support.client import served
from tests.support.images import attachment, data_url, media

WIDE, TALL, OTHER = noise(1), noise(2, (64, 96)), noise(3)
WORDS = "Say what this picture shows, and how it differs from the others. "


@dataclass
class Subject:
    model_type: str
    folder: Path
    model: object
    processor: object

    def inputs(self, parts):
        """What transformers makes of a prompt, whose parts are texts and attachments."""
        text = "".join(part if isinstance(part, str) else PLACEHOLDERS[self.model_type] for part in parts)
        images = [part.image() for part in parts if not isinstance(part, str)]
        return self.processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def feeds(self, reader, parts, slot=0):
        """One feed for each part. `reader` is a runner or an engine."""
        feeds, position = [], 0
        for part in parts:
            is_text = isinstance(part, str)
            ids = self.processor.tokenizer.encode(part) if is_text else reader.media_ids(part)
            feeds.append(
                Feed(slot, position, ids, is_text, media=() if is_text else (media(part, position, len(ids)),))
            )
            position += len(ids)
        assert [id_ for feed in feeds for id_ in feed.tokens] == self.inputs(parts)["input_ids"][0].tolist()
        return feeds

    def check(self, runner, parts, *, slot=0, held=0):
        """Feed all but the first `held` parts, compare the last logits, and return the length after each part."""
        feeds = self.feeds(runner, parts, slot)
        rows = [row for feed in feeds[held:] for row in runner.forward([feed])]
        self.assert_logits(rows[-1], parts)
        return [feed.position + len(feed.tokens) for feed in feeds]

    def assert_logits(self, row, parts):
        expected = self.model(**self.inputs(parts)).logits[0, -1]
        torch.testing.assert_close(torch.tensor(row), expected, atol=2e-3, rtol=0)


@pytest.fixture(scope="module", params=CONFIGS)
def subject(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return Subject(request.param, folder, *save_vision_model(request.param, folder))


def test_logits_are_the_models_own_also_after_a_copy_a_truncation_and_a_restore(subject, tmp_path):
    runner = runner_for(subject.folder, disk_cache_dir=str(tmp_path))
    assert runner.media_types == IMAGE_TYPES
    assert runner.rewinds == (subject.model_type not in {"gemma3", "qwen3_5"})
    # The processor that stands in for Mistral 3's can count only images of one shape.
    first = ["Look at", WIDE, "and", WIDE if subject.model_type == "mistral3" else TALL, OTHER, "now"]
    ends = subject.check(runner, first)

    runner.copy(0, 1, ends[-1])
    subject.check(runner, [*first, WIDE, "again"], slot=1, held=6)
    runner.restore(2, runner.save(0))
    subject.check(runner, [*first, "more"], slot=2, held=6)
    if runner.rewinds:
        runner.copy(0, 3, ends[2])
        subject.check(runner, [*first[:3], WORDS, "end"], slot=3, held=3)
        runner.truncate(0, ends[2])
        subject.check(runner, [*first[:3], WORDS, OTHER, "end"], held=3)
    runner.truncate(0, 0)
    subject.check(runner, [WORDS, "end"])
    runner.truncate(0, 0)
    subject.check(runner, [TALL, "first"])


def test_the_images_matter_to_these_models(subject):
    logits = [subject.model(**subject.inputs(["Look at", image, "now"])).logits[0, -1] for image in (WIDE, OTHER)]
    assert (logits[0] - logits[1]).abs().max() > 0.05


def test_replies_are_generates_in_a_batch_from_the_cache_and_after_a_restart(subject, tmp_path):
    prompts = [[WORDS, image, WORDS * 2] for image in (WIDE, OTHER, TALL)]
    expected = []
    for parts in prompts:
        ids = subject.model.generate(**subject.inputs(parts), max_new_tokens=6, do_sample=False, eos_token_id=None)
        expected.append(ids[0, -6:].tolist())

    def job(engine, parts):
        feeds = subject.feeds(engine, parts)
        prompt = [id_ for feed in feeds for id_ in feed.tokens]
        return Job(prompt=prompt, media=feeds[1].media, max_tokens=6, sampling=Sampling(temperature=0))

    settings = {"isolate": False, "threads": 1, "chunk_size": 48, "disk_cache_dir": str(tmp_path)}
    for rounds_are_cached in ([False, True], [True]):
        with drive(TransformersBackend(), subject.folder, settings) as driver:
            jobs = [job(driver.engine, parts) for parts in prompts]
            for is_cached in rounds_are_cached:
                outcomes = driver.run_together(jobs)
                assert [outcome.token_ids for outcome in outcomes] == expected
                for outcome, one in zip(outcomes, jobs, strict=True):
                    assert (outcome.done.cached_tokens > one.media[0].start) == is_cached


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "qwen3_vl"])
def test_the_servers_prompt_has_each_marker_of_the_template_once(model_type, tmp_path):
    model, processor = save_vision_model(model_type, tmp_path)
    content = [{"type": "image_url", "image_url": {"url": data_url("red")}}, {"type": "text", "text": WORDS}]
    with served({"model": {"model_name": tmp_path, "isolate": False, "threads": 1}}) as client:
        answer = client.chat(content, max_tokens=1, logprobs=True, temperature=0)

    content[0] = {"type": "image", "image": attachment("red").image()}
    messages = [{"role": "user", "content": content}]
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    assert answer["usage"]["prompt_tokens"] == inputs["input_ids"].numel()
    best = model(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert answer["logprobs"]["content"][0]["logprob"] == pytest.approx(best, abs=2e-3)


def test_two_way_attention_within_an_image_rules_out_batching(tmp_path):
    text_config = TEXT | {"layer_types": ["full_attention"] * SHAPE["num_hidden_layers"]}
    subject = Subject("gemma3", tmp_path, *save_vision_model("gemma3", tmp_path, text_config=text_config))
    runner = runner_for(tmp_path)
    assert not runner.rewinds
    subject.check(runner, ["Look at", WIDE, "now"])
    assert runner_for(tmp_path, vision=False).rewinds


@pytest.mark.parametrize(("room", "encodings"), [(vision.FEATURE_BYTES, 2), (4000, 3), (1, 4)])
def test_an_image_is_encoded_again_only_if_the_cache_had_no_room(tmp_path, monkeypatch, room, encodings):
    monkeypatch.setattr(vision, "FEATURE_BYTES", room)
    monkeypatch.setattr(vision, "PIXEL_BYTES", room)
    subject = Subject("llava", tmp_path, *save_vision_model("llava", tmp_path))
    runner, calls = runner_for(tmp_path), []
    runner.model.get_encoder(modality="image").register_forward_hook(lambda *_: calls.append(1))
    for slot, image in enumerate([WIDE, WIDE, OTHER, WIDE]):
        subject.check(runner, [WORDS[slot:], image, "now"], slot=slot)
    assert len(calls) == encodings


def test_passes_between_the_slices_of_an_image_change_neither(tmp_path, monkeypatch):
    monkeypatch.setattr("tabby_backends.common.image_encoder.SLICE_SECONDS", 0)
    subject = Subject("llava", tmp_path, *save_vision_model("llava", tmp_path))
    runner, image = runner_for(tmp_path), media(WIDE, 0, 1)
    for _ in range(5):
        assert not runner.prepare_media(image)
        subject.check(runner, [WORDS], slot=1)
        runner.truncate(1, 0)
    subject.check(runner, ["Look at", WIDE, "now"])

"""Tests images on the library's own vision tower, against the same random Mistral 3 in transformers."""

import asyncio

import numpy as np
import pytest
import torch
from msgspec import structs

from tabby_core.api import ApiError, Output
from tests.backends.exllamav3.jobs import QUICK, job, load, loaded_model
from tests.backends.exllamav3.weights.models import write_random_with_vision
from tests.support.client import served
from tests.support.images import attachment, data_url, media

LONG_TEXT = "The weather in the city is sunny. " * 40  # The library reuses whole pages of 256 tokens.


@pytest.fixture(scope="module")
def seeing(library, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision") / "seeing"
    return folder, write_random_with_vision(folder)


def image_job(driver, image, after="Hello", **options):
    ids = driver.engine.media_ids(image)
    before = driver.prompt("The city")
    return job(driver, before + ids + driver.prompt(after), media=(media(image, len(before), len(ids)),), **options)


def test_the_logits_after_an_image_are_those_of_transformers(seeing):
    folder, reference = seeing
    patch, row_end, end = (reference.config.image_token_index + offset for offset in range(3))
    with load(folder) as driver:
        for colour in ("red", "blue"):
            image = attachment(colour)
            outcome = driver.run(image_job(driver, image, max_tokens=1, logprobs=5))
            ids = driver.prompt("The city") + ([patch] * 4 + [row_end]) * 4 + [end] + driver.prompt("Hello")
            pixels = torch.tensor(np.asarray(image.image()) / 127.5 - 1).permute(2, 0, 1)[None].float()
            with torch.no_grad():
                logits = reference(torch.tensor([ids]), pixels, image_sizes=torch.tensor([[64, 64]])).logits[0, -1]
            logits = logits[: end + 1]  # The library leaves out the ids that the tokenizer lacks.
            (entry,) = (entry for chunk in outcome.chunks for entry in chunk.logprobs)
            for token, logprob in entry.alternatives:
                assert logprob == pytest.approx(logits.log_softmax(-1)[token].item(), abs=0.03)


@pytest.mark.parametrize("megabytes", [1, 0])
def test_an_image_is_encoded_once_and_never_taken_for_another(seeing, monkeypatch, megabytes):
    with load(seeing[0], sysmem_multimodal_cache=megabytes) as driver:
        tower, encoded = loaded_model(driver).vision.model, []
        encode = tower.get_image_embeddings
        monkeypatch.setattr(tower, "get_image_embeddings", lambda *given: encoded.append(1) or encode(*given))
        red, blue, again = (
            driver.run(image_job(driver, attachment(colour), LONG_TEXT, max_tokens=3, repetition_penalty=1.1))
            for colour in ("red", "blue", "red")
        )
        assert again.token_ids == red.token_ids
        assert blue.done.cached_tokens < 256
        assert (len(encoded), again.done.cached_tokens >= 256) == ((2, True) if megabytes else (6, False))


def test_an_image_that_the_library_refuses_is_a_400_that_names_its_field(seeing, monkeypatch):
    def refuse(*_):
        raise ValueError("it is too thin")

    with load(seeing[0]) as driver:
        monkeypatch.setattr(loaded_model(driver).vision.model, "get_image_embeddings", refuse)
        with pytest.raises(ApiError) as raised:
            driver.engine.media_ids(structs.replace(attachment("red"), field="input[0]"))
    assert (raised.value.status, raised.value.code, raised.value.param) == (400, "invalid_image", "input[0]")
    assert raised.value.message == "input[0]: this model cannot read the image: it is too thin"


def test_an_image_is_measured_while_a_job_runs(seeing):
    async def scenario(driver):
        await driver.engine.submit(job(driver, max_tokens=2000), busy := Output())
        await busy.take()
        assert len(await asyncio.to_thread(driver.engine.media_ids, attachment("red"))) == 21
        assert busy.awaits_engine
        busy.cancel()

    with load(seeing[0]) as driver:
        driver.wait(scenario(driver))


def test_a_chat_with_an_image_counts_its_tokens(seeing):
    content = [{"type": "image_url", "image_url": {"url": data_url("red")}}, {"type": "text", "text": "Hello"}]
    with served({"model": {"model_name": str(seeing[0]), "backend": "exllamav3", **QUICK}}) as client:
        assert "vision" in client.get("/v1/models").json()["data"][0]["capabilities"]
        with_image, without = (client.chat(text, max_tokens=2)["usage"]["prompt_tokens"] for text in (content, "Hello"))
    assert with_image - without == 21


def test_vision_can_be_off_and_is_off_with_a_draft_model(seeing, tiny, caplog):
    for keys in ({"vision": False}, {"draft_model_name": "tiny", "draft_model_dir": str(tiny.parent)}):
        with load(seeing[0], **keys) as driver:
            assert not driver.engine.media_types
    assert "no images with a separate draft model" in caplog.text


def test_a_tower_that_does_not_load_leaves_a_text_model(seeing, library, monkeypatch, caplog):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(library.architecture.mistral3.Mistral3VisionModel, "load", fail)
    with load(seeing[0]) as driver:
        assert not driver.engine.media_types
        assert driver.run(job(driver)).done
    assert "serves text only" in caplog.text


def test_a_tower_that_leaves_no_room_for_a_long_prompt_gives_way(seeing, library, monkeypatch):
    def forward(model, input_ids, params):
        if input_ids.shape[1] == 256 and towers[0].modules[-1].device is not None:
            raise torch.OutOfMemoryError
        return original(model, input_ids, params)

    towers, original, tower_class = [], library.Model.forward, library.architecture.mistral3.Mistral3VisionModel
    monkeypatch.setattr(
        tower_class, "load", lambda tower, **keys: towers.append(tower) or library.Model.load(tower, **keys)
    )
    monkeypatch.setattr(library.Model, "forward", forward)
    with load(seeing[0], warmup=True, chunk_size=256, max_batch_size=1) as driver:
        assert (len(towers), driver.engine.media_types, driver.engine.context_length) == (1, frozenset(), 2048)
        assert "does not fit" in driver.engine.why_no_vision

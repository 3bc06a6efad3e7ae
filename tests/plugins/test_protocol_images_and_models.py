"""Images in stored responses and in token counts, and the list of models as Anthropic's SDK reads it."""

import pytest

from tabby_core.api import IMAGE_TYPES
from tests.support.capable_backend import CapableBackend
from tests.support.images import data_url, png, png_base64
from tests.support.models import model_folder
from tests.support.sdks import scripted_stage

IMAGE_IDS = [5] * 7


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    model = {"model_name": model_folder(parent, "seer", tokenizer=True), "backend": "scripted"}
    models = [model | {"alias": ["small", "claude-*haiku*"]}, model | {"alias": ["large", "claude-*"]}]
    backend = CapableBackend("Done.", media_types=IMAGE_TYPES, media_ids=lambda _attachment: IMAGE_IDS)
    with scripted_stage(parent, backend, models=models) as stage:
        yield stage


def test_an_image_in_a_stored_item_reaches_the_model_again(stage):
    responses = stage.openai.responses
    parts = [{"type": "input_text", "text": "See:"}, {"type": "input_image", "image_url": data_url("red")}]
    question, more = {"role": "user", "content": parts}, {"role": "user", "content": "More"}
    first = responses.create(input=[question])
    (listed,) = responses.input_items.list(first.id)
    assert listed.content[1].image_url == data_url("red")
    responses.create(input=[question, *first.output, more])
    responses.create(input=[more], previous_response_id=first.id)
    responses.create(input=[{"id": listed.id}, *first.output, more])
    jobs = list(stage.backend.jobs)[-3:]
    assert [job.prompt for job in jobs] == [jobs[0].prompt] * 3
    assert [[media.attachment.data for media in job.media] for job in jobs] == [[png("red")]] * 3


def test_a_count_has_the_image_s_tokens_and_takes_a_name_that_a_glob_matches(stage):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png_base64("red")}}
    request = {"model": "claude-haiku-5-5", "messages": [{"role": "user", "content": [image]}]}
    counted = stage.anthropic.messages.count_tokens(**request).input_tokens
    reply = stage.anthropic.messages.create(**request, max_tokens=9)
    assert (reply.model, counted) == ("small", len(stage.prompt))
    assert stage.prompt.count(5) == len(IMAGE_IDS)


def test_each_sdk_gets_the_list_of_models_in_its_own_shape(stage):
    assert [card.id for card in stage.anthropic.models.list()] == ["small", "large"]
    card = stage.anthropic.models.retrieve("claude-opus-5-6")
    assert (card.id, card.max_input_tokens) == ("large", 8192)
    assert (card.capabilities.image_input.supported, card.capabilities.pdf_input.supported) == (True, False)
    card = stage.openai.models.retrieve("claude-haiku-5-5")
    assert (card.id, card.context_length) == ("small", 8192)
    assert {"generate", "tools", "vision"} <= set(card.capabilities)

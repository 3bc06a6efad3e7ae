"""Runs the backend conformance kit on the packed and the interleaved runner."""

import pytest

from tabby_backends.transformers import TransformersBackend
from tabby_core.testing.backends import BackendConformance
from tabby_core.testing.engines import drive
from tests.backends.transformers.tiny import model_for_text, save
from tests.backends.transformers.tiny_vision import save_vision_model
from tests.support.weights import embedding_models


class TestPacked(BackendConformance):
    backend = TransformersBackend()
    settings = {"max_batch_size": 3, "chunk_size": 16, "threads": 1, "isolate": False}
    cache_slack = 8
    model_type = "llama"

    @pytest.fixture(scope="class")
    @classmethod
    def model_path(cls, tmp_path_factory):
        return save(model_for_text(cls.model_type), tmp_path_factory.mktemp(cls.model_type))


class TestInterleaved(TestPacked):
    model_type = "lfm2"


class TestEmbedding(BackendConformance):
    backend = TransformersBackend()
    settings = {"threads": 1, "isolate": False}
    class_name = "BertModel"

    @pytest.fixture(scope="class")
    @classmethod
    def model_path(cls, tmp_path_factory):
        return embedding_models.tiny_model(tmp_path_factory.mktemp("bert"), cls.class_name, num_labels=1)


class TestRanking(TestEmbedding):
    class_name = "BertForSequenceClassification"


def test_the_kits_test_of_images(tmp_path):
    save_vision_model("llava", tmp_path)
    with drive(TransformersBackend(), tmp_path, TestEmbedding.settings) as driver:
        assert driver.engine.media_types  # or the kit would skip
        BackendConformance().test_tells_two_images_apart_behind_the_same_words(driver)

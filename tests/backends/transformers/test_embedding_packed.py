"""Encoders that run without padding give the vectors of sentence-transformers, whatever shares their pass."""

import pytest
from sentence_transformers import SentenceTransformer

from tabby_backends.transformers.embedding_packed import MODEL_TYPES
from tests.backends.transformers.embedders import assert_close, load
from tests.support.weights.embedding_models import TEXTS, tiny_model

CLASSES = {"bert": "BertModel", "distilbert": "DistilBertModel", "roberta": "RobertaModel"}
CLASSES |= {"xlm-roberta": "XLMRobertaModel"}
# Together these are longer than the model's positions. RoBERTa does not count the padding token in the last one.
UNEQUAL = [*TEXTS[:4], "Cats purr. " * 40, "Dogs bark. " * 45, "before [PAD] after"]


def assert_same_as_alone(folder, *, pads):
    model = load(folder, device="cpu")
    assert model.describe().limits.pads == pads
    theirs = SentenceTransformer(str(folder), device="cpu").encode(UNEQUAL, batch_size=1)
    assert_close(model.forward(model.prepare(UNEQUAL, "")), theirs)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_packed_architecture(tmp_path, model_type):
    tiny_model(tmp_path, CLASSES[model_type], num_hidden_layers=2, num_attention_heads=2, pad_token_id=0)
    assert_same_as_alone(tmp_path, pads=False)


@pytest.mark.parametrize(("class_name", "options"), [("BertModel", {"is_decoder": True}), ("MPNetModel", {})])
def test_other_kinds_of_attention_are_padded(tmp_path, class_name, options):
    assert_same_as_alone(tiny_model(tmp_path, class_name, **options), pads=True)

"""Vectors and scores against those of sentence-transformers, for real models and for every step that it can save."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tabby_backends.transformers import TransformersBackend, reading
from tabby_core.api import SetupError
from tabby_core.models.files.folder import local_source
from tests.backends.transformers.embedders import assert_close, load
from tests.support.weights.embedding_gguf import CROSS_ENCODER, E5, MINILM, hub_folder
from tests.support.weights.embedding_models import DOCUMENTS, QUERY, TEXTS, cosines, outputs, tiny_model, write_files

PAIRS = [(QUERY, document) for document in DOCUMENTS]
SHORT_PAIRS = [pair for pair in PAIRS if len(pair[1]) < 100]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
RANKING_TEMPLATE = """\
{%- for role in ["system", "query", "document"] %}{% for message in messages if message.role == role %}
{{- '<|im_start|>' ~ role ~ ': ' ~ message.content ~ '<|im_end|>\\n' }}{% endfor %}{% endfor %}Relevant?"""
USER_TEMPLATE = """\
{%- for message in messages if message.role == "user" %}{{ message.content }}{% endfor %}
{%- if add_generation_prompt %} Answer:{% endif %}"""


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("bert"), "BertModel")


def saved(bert, folder, *steps, **options):
    reference = SentenceTransformer(modules=[modules.Transformer(str(bert)), *steps], **options)
    reference.save(str(folder), create_model_card=False)
    return reference


@pytest.mark.parametrize(("repository", "length"), [(MINILM, 256), (E5, 512)])
def test_real_models_give_the_same_vectors(repository, length):
    model = load(hub_folder(repository))
    assert model.describe().context_length == length
    ours, theirs = outputs(model, TEXTS), SentenceTransformer(str(hub_folder(repository))).encode(TEXTS, batch_size=1)
    assert cosines(ours, theirs).min() > 0.9999
    assert_close(ours, theirs)


def test_a_real_cross_encoder_gives_the_same_scores():
    folder = hub_folder(CROSS_ENCODER)
    assert_close(outputs(load(folder), PAIRS), CrossEncoder(str(folder)).predict(PAIRS, batch_size=1))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_and_without_the_prompt(bert, tmp_path, include_prompt):
    pooling = modules.Pooling(32, MODES, include_prompt=include_prompt)
    prompts = {"query": "Find this: ", "document": "passage: "}
    reference = saved(bert, tmp_path, pooling, prompts=prompts, default_prompt_name="document")
    model = load(tmp_path)
    assert model.describe().prompt_names == {"query", "document"}
    assert_close(outputs(model, TEXTS), reference.encode(TEXTS))
    assert_close(outputs(model, TEXTS, "query"), reference.encode(TEXTS, prompt_name="query"))


def test_the_steps_after_pooling(bert, tmp_path):
    dense = [
        modules.Dense(32, 24),
        modules.Dense(24, 24, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dense(24, 16, activation_function=None, use_residual=True),
    ]
    steps = modules.Pooling(32), *dense, modules.Dropout(), modules.LayerNorm(16), modules.Normalize()
    reference = saved(bert, tmp_path, *steps, truncate_dim=12)
    assert_close(outputs(load(tmp_path), TEXTS), reference.encode(TEXTS))
    assert "2_Dense/model.safetensors" in TransformersBackend().weights(local_source(tmp_path))

    config = json.loads((tmp_path / "2_Dense/config.json").read_text())
    write_files(tmp_path, {"2_Dense/config.json": config | {"activation_function": "os.abort"}})
    with pytest.raises(SetupError, match=r"activation 'os\.abort'"):
        load(tmp_path)
    write_files(tmp_path, {"2_Dense/config.json": config})
    (tmp_path / "2_Dense/model.safetensors").rename(tmp_path / "2_Dense/pytorch_model.bin")
    with pytest.raises(SetupError, match="pickled weights are never read"):
        load(tmp_path)


def test_older_files_with_pooling_flags_lower_casing_and_a_length(tmp_path):
    steps = [{"name": "0", "path": "", "type": "Transformer"}, {"name": "1", "path": "pool", "type": "Pooling"}]
    flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    files = {
        "modules.json": [step | {"type": f"sentence_transformers.models.{step['type']}"} for step in steps],
        "pool/config.json": flags,
        "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
    }
    write_files(tiny_model(tmp_path, "Qwen3Model"), files)
    model = load(tmp_path)
    assert_close(outputs(model, TEXTS), SentenceTransformer(str(tmp_path)).encode(TEXTS))
    assert_close(outputs(model, ["HELLO"]), outputs(model, ["hello"]))
    assert load(tmp_path, max_seq_len=100).describe().context_length == 100


@pytest.mark.parametrize("class_name", ["BertForMaskedLM", "T5EncoderModel"])
def test_a_model_without_those_files_is_pooled_by_the_mean(tmp_path, class_name):
    tiny_model(tmp_path, class_name)
    assert_close(outputs(load(tmp_path), TEXTS[:4]), SentenceTransformer(str(tmp_path)).encode(TEXTS[:4]))


def test_a_language_model_embeds_by_its_last_token_through_its_chat_template(tmp_path):
    base = tiny_model(tmp_path / "base", "Qwen3ForCausalLM")
    reference = SentenceTransformer(str(base), prompts={"query": "Be brief."})
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    model = load(tmp_path / "saved")
    assert_close(outputs(model, TEXTS, "query"), reference.encode(TEXTS, prompt_name="query"))

    assert_close(outputs(load(base, task="embed"), TEXTS), reference.encode(TEXTS))


def test_the_length_never_exceeds_the_models_positions(tmp_path):
    model = load(tiny_model(tmp_path, "RobertaModel"), max_seq_len=9999)
    assert model.describe().context_length == 254
    assert np.isfinite(outputs(model, DOCUMENTS[2:3])).all()


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_gives_a_probability(tmp_path, labels):
    tiny_model(tmp_path, "BertForSequenceClassification", num_labels=labels)
    theirs = CrossEncoder(str(tmp_path)).predict(PAIRS, apply_softmax=labels == 2).reshape(-1, labels)[:, -1]
    assert_close(outputs(load(tmp_path), PAIRS), theirs)


def test_a_decoder_with_a_classifier_scores_its_last_token(tmp_path):
    tiny_model(tmp_path, "Qwen3ForSequenceClassification", num_labels=1, pad_token_id=0)
    assert_close(outputs(load(tmp_path), SHORT_PAIRS), CrossEncoder(str(tmp_path)).predict(SHORT_PAIRS, batch_size=1))


def test_a_causal_reranker_scores_yes_against_no(tmp_path):
    base = tiny_model(tmp_path / "base", "Qwen3ForCausalLM")
    (base / "chat_template.jinja").write_text(RANKING_TEMPLATE)
    reference = CrossEncoder(str(base), prompts={"web": "Judge."}, default_prompt_name="web")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    assert_close(outputs(load(tmp_path / "saved"), SHORT_PAIRS), reference.predict(SHORT_PAIRS))

    (base / "chat_template.jinja").write_text(USER_TEMPLATE)
    [item] = load(base, task="rank").prepare([("Who?", "Me.")], "")
    assert reference.tokenizer.decode(item.ids).endswith("<Query>: Who?\n<Document>: Me. Answer:")


def test_the_weights_go_straight_to_their_device(bert, monkeypatch):
    from_pretrained, device_maps = transformers.AutoModel.from_pretrained, []

    def noting(*arguments, device_map=None, **options):
        device_maps.append(device_map)
        return from_pretrained(*arguments, **options)

    monkeypatch.setattr(reading, "find_spec", lambda _: True)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", noting)
    load(bert, device="cpu")
    assert list(map(str, device_maps)) == ["cpu"]


def test_models_that_cannot_do_the_task_are_refused(bert, tmp_path):
    with pytest.raises(SetupError, match=r"tensors are missing .* such as classifier\.bias"):
        load(bert, task="rank")
    with pytest.raises(SetupError, match="gives 3 numbers"):
        load(tiny_model(tmp_path / "three", "BertForSequenceClassification", num_labels=3))
    write_files(tiny_model(tmp_path, "BertModel"), {"modules.json": [{"type": "their_code.Sparse"}]})
    with pytest.raises(SetupError, match=r"their_code\.Sparse"):
        load(tmp_path)

"""GGUF models that embed and rank, against the same weights on sentence-transformers and transformers."""

import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tabby_backends.common.embedding.files import SentenceFiles
from tabby_backends.llamacpp import LlamaCppBackend, LlamaCppSettings
from tabby_core.api import ModelSource, SetupError
from tabby_core.models.files.folder import local_source
from tests.support.client import served
from tests.support.files import smollm2_folder
from tests.support.weights.embedding_gguf import (
    CROSS_ENCODER,
    MINILM,
    cross_encoder_gguf,
    hub_folder,
    minilm_gguf,
    write_bert_gguf,
)
from tests.support.weights.embedding_models import DOCUMENTS, QUERY, TEXTS, cosines, outputs, tiny_model, write_files
from tests.support.weights.gguf import add_vocabulary, finish, smollm2_gguf

pytestmark = pytest.mark.llamacpp

BACKEND = LlamaCppBackend()
PAIRS = [(QUERY, document) for document in DOCUMENTS]
TEMPLATE = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>\n"


def task_of(source):
    return LlamaCppBackend().task_of(source, LlamaCppSettings())


def load(path, **keys):
    from tabby_backends.llamacpp.embedding_model import LlamaEmbeddingModel

    source = local_source(path)
    settings = LlamaCppSettings(**{"task": task_of(source), "threads": 1} | keys)
    file, facts = source.folder / BACKEND.weights(source)[0], BACKEND.read_facts(source)
    return LlamaEmbeddingModel(file, SentenceFiles.read(source), facts, settings, lambda *_: None)


@pytest.fixture(scope="module")
def sentence_transformers():
    import sentence_transformers

    return sentence_transformers


@pytest.fixture(scope="module")
def scores(sentence_transformers):
    return sentence_transformers.CrossEncoder(str(hub_folder(CROSS_ENCODER))).predict(PAIRS, batch_size=1)


def test_both_kinds_are_detected_and_served_with_the_reference_results(sentence_transformers, scores):
    models = [
        {"model_name": minilm_gguf(), "max_seq_len": 256},
        {"model_name": cross_encoder_gguf(), "isolate": False},
    ]
    with served({"model": {"threads": 1}, "models": models}) as client:
        data = client.post("/v1/embeddings", json={"input": TEXTS, "truncate": True}).json()["data"]
        results = client.post("/v1/rerank", json={"query": QUERY, "documents": DOCUMENTS, "truncate": True}).json()[
            "results"
        ]
        assert "is an embedding model" in client.refusal(model=minilm_gguf().name)["message"]
    theirs = sentence_transformers.SentenceTransformer(str(hub_folder(MINILM))).encode(TEXTS, batch_size=1)
    assert (np.array([item["embedding"] for item in data]) * theirs).sum(axis=1).min() > 0.9999
    assert {one["index"]: one["relevance_score"] for one in results} == pytest.approx(dict(enumerate(scores)), abs=0.02)


def test_a_quantised_reranker_that_names_no_pooling_is_detected_by_its_classifier(tmp_path, scores):
    write_bert_gguf(hub_folder(CROSS_ENCODER), tmp_path / "model.gguf", None, gguf.GGMLQuantizationType.Q8_0)
    assert outputs(load(tmp_path), PAIRS)[:, 0] == pytest.approx(scores, abs=0.2)


def test_an_encoder_that_names_no_pooling_takes_the_mean_and_the_files_beside_it(tmp_path):
    write_bert_gguf(hub_folder(MINILM), tmp_path / "model.gguf", None)
    files = {"sentence_bert_config.json": {"max_seq_length": 99}}
    write_files(tmp_path, files | {"config_sentence_transformers.json": {"prompts": {"query": "query: "}}})
    model = load(tmp_path)
    assert model.describe().context_length == 99
    assert outputs(model, [QUERY], "query") == pytest.approx(outputs(load(minilm_gguf()), [f"query: {QUERY}"]))


def test_a_causal_model_embeds_and_ranks_even_when_it_reads_in_parts(tmp_path):
    import torch
    import transformers

    folder = tiny_model(tmp_path / "folder", "Qwen3ForCausalLM")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    verdicts = tokenizer.convert_tokens_to_ids(["yes", "no"])
    texts = [QUERY, "Hi.", "Cats purr. " * 40]

    def ids(text):
        return tokenizer(text, return_tensors="pt").input_ids

    write_qwen3(folder, tmp_path / "embedder.gguf")
    theirs = np.array([reference.model(ids(text)).last_hidden_state[0, -1].numpy() for text in texts])
    assert cosines(outputs(load(tmp_path / "embedder.gguf", chunk_size=64), texts), theirs).min() > 0.9999

    write_qwen3(folder, tmp_path / "reranker.gguf", verdicts)
    prompts = [TEMPLATE.format(query=QUERY, document=text) for text in texts]
    theirs = [torch.softmax(reference(ids(prompt)).logits[0, -1, verdicts], 0)[0].item() for prompt in prompts]
    ours = outputs(load(tmp_path / "reranker.gguf", chunk_size=64), [(QUERY, text) for text in texts])
    assert ours[:, 0] == pytest.approx(theirs, abs=0.005)


def write_qwen3(folder, target, verdicts=None):
    """With `verdicts`, write a reranker as llama.cpp's converter does: those rows of the output are its classifier."""
    writer = gguf.GGUFWriter(target, "qwen3")
    writer.add_context_length(256)
    writer.add_block_count(1)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_pooling_type(gguf.PoolingType.RANK if verdicts else gguf.PoolingType.LAST)
    add_vocabulary(writer, smollm2_folder())
    tensors, names = load_file(folder / "model.safetensors"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    for name, tensor in tensors.items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor)
    if verdicts:
        writer.add_classifier_output_labels(["yes", "no"])
        writer.add_string("tokenizer.chat_template.rerank", TEMPLATE)
        writer.add_tensor("cls.output.weight", tensors["lm_head.weight"][verdicts])
    finish(writer)


def test_a_file_that_is_a_language_model_absent_or_damaged_does_not_fail_detection(tmp_path):
    assert task_of(local_source(smollm2_gguf())) == "generate"
    assert task_of(ModelSource(tmp_path, ("absent.gguf",), {"architectures": ["BertModel"]})) == "embed"
    (tmp_path / "cut.gguf").write_bytes(minilm_gguf().read_bytes()[:1000])
    assert task_of(local_source(tmp_path)) == "generate"


def test_the_core_can_read_a_bert_vocabulary():
    source = local_source(minilm_gguf())
    assert BACKEND.read_facts(source).context_length == 512
    assert BACKEND.read_tokenizer(source).encode_plain("Hello worldly") == [7592, 2088, 2135]


def test_a_model_without_a_classifier_cannot_rank():
    with pytest.raises(SetupError, match="has no classifier"):
        load(minilm_gguf(), task="rank")


def test_a_bert_reranker_without_its_pooler_is_refused(tmp_path):
    folder = shutil.copytree(hub_folder(CROSS_ENCODER), tmp_path / "folder")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: one for name, one in tensors.items() if "pooler" not in name}, folder / "model.safetensors")
    write_bert_gguf(folder, tmp_path / "model.gguf", None)
    with pytest.raises(SetupError, match="without BERT's pooler"):
        load(tmp_path / "model.gguf")

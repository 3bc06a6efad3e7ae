"""What a model reads for a text, a pair or token ids, and which task its files stand for."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from tabby_backends.common.embedding.files import SentenceFiles, task_of_files
from tabby_backends.common.embedding.inputs import InputBuilder, Item, Layout, TextEncoder, placeholders
from tabby_core.api import ApiError, SetupError
from tabby_core.models.files.folder import local_source
from tests.backends.common.toy_embedder import END, SEPARATOR, START, VOCABULARY, letters, plain_letters

SINGLE = Layout([[START], [END]])
A, B = letters("ab")


def build(given, layout=SINGLE, length=8):
    return InputBuilder(VOCABULARY, {"": layout}, length).build(given)


@pytest.mark.parametrize("given", ["ab", [A, B], [START, A, B], [A, B, END], [START, A, B, END]])
def test_special_tokens_are_added_once(given):
    assert build(given, length=4) == Item([START, A, B, END])


@pytest.mark.parametrize("given", ["a" * 99, [A] * 99, " " * 9999 + "a" * 99])
def test_a_long_input_keeps_its_start_and_its_closing_token(given):
    assert build(given) == Item([START, *[A] * 6, END], is_truncated=True)


def test_a_huge_text_is_not_tokenized_whole():
    read = []
    vocabulary = TextEncoder(lambda text: read.append(len(text)) or letters(text), plain_letters, [], 128)
    InputBuilder(vocabulary, {"": SINGLE}, 8).build("a" * 10**6)
    assert 0 < sum(read) < 1000


@pytest.mark.parametrize("bad", [-1, 128, 10**30])
def test_ids_outside_the_vocabulary_are_refused(bad):
    with pytest.raises(ApiError, match=f"token id {bad} is not"):
        build([A, bad])


def test_an_input_without_tokens_is_refused():
    with pytest.raises(ApiError, match="no tokens"):
        build(" ", Layout([[], []]))


@given(st.integers(1, 12), st.integers(1, 12), st.integers(2, 12))
def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it(first, second, length):
    reference = Tokenizer(models.BPE({"a": A, "b": B}, []))
    reference.enable_truncation(length)
    pair = "a" * first, "b" * second
    assert build(pair, Layout([[], [], []]), length).ids == reference.encode(*pair).ids


def test_a_document_cannot_write_a_special_token_and_a_lone_text_can():
    assert build("<s>").ids == [START, SEPARATOR, END]
    template = VOCABULARY.template_layout(f"<s>{placeholders()[0]}<s>{placeholders()[1]}<s>a")
    assert build(("a", "<s>"), template, 20).ids == [SEPARATOR, A, SEPARATOR, *plain_letters("<s>"), SEPARATOR, A]
    assert build(("a", "b" * 99), template).ids == [SEPARATOR, A, SEPARATOR, B, B, B, SEPARATOR, A]
    pair = Layout([[START], [SEPARATOR], [END]], second_from=1)
    assert build(("a", "<s>"), pair) == Item([START, A, SEPARATOR, *plain_letters("<s>"), END], second_from=3)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(SetupError, match="each text once"):
        VOCABULARY.template_layout(placeholders()[1] + placeholders()[0])
    with pytest.raises(SetupError, match="max_seq_len is 2"):
        build("a", length=2)


@pytest.mark.parametrize(
    ("architecture", "files", "task"),
    [
        ("BertModel", {}, "embed"),
        ("Qwen3ForCausalLM", {}, "generate"),
        ("Qwen3ForCausalLM", {"modules.json": [{"type": "x.Pooling"}]}, "embed"),
        ("Qwen3ForCausalLM", {"modules.json": [{"type": "x.LogitScore"}]}, "rank"),
        ("BertModel", {"config_sentence_transformers.json": {"model_type": "CrossEncoder"}}, "rank"),
    ],
)
def test_the_task_follows_from_the_files(tmp_path, architecture, files, task):
    for name, content in (files | {"config.json": {"architectures": [architecture]}}).items():
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    assert task_of_files(local_source(tmp_path)) == task


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": "long"}')
    with pytest.raises(SetupError, match=r"sentence_bert_config\.json.*max_seq_length"):
        SentenceFiles.read(local_source(tmp_path))

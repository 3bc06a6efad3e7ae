"""Tests the facts and the tokenizer that are read from a GGUF file."""

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabby_backends.llamacpp import LlamaCppBackend
from tabby_core.api import AddedToken, SetupError
from tabby_core.models.files.folder import local_source, read_facts
from tabby_core.models.files.tokenizer import JsonTokenizer
from tests.support.weights.gguf import add_vocabulary, finish, smollm2_gguf

pytestmark = pytest.mark.llamacpp

BACKEND = LlamaCppBackend()
Kind = gguf.TokenType
ADDED = {"<unk>": Kind.UNKNOWN, "<s>": Kind.CONTROL, "</s>": Kind.CONTROL, "<tool_call>": Kind.USER_DEFINED}


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Return the source of a file that has a SentencePiece vocabulary and no weights."""
    kinds = ADDED | {f"<0x{byte:02X}>": Kind.BYTE for byte in range(256)} | dict.fromkeys(("▁", "a", "▁a"), Kind.NORMAL)
    file = tmp_path_factory.mktemp("gguf") / "vocabulary.gguf"
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * len(kinds))
    writer.add_chat_template([{"name": "default", "template": "é" * 5000}, {"name": "tool_use", "template": "tools"}])
    finish(writer)
    return local_source(file)


def test_facts_are_those_of_the_original_folder(smollm2):
    facts, original = BACKEND.read_facts(local_source(smollm2_gguf())), read_facts(smollm2)
    assert facts.chat_templates == original.chat_templates
    assert facts.added_tokens == original.added_tokens
    assert (facts.architecture, facts.context_length) == ("llama", original.context_length)
    assert facts.named_tokens["eos_token"] == original.named_tokens["eos_token"]
    assert facts.stop_token_ids[0] == original.stop_token_ids[0]


def test_the_tokenizer_is_that_of_the_original_folder(smollm2):
    tokenizer, original = (
        BACKEND.read_tokenizer(local_source(smollm2_gguf())),
        JsonTokenizer(smollm2 / "tokenizer.json"),
    )
    assert (tokenizer.pieces, tokenizer.bos_id) == (original.pieces, None)
    for text in (
        "",
        "<|im_start|>user\nHéllo, 世界 🙂\0<|im_end|>\n",
        " def f(x):\r\n\treturn x + 123",
        "many words " * 2000,
    ):
        assert tokenizer.encode(text) == original.encode(text)
        assert tokenizer.encode_plain(text) == original.encode_plain(text)


def test_reads_named_templates_and_kinds_of_token(sentencepiece):
    facts = BACKEND.read_facts(sentencepiece)
    assert facts.chat_templates == {"default": "é" * 5000, "tool_use": "tools"}
    assert facts.added_tokens["</s>"] == AddedToken(2, special=True)
    assert facts.added_tokens["<tool_call>"] == AddedToken(3, special=False)
    tokenizer = BACKEND.read_tokenizer(sentencepiece)
    assert (tokenizer.bos_id, tokenizer.encode("<tool_call></s>")) == (1, [3, 2])


def test_plain_text_has_no_added_token_and_no_space_in_front(sentencepiece):
    tokenizer = BACKEND.read_tokenizer(sentencepiece)

    @given(st.lists(st.sampled_from([*ADDED, "<", "a", " ", "\n", "\x02", "é"])).map("".join))
    def check(text):
        ids = tokenizer.encode_plain(text)
        assert b"".join(tokenizer.pieces[token] for token in ids) == text.encode()
        assert all(token >= len(ADDED) for token in ids)

    check()


@pytest.mark.parametrize("word_splitter", ["deepseek-coder", "gpt-4o"])
def test_a_very_long_word_is_encoded_and_its_markers_stay_whole(smollm2, tmp_path, word_splitter):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    add_vocabulary(writer, smollm2, word_splitter)
    finish(writer)
    tokenizer = BACKEND.read_tokenizer(local_source(tmp_path))
    for run in ("a", " ", "=", "\n/"):
        text = run * 60_000
        for ids in (tokenizer.encode(text), tokenizer.encode_plain(text)):
            assert b"".join(tokenizer.pieces[token] for token in ids) == text.encode()
    assert tokenizer.encode("<|im_start|>" * 1000) == [1] * 1000


def test_a_long_word_gains_no_spaces(sentencepiece):
    tokenizer = BACKEND.read_tokenizer(sentencepiece)
    assert b"".join(tokenizer.pieces[token] for token in tokenizer.encode("a" * 9000)) == b" " + b"a" * 9000


@pytest.mark.parametrize(("content", "cause"), [(b"version https://git-lfs", "magic"), (b"GGUF\3\0\0\0", "header")])
def test_a_file_that_is_no_model_names_the_cause(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=f"cannot load .*m.gguf: .*{cause}"):
        BACKEND.read_facts(local_source(tmp_path))

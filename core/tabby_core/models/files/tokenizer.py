"""Implements `Tokenizer` for a model's tokenizer.json, with Hugging Face's tokenizers library."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import llguidance
import msgspec
import tokenizers

from tabby_core.api import Backend, ModelSource, SetupError, Task, Tokenizer

# Every batch here holds one text, so the library's thread pool would only add delay.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def tokenizer_for(backend: Backend[Any], source: ModelSource, task: Task) -> Tokenizer | None:
    try:
        return backend.read_tokenizer(source) or read_tokenizer(source.folder)
    except SetupError:
        if task == "generate":
            raise
        return None  # an embedding engine tokenizes for itself, so may have a kind that the core cannot read


def read_tokenizer(folder: Path) -> Tokenizer | None:
    file = folder / "tokenizer.json"
    try:
        return JsonTokenizer(file) if file.is_file() else None
    except Exception as error:  # the library raises plain Exception
        raise SetupError(f"cannot read {file}: {error}") from error


class JsonTokenizer(Tokenizer):
    """The tokenizer of a tokenizer.json. Threads share it."""

    def __init__(self, file: Path) -> None:
        self._full = tokenizers.Tokenizer.from_file(str(file))
        self._full.no_truncation()
        self._full.no_padding()
        self.pieces = self._read_pieces()
        framed = self._full.encode("a", add_special_tokens=True)  # it shows whether a BOS token is put before a text
        self.bos_id = framed.ids[0] if framed.special_tokens_mask[:1] == [1] else None

    def encode(self, text: str) -> list[int]:
        return _encode(self._full, text)

    def encode_plain(self, text: str) -> list[int]:
        return _encode(self._plain, text)

    def _read_pieces(self) -> list[bytes]:
        # llguidance can decode every kind of vocabulary. Its other arguments matter only to grammars.
        table = llguidance.LLTokenizer(self._full.to_str(), eos_token=0, slices=[])
        pieces = [table.decode_bytes([token_id]) for token_id in range(table.vocab_size)]
        for token_id, token in self._full.get_added_tokens_decoder().items():
            # SentencePiece writes a space as ▁. An added token that has other characters too keeps its ▁.
            is_only_spaces = token.content.strip("▁") == ""
            pieces[token_id] = (token.content.replace("▁", " ") if is_only_spaces else token.content).encode()
        return pieces

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that has no added tokens, and puts no space before the text."""
        layout = msgspec.json.decode(self._full.to_str())
        layout |= {"added_tokens": [], "post_processor": None}
        layout["normalizer"] = _without_prefix(layout["normalizer"])
        layout["pre_tokenizer"] = _without_prefix(layout["pre_tokenizer"])
        return tokenizers.Tokenizer.from_buffer(msgspec.json.encode(layout))


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    # Only the library's batch methods release Python's global lock.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _without_prefix(step: Any) -> Any:
    """Return a copy of a normalizer or pre-tokenizer that puts no space before the text."""
    match step:
        case {"type": "Prepend"}:
            return {"type": "Sequence", "normalizers": []}
        case {"type": "Metaspace"}:
            return step | {"prepend_scheme": "never"}
        case {"type": "ByteLevel"}:
            return step | {"add_prefix_space": False}
        case {"type": "Sequence"}:
            return {key: value if key == "type" else list(map(_without_prefix, value)) for key, value in step.items()}
    return step

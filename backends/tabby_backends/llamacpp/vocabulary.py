"""Reads a GGUF file's metadata and vocabulary, without its weights."""

import ctypes
import re
import weakref
from pathlib import Path

from tabby_backends.llamacpp.library import llama_cpp, open_model, read_metadata, read_text
from tabby_core.api import AddedToken, ModelFacts, SetupError

_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = _SPECIAL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_TEMPLATE_KEY = re.compile(r"^tokenizer\.chat_template($|\.)")  # A name such as "tool_use" may follow the dot.
_SAMPLER_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}


class Vocabulary:
    """A GGUF file that is open without its weights. Any thread may use it."""

    def __init__(self, file: Path) -> None:
        self._model = open_model(file, vocab_only=True)
        # The model is freed with this object, but not at exit, when another thread may still be using it.
        weakref.finalize(self, llama_cpp.llama_model_free, self._model).atexit = False
        self._vocab = vocab = llama_cpp.llama_model_get_vocab(self._model)
        if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise SetupError(f"{file} holds no tokenizer")
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.bos_id: int | None = llama_cpp.llama_vocab_bos(vocab) if llama_cpp.llama_vocab_get_add_bos(vocab) else None
        self.added_tokens: dict[str, AddedToken] = {}
        for token_id in range(self.size):
            attributes = llama_cpp.llama_vocab_get_attr(vocab, token_id)
            if attributes & _ADDED:
                self.added_tokens[self._text(token_id)] = AddedToken(token_id, special=bool(attributes & _SPECIAL))

    def facts(self) -> ModelFacts:
        vocab = self._vocab
        metadata = read_metadata(self._model)
        architecture = metadata.get("general.architecture", "")
        named = {
            "bos_token": llama_cpp.llama_vocab_bos(vocab),
            "eos_token": llama_cpp.llama_vocab_eos(vocab),
            "pad_token": llama_cpp.llama_vocab_pad(vocab),
        }
        # llama.cpp's "eog" is any token that ends generation. The end-of-sequence token is put first.
        stops = [token_id for token_id in range(self.size) if llama_cpp.llama_vocab_is_eog(vocab, token_id)]
        stops.sort(key=lambda token_id: token_id != named["eos_token"])
        templates = {_TEMPLATE_KEY.sub("", key): text for key, text in metadata.items() if _TEMPLATE_KEY.match(key)}
        context_length = metadata.get(f"{architecture}.context_length", "")
        return ModelFacts(
            chat_templates={name or "default": text for name, text in templates.items()},
            added_tokens=self.added_tokens,
            named_tokens={name: self._text(token_id) for name, token_id in named.items() if 0 <= token_id < self.size},
            stop_token_ids=tuple(stops),
            architecture=architecture,
            context_length=int(context_length) if context_length.isdigit() else None,
            sampling={name: metadata[key] for key, name in _SAMPLER_KEYS.items() if key in metadata},
        )

    def pieces(self) -> list[bytes]:
        return [self._piece(token_id) for token_id in range(self.size)]

    def _piece(self, token_id: int) -> bytes:
        """Return a token's bytes. The last two arguments keep its leading space, and spell out a special token."""
        return read_text(
            lambda buffer, size: llama_cpp.llama_token_to_piece(self._vocab, token_id, buffer, size, 0, True)
        )

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        """Return the ids, without BOS or EOS. If its buffer is too small, llama.cpp returns minus the room it needs."""
        data = text.encode()
        room = len(data) + 1
        while True:
            ids = (ctypes.c_int32 * room)()
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), ids, room, False, parse_special)
            if count >= 0:
                return ids[:count]
            room = -count

    def _text(self, token_id: int) -> str:
        return self._piece(token_id).decode(errors="replace")

"""An embedding model or a reranker on llama.cpp. Each input of a batch is one sequence of its context."""

import ctypes
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from tabby_backends.common.embedding.files import SentenceFiles
from tabby_backends.common.embedding.inputs import InputBuilder, Item, Layout, TextEncoder, placeholders
from tabby_backends.common.embedding.model import BatchLimits, EmbeddingModel, Rows
from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.header import Header, read_header
from tabby_backends.llamacpp.library import llama_cpp, open_handle, open_model, take_error
from tabby_backends.llamacpp.loading import asked_placement
from tabby_backends.llamacpp.threads import Threads
from tabby_backends.llamacpp.tokenizer import GgufTokenizer
from tabby_backends.llamacpp.vocabulary import Vocabulary
from tabby_core.api import ModelFacts, Progress, SetupError

logger = logging.getLogger(__name__)

# llama.cpp computes attention over the whole batch and masks the other inputs, so a large batch is slow on a CPU.
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 256, 2048
MOST_INPUTS, MOST_RECURRENT_INPUTS = 64, 4  # llama.cpp allocates a whole recurrent state for each sequence.
DEFAULT_LENGTH_LIMIT = 8192  # Working memory for the longest input is allocated at load.
_TOKEN_TABLE, _TYPE_TABLE = "token_embd.weight", "token_types.weight"


class LlamaEmbeddingModel(EmbeddingModel):
    """A GGUF model with a context that pools. Its vectors are normalised, since a GGUF file does not say otherwise."""

    def __init__(
        self, file: Path, files: SentenceFiles, facts: ModelFacts, settings: LlamaCppSettings, progress: Progress
    ) -> None:
        self._header = header = read_header(file)
        self._ranks = settings.task == "rank"
        if self._ranks and header.task != "rank":
            raise SetupError(
                f"{file} has no classifier, so it cannot rank: use a file that was converted as a reranker"
            )
        if self._ranks and header.lacks_pooler:
            raise SetupError(
                f"{file} was converted without BERT's pooler, so its scores would be wrong: "
                "serve the model's safetensors, which run on the transformers backend"
            )
        placement = asked_placement(settings)
        on_gpu = placement.gpu_layers != 0
        self.device = "gpu" if on_gpu else "cpu"
        with ExitStack() as resources:
            self._threads = resources.enter_context(closing(Threads(settings.threads)))
            model = open_model(file, placement, progress=progress)
            resources.callback(llama_cpp.llama_model_free, model)
            if llama_cpp.llama_model_has_encoder(model):  # T5's files do not say that its attention is two-way.
                self._header = structs.replace(header, is_causal=False)
            trained = llama_cpp.llama_model_n_ctx_train(model)
            length = min(settings.max_seq_len or files.inputs.max_seq_length or DEFAULT_LENGTH_LIMIT, trained)
            has_states = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
            batch_tokens = settings.chunk_size or (GPU_BATCH_TOKENS if on_gpu else CPU_BATCH_TOKENS)
            self.limits = BatchLimits(batch_tokens, MOST_RECURRENT_INPUTS if has_states else MOST_INPUTS, pads=False)
            self._token_width = llama_cpp.llama_model_n_embd(model)
            self._width = 1 if self._ranks else llama_cpp.llama_model_n_embd_out(model)
            self.inputs = self._input_builder(file, model, files, facts, length)
            self._open_context(model, length, resources, on_gpu=on_gpu)
            self.warm_up(ranks=self._ranks)
            self._resources = resources.pop_all()
        logger.info("%s runs on the %s, for inputs of up to %d tokens", file.name, self.device.upper(), length)

    def forward(self, items: Sequence[Item]) -> Rows:
        lengths = [len(item.ids) for item in items]
        ids = np.fromiter(chain.from_iterable(item.ids for item in items), np.int32)
        sequences = np.repeat(np.arange(len(items), dtype=np.int32), lengths)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        # `second_from` is None unless the model gives a pair's two texts a type each.
        tokens = ids if items[0].second_from is None else self._typed_vectors(items, ids, sequences, positions)
        if self._memory:  # The cache still has the last batch. An encoder, such as BERT, has no cache.
            llama_cpp.llama_memory_clear(self._memory, False)  # False leaves out zeroing the buffers.
        for start in range(0, len(ids), self._pass_tokens):  # Only a lone input can be longer than one pass.
            part = slice(start, start + self._pass_tokens)
            self._evaluate(tokens[part], sequences[part], positions[part])

        pooled = (llama_cpp.llama_get_embeddings_seq(self._context, sequence) for sequence in range(len(items)))
        rows = np.array([np.ctypeslib.as_array(row, (self._width,)) for row in pooled], np.float32)
        if not self._ranks:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows

    def close(self) -> None:
        self._resources.close()

    def _evaluate(self, tokens: NDArray[Any], sequences: NDArray[np.int32], positions: NDArray[np.int32]) -> None:
        """Run one pass. `tokens` holds ids, or a row of floats for each token."""
        # For each token, llama.cpp wants its number of sequences, a pointer to their ids, and whether it has an output.
        counts = np.ones(len(tokens), np.int32)
        outputs = np.ones(len(tokens), np.int8)
        addresses = sequences.ctypes.data + sequences.itemsize * np.arange(len(tokens), dtype=np.uintp)
        input_field = "token" if tokens.ndim == 1 else "embd"
        fields = {input_field: tokens, "pos": positions, "n_seq_id": counts, "seq_id": addresses, "logits": outputs}
        batch = llama_cpp.llama_batch(n_tokens=len(tokens))
        for name, array in fields.items():
            setattr(batch, name, ctypes.cast(array.ctypes.data, type(getattr(batch, name))))
        run_pass = llama_cpp.llama_decode if self._memory else llama_cpp.llama_encode
        with self._threads.lend_to(self._context):
            status = run_pass(self._context, batch)
        if status:
            raise RuntimeError(f"llama.cpp returned {status}: {take_error()}")

    def _typed_vectors(
        self, items: Sequence[Item], ids: NDArray[np.int32], sequences: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> Rows:
        """Return input vectors that mark each document, since llama.cpp would give every token the query's type."""
        vectors = self._header.tensors[_TOKEN_TABLE].rows(ids.tolist(), self._token_width)
        query_type, document_type = self._header.tensors[_TYPE_TABLE].rows([0, 1], self._token_width)
        document_starts = np.array([item.second_from for item in items])
        vectors[positions >= document_starts[sequences]] += document_type - query_type
        return vectors

    def _open_context(self, model: Any, length: int, resources: ExitStack, *, on_gpu: bool) -> None:
        """Make a context that holds one batch, or one input of `length` tokens."""
        pooling = _pooling(self._header, ranks=self._ranks)
        # llama.cpp reserves an output for each sequence, and aborts if a pass may have fewer tokens than that.
        batch_tokens = max(self.limits.tokens, self.limits.inputs)
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = max(length, batch_tokens)
        # A causal model that pools its last token can read a long input in several passes, which saves much memory.
        pools_last = pooling in (llama_cpp.LLAMA_POOLING_TYPE_LAST, llama_cpp.LLAMA_POOLING_TYPE_RANK)
        self._pass_tokens = batch_tokens if self._header.is_causal and pools_last else parameters.n_ctx
        parameters.n_seq_max = self.limits.inputs
        parameters.pooling_type = pooling
        parameters.n_batch = parameters.n_ubatch = self._pass_tokens  # Two-way attention needs a pass in one piece.
        parameters.embeddings = parameters.kv_unified = parameters.no_perf = True
        parameters.op_offload = on_gpu  # By default, llama.cpp may compute on a GPU even with the weights in RAM.
        action = f"make room for inputs of {length} tokens (max_seq_len)"
        self._context = open_handle(action, llama_cpp.llama_init_from_model, model, parameters)
        resources.callback(llama_cpp.llama_free, self._context)
        self._memory = llama_cpp.llama_get_memory(self._context)

    def _input_builder(
        self, file: Path, model: Any, files: SentenceFiles, facts: ModelFacts, length: int
    ) -> InputBuilder:
        """Return what turns texts into tokens: by a reranker's template, or else with the model's special tokens."""
        tokenizer = GgufTokenizer(Vocabulary(file))
        special = [text for text, token in facts.added_tokens.items() if token.special]
        vocabulary = TextEncoder(tokenizer.encode, tokenizer.encode_plain, special, len(tokenizer.pieces))
        if self._ranks and (template := facts.chat_templates.get("rerank")):
            query, document = placeholders()
            rendered = template.replace("{query}", query).replace("{document}", document)
            return InputBuilder(vocabulary, {"": vocabulary.template_layout(rendered)}, length)
        bare = self._special_token_layout(llama_cpp.llama_model_get_vocab(model))
        layouts = {name: structs.replace(bare, prefix=prompt) for name, prompt in files.prompts.items()}
        return InputBuilder(vocabulary, layouts, length, lower_case=files.inputs.do_lower_case)

    def _special_token_layout(self, vocab: Any) -> Layout:
        """Return the tokens around an input's texts. For a pair on BERT, that is [CLS] query [SEP] document [SEP]."""
        separator = llama_cpp.llama_vocab_sep(vocab)
        if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM:  # BERT's, whatever the flags say
            start, between, end = [llama_cpp.llama_vocab_bos(vocab)], [], [separator]
        else:
            start = [llama_cpp.llama_vocab_bos(vocab)] if llama_cpp.llama_vocab_get_add_bos(vocab) else []
            end = [llama_cpp.llama_vocab_eos(vocab)] if llama_cpp.llama_vocab_get_add_eos(vocab) else []
            between = [separator] if llama_cpp.llama_vocab_get_add_sep(vocab) else []
        if not self._ranks:
            return Layout([start, end])
        # BERT tells the two texts apart by a table with a row for each, always of 4-byte floats. RoBERTa's table has a
        # single row, and its pairs have two separators instead. The query's closing token counts as part of the query.
        types = self._header.tensors.get(_TYPE_TABLE)
        has_two_rows = types is not None and types.size >= 2 * 4 * self._token_width
        has_types = has_two_rows and _TOKEN_TABLE in self._header.tensors and not between
        return Layout([start, end + between, end], second_from=len(end) if has_types else None)


def _pooling(header: Header, *, ranks: bool) -> int:
    """Return the file's pooling, or else what sentence-transformers would use for such a model."""
    if ranks:
        return int(llama_cpp.LLAMA_POOLING_TYPE_RANK)
    if header.pooling not in (llama_cpp.LLAMA_POOLING_TYPE_NONE, llama_cpp.LLAMA_POOLING_TYPE_RANK):
        return header.pooling
    return int(llama_cpp.LLAMA_POOLING_TYPE_LAST if header.is_causal else llama_cpp.LLAMA_POOLING_TYPE_MEAN)

"""Implements the step loop's `Runner` on a llama.cpp context.

Each slot is one of the context's sequences. All sequences are in one cache, so that they can share a prefix's memory.
"""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast

import numpy as np

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.cores import ThreadBudget
from tabby_backends.llamacpp.library import llama_cpp, load_error, take_error
from tabby_core.api import Draft, SetupError
from tabby_core.stepping.draft_model import DraftModel
from tabby_core.stepping.runner import Feed, Logits, Runner
from tabby_core.stepping.settings import Sizes

_CACHE_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0, "q4_0": llama_cpp.GGML_TYPE_Q4_0}
_LARGEST_MICRO_BATCH = 512
_MAX_LOGIT_ROWS = 32
RECURRENT_SNAPSHOTS = 3  # Each lets one drafted token be undone, and takes the memory of a whole recurrent state.


class LlamaRunner(Runner):
    """A context over an open model. `load_to_fit` makes it, on the thread that then computes with it."""

    shares_copies = True
    can_save = True

    def __init__(self, model: Any, sizes: Sizes, settings: LlamaCppSettings, *, on_gpu: bool) -> None:
        """Raise `DoesNotFitError` if the cache cannot be allocated. The caller still owns `model`."""
        self.device = "gpu" if on_gpu else "cpu"
        self.sizes = sizes
        self._model = model
        self._owns_model = False
        self._draft_model: DraftModel | None = None
        self._thread_budget = ThreadBudget(settings.threads)
        parameters = _context_parameters(sizes, settings)

        with ExitStack() as resources:
            take_error()
            self._context = llama_cpp.llama_init_from_model(model, parameters)
            if not self._context:
                raise load_error(f"make a cache of {sizes.cache} tokens")
            resources.callback(llama_cpp.llama_free, self._context)
            self._memory = llama_cpp.llama_get_memory(self._context)
            if not self._memory or llama_cpp.llama_model_has_encoder(model):
                raise SetupError("the GGUF file is not a decoder-only language model, so it cannot generate text")
            self._batch = llama_cpp.llama_batch_init(parameters.n_batch, 0, 1)
            resources.callback(llama_cpp.llama_batch_free, self._batch)

            self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
            self._row = ctypes.POINTER(ctypes.c_float * self.vocab_size)
            self._window: int = llama_cpp.llama_model_n_swa(model)
            # A recurrent state can go back only as far as llama.cpp keeps snapshots, and only directly after a pass.
            snapshots = llama_cpp.llama_n_rs_seq(self._context)
            self._removes_tokens = self._can_remove_a_token() and not snapshots
            self.max_logit_rows = _MAX_LOGIT_ROWS if self._removes_tokens else 1 + snapshots
            # llama.cpp may overwrite the tokens behind a sliding window, so `can_rewind` decides for such a model.
            self.rewinds = self._removes_tokens and not self._window
            self._resources = resources.pop_all()

    def take_ownership_of_model(self) -> None:
        """Make `close` free the model too."""
        self._owns_model = True

    def use_draft_model(self, runner: "LlamaRunner", most_tokens: int) -> None:
        """Draft with this runner from now on, and close it when this one closes."""
        self._resources.callback(runner.close)
        self._draft_model, self.has_draft_model = DraftModel(runner, self.vocab_size, most_tokens), True

    def draft(self, tokens: Sequence[int], most: int) -> Draft:
        return self._draft_model.draft(tokens, most) if self._draft_model else Draft()

    def save(self, slot: int) -> bytes:
        buffer = bytearray(self.state_size(slot))
        address = (ctypes.c_uint8 * len(buffer)).from_buffer(buffer)
        if llama_cpp.llama_state_seq_get_data(self._context, address, len(buffer), slot) != len(buffer):
            raise RuntimeError(f"llama.cpp cannot save a sequence: {take_error()}")
        return cast("bytes", buffer)  # It is only read, and a copy could take gigabytes.

    def restore(self, slot: int, state: bytes) -> None:
        address = np.frombuffer(state, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        if not llama_cpp.llama_state_seq_set_data(self._context, address, len(state), slot):
            raise RuntimeError(f"llama.cpp cannot restore a sequence: {take_error()}")

    def state_size(self, slot: int) -> int:
        """Return the bytes of cache and recurrent state that a slot holds."""
        return int(llama_cpp.llama_state_seq_get_size(self._context, slot))

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        batch, index, wanted = self._batch, 0, []
        for feed in feeds:
            for position, token in enumerate(feed.tokens, feed.position):
                batch.token[index], batch.pos[index], batch.logits[index] = token, position, False
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, feed.slot
                index += 1
            for row in range(index - feed.logit_rows, index) if feed.wants_logits else ():
                batch.logits[row] = True
                wanted.append(row)
        batch.n_tokens = index
        with self._thread_budget.step() as threads:
            llama_cpp.llama_set_n_threads(self._context, threads, threads)
            status = llama_cpp.llama_decode(self._context, batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {take_error()}")
        rows = (llama_cpp.llama_get_logits_ith(self._context, index) for index in wanted)
        return [np.asarray(ctypes.cast(row, self._row).contents) for row in rows]

    def can_rewind(self, slot: int, length: int) -> bool:
        if self.rewinds or not self._removes_tokens:
            return self.rewinds
        # The cache holds every position from this one on, and the next token attends to one window before `length`.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= oldest <= max(0, length - self._window)

    def truncate(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"llama.cpp cannot cut a sequence to {length} tokens")

    def copy(self, source: int, target: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length if self._removes_tokens else -1)

    def close(self) -> None:
        self._resources.close()
        if self._owns_model:
            self._owns_model = False
            llama_cpp.llama_model_free(self._model)

    def _can_remove_a_token(self) -> bool:
        """Try it, because llama.cpp has many kinds of cache. The forward pass also warms the model up."""
        self.forward([Feed(0, 0, [0, 0], True)])
        removed = llama_cpp.llama_memory_seq_rm(self._memory, 0, 1, -1)
        self.truncate(0, 0)
        return bool(removed)


def _context_parameters(sizes: Sizes, settings: LlamaCppSettings) -> Any:
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = max(sizes.cache, sizes.slots + _MAX_LOGIT_ROWS)
    parameters.n_seq_max = sizes.slots
    parameters.n_outputs_max = sizes.slots + _MAX_LOGIT_ROWS  # A pass with more rows would abort the process.
    parameters.n_rs_seq = RECURRENT_SNAPSHOTS if settings.speculation else 0
    parameters.n_batch = sizes.slots + max(sizes.chunk, _MAX_LOGIT_ROWS)  # A batch must exceed the snapshots.
    parameters.n_ubatch = min(parameters.n_batch, _LARGEST_MICRO_BATCH)
    parameters.type_k = parameters.type_v = _CACHE_TYPES[settings.cache_type]
    parameters.kv_unified = parameters.swa_full = parameters.no_perf = True
    return parameters

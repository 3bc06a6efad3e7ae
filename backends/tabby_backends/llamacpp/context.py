"""Wraps a llama.cpp context: one cache whose sequences are the step loop's slots, and the passes that fill it."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tabby_backends.llamacpp.layout import Layout
from tabby_backends.llamacpp.library import llama_cpp, open_handle, take_error
from tabby_backends.llamacpp.threads import Threads
from tabby_core.stepping.runner import Feed, Logits

MAX_LOGIT_ROWS = 32  # A pass has fewer drafted tokens than this, and each takes a row of logits.
# With this flag, a state has only what llama.cpp cannot cut at will: recurrent states, and sliding windows.
PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

_CACHE_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0, "q4_0": llama_cpp.GGML_TYPE_Q4_0}
_LARGEST_MICRO_BATCH = 512

Hidden = NDArray[np.float32]  # the model's last hidden states, with a row for each token


def model_parameters(layout: Layout, cache_type: str, longest_tile: int = 0) -> Any:
    """Return the parameters of the model's own context. An image tile of `longest_tile` tokens is read in one piece."""
    sizes = layout.sizes
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = max(sizes.cache, sizes.slots + MAX_LOGIT_ROWS)  # llama.cpp cuts `n_batch` down to this.
    parameters.n_seq_max = sizes.slots
    parameters.n_outputs_max = sizes.slots + MAX_LOGIT_ROWS  # A pass with more rows would abort the process.
    parameters.n_rs_seq = layout.snapshots
    # A batch is the most tokens in a pass: one for each slot, and a chunk of prompt or the drafts. llama.cpp computes
    # it in micro-batches, and aborts if one is too short for a sequence's snapshots or for a tile.
    parameters.n_batch = max(sizes.slots + max(sizes.chunk, MAX_LOGIT_ROWS), longest_tile)
    parameters.n_ubatch = max(min(parameters.n_batch, _LARGEST_MICRO_BATCH), longest_tile)
    parameters.type_k = parameters.type_v = _CACHE_TYPES[cache_type]
    parameters.swa_full = layout.full_window_cache
    parameters.kv_unified = True  # All sequences share one cache.
    parameters.no_perf = True
    return parameters


def head_parameters(layout: Layout, cache_type: str) -> Any:
    """Return the parameters of the prediction head's context, whose cache has only the head's own layer."""
    parameters = model_parameters(layout, cache_type)
    parameters.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    parameters.n_ctx += layout.sizes.batch + MAX_LOGIT_ROWS  # for the tokens that it predicts
    parameters.n_outputs_max = layout.sizes.slots
    parameters.n_rs_seq = 0
    parameters.swa_full = True
    return parameters


def open_context(model: Any, parameters: Any) -> Any:
    """Return a bare context, which the caller must pass to `llama_free`. Raise `DoesNotFitError` if memory is short."""
    return open_handle(f"make a cache of {parameters.n_ctx} tokens", llama_cpp.llama_init_from_model, model, parameters)


class Context:
    """A context that `resources` frees. Only the thread that computes may use it."""

    def __init__(self, model: Any, parameters: Any, threads: Threads, resources: ExitStack) -> None:
        self.handle = open_context(model, parameters)
        resources.callback(llama_cpp.llama_free, self.handle)
        self.memory = llama_cpp.llama_get_memory(self.handle)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.hidden_size: int = llama_cpp.llama_model_n_embd_out(model)
        self.batch_size: int = llama_cpp.llama_n_batch(self.handle)
        self.threads = threads.lend_to(self.handle)
        self._row_pointer_type = ctypes.POINTER(ctypes.c_float * self.vocab_size)
        self._batch = llama_cpp.llama_batch_init(self.batch_size, 0, 1)  # for token ids, each in one sequence
        resources.callback(llama_cpp.llama_batch_free, self._batch)

    def decode(self, feeds: Sequence[Feed], hidden: Hidden | None = None) -> list[Logits]:
        """Run feeds whose positions are llama.cpp's own. Return views of logits, which the next pass overwrites."""
        batch = self._batch
        index = 0
        wanted_rows = []
        for feed in feeds:
            for position, token in enumerate(feed.tokens, feed.position):
                batch.token[index] = token
                batch.pos[index] = position
                batch.logits[index] = False
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = feed.slot
                index += 1
            if feed.wants_logits:
                for row in range(index - feed.logit_rows, index):
                    batch.logits[row] = True
                    wanted_rows.append(row)
        batch.n_tokens = index
        if hidden is not None:  # A prediction head takes a hidden state with each token.
            batch = type(batch).from_buffer_copy(batch)  # `llama_batch_free` must not see numpy's memory.
            batch.embd = hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        with self.threads:
            status = llama_cpp.llama_decode(self.handle, batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {take_error()}")
        pointers = (llama_cpp.llama_get_logits_ith(self.handle, row) for row in wanted_rows)
        return [np.asarray(ctypes.cast(pointer, self._row_pointer_type).contents) for pointer in pointers]

    def hidden_states(self, rows: int) -> Hidden:
        """Return a copy of the last pass's hidden states. `llama_set_embeddings_nextn` says which tokens have one."""
        states = llama_cpp.llama_get_embeddings_nextn(self.handle)
        return np.ctypeslib.as_array(states, (rows, self.hidden_size)).copy()

    def cut(self, slot: int, position: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self.memory, slot, position, -1):
            raise RuntimeError(f"llama.cpp cannot cut a sequence at position {position}")

    def copy(self, source: int, target: int, end: int) -> None:
        """Share the positions before `end`, or all of them if that is -1."""
        llama_cpp.llama_memory_seq_cp(self.memory, source, target, 0, end)

    def state_size(self, slot: int, flags: int = 0) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.handle, slot, flags))

    def save(self, slot: int, flags: int = 0, trailer: bytes = b"") -> bytearray:
        """Return a slot's state with the trailer behind it, since joining them afterwards could copy gigabytes."""
        size = self.state_size(slot, flags)
        buffer = bytearray(size + len(trailer))
        buffer[size:] = trailer
        address = (ctypes.c_uint8 * size).from_buffer(buffer)
        if llama_cpp.llama_state_seq_get_data_ext(self.handle, address, size, slot, flags) != size:
            raise RuntimeError(f"llama.cpp cannot save a sequence: {take_error()}")
        return buffer

    def restore(self, slot: int, state: bytearray | memoryview, flags: int = 0) -> None:
        address = np.frombuffer(state, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        if not llama_cpp.llama_state_seq_set_data_ext(self.handle, address, len(state), slot, flags):
            raise RuntimeError(f"llama.cpp cannot restore a sequence: {take_error()}")

    def rewrite_partial_state(self, slot: int) -> None:
        """Save and restore a slot's recurrent state and sliding window, so that it shares them with no other."""
        self.restore(slot, self.save(slot, PARTIAL), PARTIAL)

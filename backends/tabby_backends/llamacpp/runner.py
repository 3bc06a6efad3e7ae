"""A llama.cpp context whose sequences are the step loop's slots, all in one cache so that they can share a prefix."""

import ctypes
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.cores import ThreadBudget
from tabby_backends.llamacpp.library import llama_cpp, open_model, take_error
from tabby_core.api import ModelFacts, Progress, SetupError
from tabby_core.stepping.runner import Feed, Logits, Runner
from tabby_core.stepping.settings import Sizes

log = logging.getLogger(__name__)

_CACHE_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0, "q4_0": llama_cpp.GGML_TYPE_Q4_0}
_LARGEST_MICRO_BATCH = 512


class LlamaRunner(Runner):
    shares_copies = True

    def __init__(self, file: Path, facts: ModelFacts, settings: LlamaCppSettings, progress: Progress) -> None:
        offloads = settings.gpu_layers != 0 and llama_cpp.llama_supports_gpu_offload()
        if settings.gpu_layers > 0 and not offloads:
            log.warning("gpu_layers is set, but this build of llama-cpp-python finds no GPU: running on the CPU")
        self.device = "gpu" if offloads else "cpu"
        self.sizes = Sizes.choose(settings, facts.context_length, on_cpu=not offloads)
        self._thread_budget = ThreadBudget(settings.threads)
        parameters = _context_parameters(self.sizes, settings)

        with ExitStack() as resources:
            model = open_model(file, gpu_layers=settings.gpu_layers, progress=progress)
            resources.callback(llama_cpp.llama_model_free, model)
            self._context = llama_cpp.llama_init_from_model(model, parameters)
            if not self._context:
                raise SetupError(f"cannot make a cache of {self.sizes.cache} tokens for {file.name}: {take_error()}")
            resources.callback(llama_cpp.llama_free, self._context)
            self._memory = llama_cpp.llama_get_memory(self._context)
            if not self._memory or llama_cpp.llama_model_has_encoder(model):
                raise SetupError(f"{file.name} is not a decoder-only language model")
            self._batch = llama_cpp.llama_batch_init(parameters.n_batch, 0, 1)
            resources.callback(llama_cpp.llama_batch_free, self._batch)

            self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
            self._row = ctypes.POINTER(ctypes.c_float * self.vocab_size)
            # A sliding window's cache may overwrite the tokens that a rewind would bring back into view.
            self.rewinds = self._can_remove_a_token() and not llama_cpp.llama_model_n_swa(model)
            self._resources = resources.pop_all()

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        batch, index, wanted = self._batch, 0, []
        for feed in feeds:
            for position, token in enumerate(feed.tokens, feed.position):
                batch.token[index], batch.pos[index], batch.logits[index] = token, position, False
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, feed.slot
                index += 1
            if feed.wants_logits:
                batch.logits[index - 1] = True
                wanted.append(index - 1)
        batch.n_tokens = index
        with self._thread_budget.step() as threads:
            llama_cpp.llama_set_n_threads(self._context, threads, threads)
            status = llama_cpp.llama_decode(self._context, batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {take_error()}")
        rows = (llama_cpp.llama_get_logits_ith(self._context, index) for index in wanted)
        return [np.asarray(ctypes.cast(row, self._row).contents) for row in rows]

    def truncate(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"llama.cpp cannot cut a sequence to {length} tokens")

    def copy(self, source: int, target: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length if self.rewinds else -1)

    def close(self) -> None:
        self._resources.close()

    def _can_remove_a_token(self) -> bool:
        """Asks the cache itself, of which there are many kinds. The pass also warms the model up."""
        self.forward([Feed(0, 0, [0, 0], True)])
        removed = llama_cpp.llama_memory_seq_rm(self._memory, 0, 1, -1)
        self.truncate(0, 0)
        return bool(removed)


def _context_parameters(sizes: Sizes, settings: LlamaCppSettings) -> Any:
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = max(sizes.cache, sizes.slots)
    parameters.n_seq_max = parameters.n_outputs_max = sizes.slots
    parameters.n_batch = sizes.chunk + sizes.slots
    parameters.n_ubatch = min(parameters.n_batch, _LARGEST_MICRO_BATCH)
    parameters.type_k = parameters.type_v = _CACHE_TYPES[settings.cache_type]
    parameters.kv_unified = parameters.swa_full = parameters.no_perf = True
    return parameters

"""Implements the step loop's `Runner` on a llama.cpp context.

Each slot is one of the context's sequences. All sequences are in one cache, so that they can share a prefix's memory.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.cores import ThreadBudget
from tabby_backends.llamacpp.library import llama_cpp, load_error, take_error
from tabby_backends.llamacpp.positions import Positions
from tabby_core.api import IMAGE_TYPES, Attachment, Draft, Media, SetupError
from tabby_core.stepping.draft_model import DraftModel
from tabby_core.stepping.runner import Feed, Logits, Runner
from tabby_core.stepping.settings import Sizes

if TYPE_CHECKING:
    from tabby_backends.llamacpp.projector import Projector

_CACHE_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0, "q4_0": llama_cpp.GGML_TYPE_Q4_0}
_LARGEST_MICRO_BATCH = 512
_MAX_LOGIT_ROWS = 32
RECURRENT_SNAPSHOTS = 3  # Each lets one drafted token be undone, and takes the memory of a whole recurrent state.


class LlamaRunner(Runner):
    """A context over an open model. `load_to_fit` makes it, on the thread that then computes with it."""

    shares_copies = True
    can_save = True

    def __init__(
        self,
        model: Any,
        sizes: Sizes,
        settings: LlamaCppSettings,
        *,
        on_gpu: bool,
        projector: "Projector | None" = None,
        adapters: Sequence[tuple[Any, float]] = (),
    ) -> None:
        """Raise `DoesNotFitError` if the cache cannot be allocated. The caller still owns `model` and `projector`.

        `adapters` are the results of `open_adapter`, each with its scaling.
        """
        self.device = "gpu" if on_gpu else "cpu"
        self.sizes = sizes
        self._model = model
        self._owns_model = False
        self._projector = projector
        self.media_types = IMAGE_TYPES if projector else frozenset()
        self._positions = Positions()
        self._draft_model: DraftModel | None = None
        self._thread_budget = ThreadBudget(settings.threads)
        parameters = _context_parameters(sizes, settings, projector)

        with ExitStack() as resources:
            take_error()
            self._context = llama_cpp.llama_init_from_model(model, parameters)
            if not self._context:
                raise load_error(f"make a cache of {sizes.cache} tokens")
            resources.callback(llama_cpp.llama_free, self._context)
            self._memory = llama_cpp.llama_get_memory(self._context)
            if not self._memory or llama_cpp.llama_model_has_encoder(model):
                raise SetupError("the GGUF file is not a decoder-only language model, so it cannot generate text")
            _apply_adapters(self._context, adapters)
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
        """Make `close` free the model and its projector too."""
        self._owns_model = True

    def use_draft_model(self, runner: "LlamaRunner", most_tokens: int) -> None:
        """Draft with this runner from now on, and close it when this one closes."""
        self._resources.callback(runner.close)
        self._draft_model, self.has_draft_model = DraftModel(runner, self.vocab_size, most_tokens), True

    def draft(self, tokens: Sequence[int], most: int, scope: str = "") -> Draft:
        return self._draft_model.draft(tokens, most, scope) if self._draft_model else Draft()

    def media_ids(self, attachment: Attachment) -> list[int]:
        return self._projector.ids(attachment) if self._projector else super().media_ids(attachment)

    def prepare_media(self, media: Media) -> bool:
        return self._projector is None or self._projector.encoder.work_on(media)

    def save(self, slot: int) -> bytes:
        size, positions = self.state_size(slot), self._positions.pack(slot) if self._projector else b""
        buffer = bytearray(size + len(positions))
        buffer[size:] = positions
        address = (ctypes.c_uint8 * size).from_buffer(buffer)
        if llama_cpp.llama_state_seq_get_data(self._context, address, size, slot) != size:
            raise RuntimeError(f"llama.cpp cannot save a sequence: {take_error()}")
        return cast("bytes", buffer)  # It is only read, and a copy could take gigabytes.

    def restore(self, slot: int, state: bytes) -> None:
        address = np.frombuffer(state, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        size = self._positions.unpack(slot, state) if self._projector else len(state)
        if not llama_cpp.llama_state_seq_set_data(self._context, address, size, slot):
            # Copying no tokens onto itself makes the slot forget the images that `unpack` has just recorded.
            self._positions.copy(slot, slot, 0)
            raise RuntimeError(f"llama.cpp cannot restore a sequence: {take_error()}")

    def state_size(self, slot: int) -> int:
        """Return the bytes of cache and recurrent state that a slot holds."""
        return int(llama_cpp.llama_state_seq_get_size(self._context, slot))

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        if self._projector and feeds[0].media:
            self._read_image(self._projector, feeds[0])
            return []
        batch, index, wanted = self._batch, 0, []
        for feed in feeds:
            for position, token in enumerate(feed.tokens, self._positions.of(feed.slot, feed.position)):
                batch.token[index], batch.pos[index], batch.logits[index] = token, position, False
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, feed.slot
                index += 1
            for row in range(index - feed.logit_rows, index) if feed.wants_logits else ():
                batch.logits[row] = True
                wanted.append(row)
        batch.n_tokens = index
        with self._free_threads():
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
        return 0 <= oldest <= max(0, self._positions.of(slot, length) - self._window)

    def truncate(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, self._positions.of(slot, length), -1):
            raise RuntimeError(f"llama.cpp cannot cut a sequence to {length} tokens")
        self._positions.copy(slot, slot, length)

    def copy(self, source: int, target: int, length: int) -> None:
        # To llama.cpp, -1 means up to the end. A cache that cannot remove tokens is only ever copied whole.
        end = self._positions.of(source, length) if self._removes_tokens else -1
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, end)
        self._positions.copy(source, target, length)

    def close(self) -> None:
        self._resources.close()
        if self._owns_model:
            self._owns_model = False
            if self._projector:
                self._projector.close()
            llama_cpp.llama_model_free(self._model)

    def _read_image(self, projector: "Projector", feed: Feed) -> None:
        slot, start = feed.slot, feed.position
        for part, embeddings in projector.encode(feed.media[0]):
            if embeddings is None:
                for offset in range(0, len(part.ids), self.sizes.chunk):
                    ids = part.ids[offset : offset + self.sizes.chunk]
                    self.forward([Feed(slot, start + offset, ids, wants_logits=False)])
            else:
                with self._free_threads():
                    taken = projector.decode(self._context, part, embeddings, slot, self._positions.of(slot, start))
                self._positions.add_image(slot, start, len(part.ids), taken)
            start += len(part.ids)

    @contextmanager
    def _free_threads(self) -> Iterator[None]:
        with self._thread_budget.step() as threads:
            llama_cpp.llama_set_n_threads(self._context, threads, threads)
            yield

    def _can_remove_a_token(self) -> bool:
        """Try it, because llama.cpp has many kinds of cache. The forward pass also warms the model up."""
        self.forward([Feed(0, 0, [0, 0], wants_logits=True)])
        removed = llama_cpp.llama_memory_seq_rm(self._memory, 0, 1, -1)
        self.truncate(0, 0)
        return bool(removed)


def _apply_adapters(context: Any, adapters: Sequence[tuple[Any, float]]) -> None:
    handles = (llama_cpp.llama_adapter_lora_p_ctypes * len(adapters))(*(handle for handle, _ in adapters))
    scalings = (ctypes.c_float * len(adapters))(*(scaling for _, scaling in adapters))
    if adapters and llama_cpp.llama_set_adapters_lora(context, handles, len(adapters), scalings):
        raise load_error("apply the LoRA adapters")


def _context_parameters(sizes: Sizes, settings: LlamaCppSettings, projector: "Projector | None") -> Any:
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = max(sizes.cache, sizes.slots + _MAX_LOGIT_ROWS)
    parameters.n_seq_max = sizes.slots
    parameters.n_outputs_max = sizes.slots + _MAX_LOGIT_ROWS  # A pass with more rows would abort the process.
    parameters.n_rs_seq = RECURRENT_SNAPSHOTS if settings.speculation else 0
    parameters.n_batch = sizes.slots + max(sizes.chunk, _MAX_LOGIT_ROWS)  # A batch must exceed the snapshots.
    parameters.n_ubatch = min(parameters.n_batch, _LARGEST_MICRO_BATCH)
    if projector and not projector.is_causal:
        parameters.n_ubatch = max(parameters.n_ubatch, projector.longest_tile)
        parameters.n_batch = max(parameters.n_batch, parameters.n_ubatch)
    parameters.type_k = parameters.type_v = _CACHE_TYPES[settings.cache_type]
    parameters.kv_unified = parameters.swa_full = parameters.no_perf = True
    return parameters

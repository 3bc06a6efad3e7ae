"""Implements the step loop's `Runner` on a llama.cpp context.

Each slot is one of the context's sequences. All sequences are in one cache, so that they can share a prefix's memory.

llama.cpp can cut a plain attention cache anywhere. It may overwrite the tokens behind a sliding window. A recurrent
state can go back only to a snapshot, which it keeps from after each token of a short pass.
"""

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

from msgspec import structs

from tabby_backends.common.positions import Positions
from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.context import MAX_LOGIT_ROWS, Context, head_parameters, model_parameters
from tabby_backends.llamacpp.head import PredictionHead
from tabby_backends.llamacpp.layout import Layout
from tabby_backends.llamacpp.library import llama_cpp, load_error
from tabby_backends.llamacpp.placement import Placement
from tabby_backends.llamacpp.threads import Threads
from tabby_core.api import IMAGE_TYPES, Attachment, Draft, Media, SetupError
from tabby_core.stepping.draft_model import DraftModel
from tabby_core.stepping.runner import Feed, Logits, Runner

if TYPE_CHECKING:
    from tabby_backends.llamacpp.projector import Projector


class LlamaRunner(Runner):
    """A context over an open model. It must be made on the thread that computes with it."""

    shares_copies = True
    can_save = True
    max_logit_rows = MAX_LOGIT_ROWS

    def __init__(
        self,
        model: Any,
        placement: Placement,
        settings: LlamaCppSettings,
        threads: Threads,
        projector: "Projector | None",
        adapters: Sequence[tuple[Any, float]],  # the results of `open_adapter`, each with its scaling
        layout: Layout,
    ) -> None:
        """Raise `DoesNotFitError` if the cache cannot be allocated. The caller still owns all that it passes."""
        self.device = "gpu" if placement.gpu_layers else "cpu"
        self.layout, self.placement, self.sizes = layout, placement, layout.sizes
        self.media_types = IMAGE_TYPES if projector else frozenset()
        self._projector = projector
        self._positions = Positions()
        self._draft_model: DraftModel | None = None
        self._head: PredictionHead | None = None
        self._window: int = llama_cpp.llama_model_n_swa(model)
        self._on_snapshot: set[int] = set()  # the slots that have gone back to a snapshot, and have had no pass since

        with ExitStack() as resources:
            tile = projector.longest_tile if projector and not projector.is_causal else 0
            self._context = Context(model, model_parameters(layout, settings.cache_type, tile), threads, resources)
            if not self._context.memory or llama_cpp.llama_model_has_encoder(model):
                raise SetupError("the GGUF file is not a decoder-only language model, so it cannot generate text")
            self.vocab_size = self._context.vocab_size
            _apply_adapters(self._context.handle, adapters)
            snapshots = llama_cpp.llama_n_rs_seq(self._context.handle)
            # This says whether the cache can be cut anywhere. Snapshots would let a recurrent cache pass the test too.
            self._removes_tokens = self._can_remove_a_token() and not snapshots
            if not self._removes_tokens:
                # llama.cpp keeps snapshots of a recurrent state only in a pass that has room for one after each token.
                # Feeds of unequal length are several passes to it, of which a later one may overwrite the snapshots.
                self.max_undoable_feed = 1 + snapshots
            # llama.cpp may overwrite the tokens behind a sliding window, so `can_rewind` decides for such a model.
            self.rewinds = self._removes_tokens and not self._window
            if layout.with_head:
                head_context = Context(model, head_parameters(layout, settings.cache_type), threads, resources)
                self._head = PredictionHead(head_context, self._context)
                self.max_predicted = settings.draft_length
                self._warm_up_head()
            self._resources = resources.pop_all()

    def own(self, resources: ExitStack) -> None:
        """Make `close` free these too, after the contexts."""
        resources.enter_context(self._resources)
        self._resources = resources

    def use_draft_model(self, runner: "LlamaRunner", most_tokens: int) -> None:
        self._resources.callback(runner.close)
        self._draft_model, self.has_draft_model = DraftModel(runner, self.vocab_size, most_tokens), True

    def draft(self, tokens: Sequence[int], most: int, scope: str = "") -> Draft:
        return self._draft_model.draft(tokens, most, scope) if self._draft_model else Draft()

    def predict(self, next_tokens: Mapping[int, int], count: int) -> Sequence[Draft]:
        return self._head.predict(next_tokens, count) if self._head else super().predict(next_tokens, count)

    def media_ids(self, attachment: Attachment) -> list[int]:
        return self._projector.ids(attachment) if self._projector else super().media_ids(attachment)

    def prepare_media(self, media: Media) -> bool:
        return self._projector is None or self._projector.encoder.work_on(media)

    def save(self, slot: int) -> bytes:
        """Return llama.cpp's state, then the head's, then the images' positions. `restore` reads them from the end."""
        trailer = self._head.pack(slot) if self._head else b""
        trailer += self._positions.pack(slot) if self._projector else b""
        return cast("bytes", self._context.save(slot, trailer=trailer))  # It is only read, so it needs no copy.

    def restore(self, slot: int, state: bytes) -> None:
        unread = memoryview(state)
        if self._projector:
            unread = self._positions.unpack(slot, unread)
        if self._head:
            unread = self._head.unpack(slot, unread)
        self._context.restore(slot, unread)

    def state_size(self, slot: int) -> int:
        return self._context.state_size(slot)

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Logits]:
        if self._projector and feeds[0].media:  # An image has a pass to itself, and wants no logits.
            self._read_image(self._projector, feeds[0])
            return []
        if self._projector:
            feeds = [structs.replace(feed, position=self._positions.of(feed.slot, feed.position)) for feed in feeds]
        rows = self._context.decode(feeds)
        self._on_snapshot.difference_update(feed.slot for feed in feeds)
        if self._head:
            self._head.follow(feeds)
        return rows

    def can_rewind(self, slot: int, length: int) -> bool:
        if not (self._window and self._removes_tokens):  # Only with a sliding window does it depend on the slot.
            return self.rewinds
        # The cache holds every position from this one on, and the next token attends to one window before `length`.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._context.memory, slot)
        return 0 <= oldest <= max(0, self._positions.of(slot, length) - self._window)

    def truncate(self, slot: int, length: int) -> None:
        self._context.cut(slot, self._positions.of(slot, length))
        self._positions.copy(slot, slot, length)  # This forgets the images that were cut off.
        if length and not self._removes_tokens:  # A recurrent state has gone back to a snapshot.
            self._on_snapshot.add(slot)
        else:
            self._on_snapshot.discard(slot)
        if self._head:
            self._head.truncate(slot, length)

    def copy(self, source: int, target: int, length: int) -> None:
        if source in self._on_snapshot:
            # llama.cpp only notes which snapshot to go on from, and a copy would not get that note.
            self._context.rewrite_partial_state(source)
            self._on_snapshot.remove(source)
        # A cache that cannot remove tokens is only ever copied whole.
        self._context.copy(source, target, self._positions.of(source, length) if self._removes_tokens else -1)
        if not self.layout.full_window_cache:
            # The sliding-window cache has only about one window for each slot. llama.cpp never reuses a shared cell,
            # even far behind the window, so the target gets cells of its own.
            self._context.rewrite_partial_state(target)
        self._positions.copy(source, target, length)
        if self._head:
            self._head.copy(source, target, length)

    def close(self) -> None:
        self._resources.close()

    def _read_image(self, projector: "Projector", feed: Feed) -> None:
        """Append an image to a slot, part by part: its marker tokens as text, and its tiles as embeddings."""
        slot, start = feed.slot, feed.position
        for part, embeddings in projector.encode(feed.media[0]):
            if embeddings is None:
                for offset in range(0, len(part.ids), self.sizes.chunk):
                    ids = part.ids[offset : offset + self.sizes.chunk]
                    self.forward([Feed(slot, start + offset, ids, wants_logits=False)])
            else:
                position = self._positions.of(slot, start)
                with self._context.threads:
                    positions_taken = projector.decode(self._context.handle, part, embeddings, slot, position)
                self._positions.add_image(slot, start, len(part.ids), positions_taken)
                if self._head:
                    self._head.follow_image(slot, part.ids)
            start += len(part.ids)

    def _can_remove_a_token(self) -> bool:
        """Try it, because llama.cpp has many kinds of cache. The forward pass also warms the model up."""
        self._context.decode([Feed(0, 0, [0, 0], wants_logits=True)])
        removed = llama_cpp.llama_memory_seq_rm(self._context.memory, 0, 1, -1)  # slot 0, from position 1 on
        self._context.cut(0, 0)
        return bool(removed)

    def _warm_up_head(self) -> None:
        """Have both contexts allocate their working buffers anew, which they do once they give hidden states."""
        try:
            self.forward([Feed(0, 0, [0, 0], wants_logits=True)])
            self.predict({0: 0}, 1)
        except RuntimeError as error:
            raise load_error("run the prediction head", str(error)) from error
        self.truncate(0, 0)


def _apply_adapters(context: Any, adapters: Sequence[tuple[Any, float]]) -> None:
    handles = (llama_cpp.llama_adapter_lora_p_ctypes * len(adapters))(*(handle for handle, _ in adapters))
    scalings = (ctypes.c_float * len(adapters))(*(scaling for _, scaling in adapters))
    if adapters and llama_cpp.llama_set_adapters_lora(context, handles, len(adapters), scalings):
        raise load_error("apply the LoRA adapters")

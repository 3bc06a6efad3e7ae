"""Reads images with a model's vision projector, through llama.cpp's multimodal library, mtmd.

mtmd cuts an image into parts: tiles, and the model's own marker tokens around them. The projector turns each tile into
embeddings, which the language model reads in place of tokens. Importing this module fails in a build without mtmd.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from tabby_backends.common.image_encoder import ImageEncoder
from tabby_backends.llamacpp.library import llama_cpp, log_callback, open_handle, take_error
from tabby_core.api import ApiError, Attachment, Media, SetupError

CACHE_BYTES = 256 * 2**20  # for the embeddings of the latest images

# mtmd ends the process if scaling leaves a side with no pixels, so an image is first brought within these bounds.
_LONGEST_SIDE, _SHORTEST_SIDE, _WIDEST_RATIO = 8192, 2, 50
_LARGE_IMAGE = (4096, 4096)
_OPERATIONS_BETWEEN_PAUSES = 16  # about half a layer

Size = tuple[int, int]
Embeddings = NDArray[np.float32]

mtmd.mtmd_helper_log_set(log_callback, None)


class Part(NamedTuple):
    """A run of marker tokens, or one tile."""

    ids: list[int]
    tile: Any = None  # mtmd's chunk


class _Encoded(NamedTuple):
    size: Size
    embeddings: list[Embeddings | None]  # for each part that is a tile

    def byte_count(self) -> int:
        return sum(tile.nbytes for tile in self.embeddings if tile is not None)


class Projector:
    """An open projector file. Making one raises `SetupError` if the file cannot read images for this model."""

    def __init__(self, file: Path, model: Any, *, threads: int, max_tokens: int | None, on_gpu: bool) -> None:
        parameters = mtmd.mtmd_context_params_default()
        parameters.use_gpu = on_gpu
        parameters.n_threads = threads
        parameters.print_timings = False
        parameters.image_max_tokens = max_tokens or parameters.image_max_tokens
        self.encoder = ImageEncoder(self._encode, _Encoded.byte_count, CACHE_BYTES)
        self._operations = count()
        parameters.cb_eval = self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_operation)
        self._context = open_handle(f"load {file.name}", mtmd.mtmd_init_from_file, os.fsencode(file), model, parameters)
        self._width = llama_cpp.llama_model_n_embd_inp(model)
        self._tile_id = 0  # the token id that stands for each of a tile's embeddings, which `_examine` chooses
        try:
            self._examine(file, llama_cpp.llama_model_get_vocab(model))
        except BaseException:
            self.close()
            raise

    def ids(self, attachment: Attachment) -> list[int]:
        """Return the ids that stand for an image. They follow from its size, so nothing is encoded yet."""
        with self._parts(_safe_size(attachment.image().size)) as parts:
            longest = max(len(part.ids) for part in parts if part.tile)
            if not self.is_causal and longest > self.longest_tile:
                reason = f"the image has {longest} tokens, and this model reads at most {self.longest_tile} at once"
                raise ApiError(f"{reason}: scale it down", param=attachment.field or None, code="invalid_image")
            return [token for part in parts for token in part.ids]

    def encode(self, media: Media) -> Iterator[tuple[Part, Embeddings | None]]:
        """Yield an image's parts, each tile with its embeddings. A part is valid until the iterator ends."""
        encoded = self.encoder.result(media)
        with self._parts(encoded.size) as parts:
            yield from zip(parts, encoded.embeddings, strict=True)

    def decode(self, context: Any, part: Part, embeddings: Embeddings, slot: int, position: int) -> int:
        """Have the language model read a tile, and return how many positions that took."""
        address = embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        end = llama_cpp.llama_pos()  # mtmd writes the position after the tile here.
        # A non-causal pass with more tokens than the micro-batch would end the process, so none is ever longer.
        most = llama_cpp.llama_n_ubatch(context)
        no_callback = mtmd.mtmd_helper_post_decode_callback()
        status = mtmd.mtmd_helper_decode_image_chunk(
            self._context, context, part.tile, address, position, slot, most, ctypes.byref(end), no_callback, None
        )
        if status:
            raise RuntimeError(f"llama.cpp cannot read an image: {take_error()}")
        return int(end.value) - position

    def close(self) -> None:
        self.encoder.close()
        mtmd.mtmd_free(self._context)

    def _examine(self, file: Path, vocab: Any) -> None:
        """Lay out a large image, which shows the model's markers and the most tokens that a tile can have."""
        if not mtmd.mtmd_support_vision(self._context):
            raise SetupError(f"{file.name} has no image encoder")
        with self._parts(_LARGE_IMAGE) as parts:
            markers = [token for part in parts if not part.tile for token in part.ids]
            longest = max(len(part.ids) for part in parts if part.tile)
        if min(markers, default=0) < 0:  # mtmd gives -1 for a marker that it cannot find.
            raise SetupError(f"the model's vocabulary lacks the image markers of {file.name}")
        # Samplers and drafters see a tile as this id, so it should be one that a reply never has.
        self._tile_id = next((token for token in markers if llama_cpp.llama_vocab_is_control(vocab, token)), 0)
        # With non-causal attention, as in Gemma 3, a tile's tokens all see each other, so they need one pass.
        self.is_causal = not mtmd.mtmd_decode_use_non_causal(self._context, None)
        self.longest_tile = longest + longest // 8  # Another shape may use the model's limit of pixels more fully.

    def _on_operation(self, _tensor: int, is_question: bool, _user_data: int) -> bool:
        """ggml asks whether to stop after each operation. If so, it computes that far and calls again, for a pause."""
        if is_question:
            return next(self._operations) % _OPERATIONS_BETWEEN_PAUSES == 0
        self.encoder.pause()
        return True  # False would cancel the encoding.

    def _encode(self, media: Media) -> _Encoded:
        image = media.attachment.image()
        size = _safe_size(image.size)
        with self._parts(size, image.resize(size).tobytes()) as parts:
            return _Encoded(size, [self._embeddings(part) if part.tile else None for part in parts])

    def _embeddings(self, part: Part) -> Embeddings:
        if mtmd.mtmd_encode_chunk(self._context, part.tile):
            raise RuntimeError(f"llama.cpp cannot encode an image: {take_error()}")
        output = mtmd.mtmd_get_output_embd(self._context)
        return np.ctypeslib.as_array(output, (len(part.ids), self._width)).astype(np.float32)

    @contextmanager
    def _parts(self, size: Size, pixels: bytes | None = None) -> Iterator[list[Part]]:
        """Cut an image into parts. Without `pixels` that is quick, but the tiles cannot be encoded."""
        with ExitStack() as resources:
            width, height = size
            address = ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
            bitmap = mtmd.mtmd_bitmap_init(width, height, address)
            resources.callback(mtmd.mtmd_bitmap_free, bitmap)
            chunks = mtmd.mtmd_input_chunks_init()
            resources.callback(mtmd.mtmd_input_chunks_free, chunks)
            # mtmd takes only whole prompts, so it gets one that has nothing but its placeholder for an image.
            marker = mtmd.mtmd_default_marker()
            text = mtmd.mtmd_input_text(marker, len(marker), add_special=False, parse_special=True)
            bitmaps = (ctypes.c_void_p * 1)(bitmap)
            take_error()  # An older error would be taken for the next call's.
            if mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(text), bitmaps, len(bitmaps)):
                raise ApiError(f"the model cannot read an image of {width} by {height} pixels: {take_error()}")
            indices = range(mtmd.mtmd_input_chunks_size(chunks))
            yield [self._part(mtmd.mtmd_input_chunks_get(chunks, index)) for index in indices]

    def _part(self, chunk: Any) -> Part:
        length = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            return Part([self._tile_id] * length, chunk)
        return Part(mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:length])


def _safe_size(size: Size) -> Size:
    """Return the size, scaled down if it is huge, and with its shorter side stretched if it is a mere line."""
    scale = min(1, _LONGEST_SIDE / max(size))
    least = max(_SHORTEST_SIDE, round(max(size) * scale / _WIDEST_RATIO))
    return max(least, round(size[0] * scale)), max(least, round(size[1] * scale))

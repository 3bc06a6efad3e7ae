"""Tests at load that a runner reads images as the model's own forward pass does.

The runner reads a prompt in pieces, and each image by itself. An architecture for which that is wrong gives no error,
only wrong logits. So a prompt with two small images is run both ways, and the logits after it are compared.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from tabby_backends.transformers.errors import NoVisionError, first_line
from tabby_backends.transformers.packed import PackedRunner
from tabby_backends.transformers.probes import SIZES, agree, own_attention_restored
from tabby_backends.transformers.processor import ImageProcessor, ids_of
from tabby_backends.transformers.runner import TorchRunner
from tabby_backends.transformers.vision import Vision, for_model
from tabby_core.api import Attachment, Media
from tabby_core.stepping.runner import Feed

EDGE = 168  # The image is small, so that a model that cuts images into tiles has only one to encode.
TEXTS = ("Compare this", "with this", "and say what differs")


class VisionCheck:
    """A prompt with images, and the model's own logits for it. Make it before the model's attention is replaced."""

    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        attachment = _noise()
        processor = processor.with_max_edge(EDGE)
        self._model = model
        self._vision = Vision(model, processor)
        with _failure_means_no_vision(), torch.inference_mode():
            inputs = processor.process(processor.placeholder.join(TEXTS), [attachment.image()] * 2)
            self._feeds = _feeds(ids_of(inputs), self._vision.ids(attachment), attachment)
            result = model(**for_model(model, inputs), use_cache=False, logits_to_keep=1)
            self._expected = result.logits[0, -1].float().cpu().numpy()

    def passes_packed(self) -> bool:
        """Return whether `PackedRunner` passes. It does not if attention within an image goes both ways."""
        with own_attention_restored(self._model), suppress(NoVisionError):
            self.require(PackedRunner(self._model, SIZES))
            return True
        return False

    def require(self, runner: TorchRunner[Any]) -> None:
        """Raise `NoVisionError` unless the runner gives the model's own logits. It is left with empty slots."""
        runner.use_vision(self._vision)
        try:
            with _failure_means_no_vision():
                (actual,) = [row for feed in self._feeds for row in runner.forward([feed])]
        finally:
            runner.truncate(0, 0)  # This empties slot 0, the only one that the feeds use.
        if not agree(self._model, actual, self._expected):
            raise NoVisionError("its architecture gives other logits when a prompt's images are read one by one")


@contextmanager
def _failure_means_no_vision() -> Iterator[None]:
    try:
        yield
    except NoVisionError:
        raise
    except Exception as error:  # An architecture that takes images in another way can fail with any exception.
        raise NoVisionError(f"a test with an image failed: {first_line(error)}") from error


def _noise() -> Attachment:
    pixels = np.random.default_rng(0).integers(0, 256, (EDGE * 2 // 3, EDGE, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return Attachment("image/png", file.getvalue())


def _feeds(prompt: list[int], image_ids: list[int], attachment: Attachment) -> list[Feed]:
    """Cut the prompt at its two images, as the step loop would."""
    length = len(image_ids)
    starts = [start for start in range(1, len(prompt) - length) if prompt[start : start + length] == image_ids]
    if len(starts) != len(TEXTS) - 1:
        raise NoVisionError("the tokens that its processor gives an image depend on the rest of the prompt")
    feeds: list[Feed] = []
    done = 0
    for start in starts:
        media = Media(attachment, start, length, attachment.digest())
        feeds.append(Feed(0, done, prompt[done:start], wants_logits=False))
        feeds.append(Feed(0, start, image_ids, wants_logits=False, media=(media,)))
        done = start + length
    return [*feeds, Feed(0, done, prompt[done:], wants_logits=True)]

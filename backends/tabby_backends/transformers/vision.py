"""Encodes images with a model's vision tower, and keeps the results for images that are sent again.

An image has a forward pass to itself. The model gets the image's ids together with its features, as it does in
transformers' `generate`, so each architecture places the features and masks its attention in its own way.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from tabby_backends.common.image_encoder import ImageEncoder
from tabby_backends.transformers.errors import first_line
from tabby_backends.transformers.processor import ImageProcessor, ids_of
from tabby_core.api import ApiError, Attachment, Media

FEATURE_BYTES = 256 * 2**20  # the most RAM for the features of recent images
PIXEL_BYTES = 128 * 2**20  # the most RAM for images that are processed but not yet encoded

_UNUSED_OUTPUTS = {"last_hidden_state", "hidden_states", "attentions"}  # These are large, and only the tower uses them.
_TOKEN_TYPES = {"token_type_ids", "mm_token_type_ids"}


@dataclass(frozen=True)
class EncodedImage:
    """All that the language model needs of one image. Its tensors are on the CPU."""

    output_class: Callable[..., Any]
    features: dict[str, Any]  # the fields of `output_class`
    further_inputs: dict[str, Any]  # those of the processor's outputs that the tower does not take
    positions: Tensor  # counted from the image's start; [1, tokens], or [axes, 1, tokens] in Qwen-VL and its like

    @property
    def span(self) -> int:
        """How far the image advances the position. With several axes, that is less than its number of tokens."""
        return int(self.positions.max()) + 1

    def inputs(self, tokens_before: int, position: int, device: torch.device) -> dict[str, Any]:
        """Return the model's inputs for this image, after that many tokens and at that position."""
        inputs = dict(self.further_inputs, position_ids=self.positions + position)
        # A mask that lets an image's tokens see each other, as in Gemma 3, looks up types by the place in the sequence.
        for name in _TOKEN_TYPES & inputs.keys():
            inputs[name] = nn.functional.pad(inputs[name], (tokens_before, 0))
        inputs, features = tree_map_only(Tensor, lambda tensor: tensor.to(device), (inputs, self.features))
        return {**inputs, "mm_encoder_outputs": {"image": self.output_class(**features)}}


class Vision:
    """A model's processor and vision tower, with caches by the images' digests. Only the runner's thread calls it."""

    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        self._model = model
        self._processor = processor
        self._processed: LRUCache[bytes, dict[str, Any]] = LRUCache(PIXEL_BYTES, bytes_in)
        self.encoder = ImageEncoder(self._encode, size_of=lambda image: bytes_in(vars(image)), most_bytes=FEATURE_BYTES)

    def ids(self, attachment: Attachment) -> list[int]:
        """Return the ids that stand for an image, with its markers. The tower does not run yet."""
        inputs = self._process(attachment)
        with suppress(ValueError):  # It is larger than the whole cache.
            self._processed[attachment.digest()] = inputs
        return ids_of(inputs)

    def encoded(self, media: Media) -> EncodedImage:
        image = self.encoder.result(media)
        self._processed.pop(media.digest, None)
        return image

    def _process(self, attachment: Attachment) -> dict[str, Any]:
        try:
            return self._processor.process(self._processor.placeholder, [attachment.image()])
        except (ValueError, ZeroDivisionError) as error:  # A processor may refuse a very small or very narrow image.
            reason = f"{attachment.field or 'an image'}: this model cannot read the image: {first_line(error)}"
            raise ApiError(reason, param=attachment.field or None, code="invalid_image") from error

    @torch.inference_mode()
    def _encode(self, media: Media) -> EncodedImage:
        """Run the vision tower on an image. `ImageEncoder` calls this on a thread of its own."""
        base = self._model.base_model
        inputs = self._processed.get(media.digest) or self._process(media.attachment)
        for_tower = _arguments_of(base.get_image_features, inputs)
        with ExitStack() as hooks:
            # The tower may pause before each of its modules, so that other streams get passes in between.
            for module in self._model.get_encoder(modality="image").modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: self.encoder.pause()))
            output = base.get_image_features(**for_model(self._model, for_tower), return_dict=True)
        features = {name: value for name, value in output.items() if name not in _UNUSED_OUTPUTS}
        if hasattr(base, "get_rope_index"):  # Qwen-VL and its like give a token a position on each of several axes.
            positions = base.get_rope_index(**_arguments_of(base.get_rope_index, inputs))[0]
        else:
            positions = torch.arange(inputs["input_ids"].shape[1])[None]
        # The language model takes what the tower did not, and always the ids.
        further = {name: value for name, value in inputs.items() if name not in for_tower or name == "input_ids"}
        return EncodedImage(type(output), tree_map_only(Tensor, Tensor.cpu, features), further, positions)


def for_model(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return a processor's outputs on the model's device, with the pixels in the model's dtype."""

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)

    return dict(tree_map_only(Tensor, moved, inputs))


def remove_vision_tower(model: Any) -> None:
    """Free the weights that only images need. A model without a tower stays as it is."""
    tower = model.get_encoder(modality="image")  # Without one this is the model, which is nobody's child.
    for parent in list(model.modules()):
        for name in [name for name, child in parent.named_children() if child is tower]:
            setattr(parent, name, nn.Module())


def _arguments_of(function: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: inputs[name] for name in inspect.signature(function).parameters if name in inputs}


def bytes_in(nested: object) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(nested) if isinstance(leaf, Tensor))

"""The base class of the packed and the interleaved runner."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch

from tabby_backends.common.positions import Grid, Positions
from tabby_backends.transformers.states import dump_state, load_state
from tabby_backends.transformers.vision import Vision, bytes_in
from tabby_core.api import IMAGE_TYPES, Attachment, Media
from tabby_core.stepping.runner import Feed, Runner
from tabby_core.stepping.settings import Sizes

Memory = TypeVar("Memory")

LOGIT_ROWS = 32  # the `max_logit_rows` of a runner that speculates


class TorchRunner(Runner, Generic[Memory]):
    """Holds a model, and a `Memory` for each slot in use."""

    def __init__(self, model: Any, sizes: Sizes) -> None:
        self.model = model
        self.sizes = sizes
        self.slots: dict[int, Memory] = {}
        self.vocab_size = model.config.get_text_config().vocab_size
        self.torch_device = model.device
        self.device = model.device.type
        self._vision: Vision | None = None
        self._positions = Positions()

    def use_vision(self, vision: Vision) -> None:
        self._vision, self.media_types = vision, IMAGE_TYPES

    def media_ids(self, attachment: Attachment) -> list[int]:
        assert self._vision
        return self._vision.ids(attachment)

    def prepare_media(self, media: Media) -> bool:
        return self._vision is None or self._vision.encoder.work_on(media)

    def inputs(self, feeds: Sequence[Feed]) -> dict[str, Any]:
        """Return the model's inputs for the feeds laid end to end, as a batch of one row."""
        if feeds[0].media:
            return self._image_inputs(*feeds)
        tokens: list[int] = []
        positions: list[int] = []
        for feed in feeds:
            start = self._positions.of(feed.slot, feed.position)
            tokens.extend(feed.tokens)
            positions.extend(range(start, start + len(feed.tokens)))
        both = torch.tensor([[tokens], [positions]], device=self.torch_device)  # one copy to the device
        return {"input_ids": both[0], "position_ids": both[1]}

    def truncate(self, slot: int, length: int) -> None:
        self._positions.copy(slot, slot, length)
        if length == 0:
            self.slots.pop(slot, None)

    def copy(self, source: int, target: int, length: int) -> None:
        self._positions.copy(source, target, length)

    def state_size(self, slot: int) -> int:
        memory: Any = self.slots[slot]
        return bytes_in([vars(layer) for layer in getattr(memory, "layers", memory)])

    def dump(self, slot: int, memory: object) -> bytes:
        """Return the bytes for `save`, given the slot's memory as plain data and tensors."""
        return dump_state((self._positions.grids[slot], memory))

    def load(self, slot: int, state: bytes) -> Any:
        """Undo `dump`: restore the positions of the slot's images, and return its memory."""
        grids, memory = load_state(state, self.torch_device)
        self._positions.grids[slot] = list(map(Grid._make, grids))
        return memory

    def close(self) -> None:
        if self._vision:
            self._vision.encoder.close()
        model, self.model = self.model, None
        self._vision = None
        self.slots.clear()
        if model is not None:
            free_model(model)

    def _image_inputs(self, feed: Feed) -> dict[str, Any]:
        """Return the model's inputs for an image's feed, and note the positions that the image saves."""
        assert self._vision
        image = self._vision.encoded(feed.media[0])
        self._positions.add_image(feed.slot, feed.position, len(feed.tokens), image.span)
        return image.inputs(feed.position, self._positions.of(feed.slot, feed.position), self.torch_device)


def free_model(model: Any) -> None:
    """Free a model's tensors at once. A garbage collection would free them too, but would stall every stream."""
    device = model.device
    # A model can be part of a reference cycle, so each module is emptied of its weights and its submodules.
    for module in list(model.modules()):
        vars(module).clear()
    if device.type == "mps":
        torch.mps.empty_cache()
    torch.cuda.empty_cache()

"""The base class of the packed and the interleaved runner."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch

from tabby_core.stepping.runner import Feed, Runner
from tabby_core.stepping.settings import Sizes

Memory = TypeVar("Memory")

LOGIT_ROWS = 32  # the `max_logit_rows` of a runner that speculates


class TorchRunner(Runner, Generic[Memory]):
    """Holds a model, and a `Memory` for each slot in use. `build_runner` makes it on the thread that computes."""

    def __init__(self, model: Any, sizes: Sizes) -> None:
        self.model = model
        self.sizes = sizes
        self.slots: dict[int, Memory] = {}
        self.vocab_size = model.config.get_text_config().vocab_size
        self.torch_device = model.device
        self.device = model.device.type

    def inputs(self, feeds: Sequence[Feed]) -> dict[str, torch.Tensor]:
        """Return the model's inputs for the feeds laid end to end, as a batch of one row."""
        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [feed.position + offset for feed in feeds for offset in range(len(feed.tokens))]
        both = torch.tensor([[tokens], [positions]], device=self.torch_device)
        return {"input_ids": both[0], "position_ids": both[1]}

    def close(self) -> None:
        """Free the tensors at once. A garbage collection would free them too, but would stall every stream."""
        model, self.model = self.model, None
        # A model can be part of a reference cycle, so each module is emptied of its weights and its submodules.
        for module in [] if model is None else list(model.modules()):
            vars(module).clear()
        self.slots.clear()
        if self.device == "mps":
            torch.mps.empty_cache()
        torch.cuda.empty_cache()

"""What `EmbeddingEngine` needs of a model that embeds or ranks: a forward pass over a batch of inputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tabby_backends.common.embedding.inputs import Input, InputBuilder, Item, Pair

Rows = NDArray[np.float32]


class BatchLimits(Struct, frozen=True):
    """How much one forward pass may hold. An input that is longer than `tokens` gets a pass to itself."""

    tokens: int  # including the padding
    inputs: int
    pads: bool  # whether every input costs as much as the longest


class Description(Struct, frozen=True):
    """What the engine knows of its model, which may be in another process."""

    device: str
    limits: BatchLimits
    context_length: int
    prompt_names: frozenset[str]


class EmbeddingModel(ABC):
    """An embedding model or a reranker. A backend subclasses it, and one thread makes it and calls it."""

    device: str
    limits: BatchLimits
    inputs: InputBuilder

    @abstractmethod
    def forward(self, items: Sequence[Item]) -> Rows:
        """Return one row for each item: its finished vector, or its score alone."""

    @abstractmethod
    def close(self) -> None:
        """Free the model."""

    def warm_up(self, *, ranks: bool) -> None:
        """Run a first input, so that a model that cannot run fails at load and not at the first request."""
        self.forward(self.prepare([Pair("a", "b") if ranks else "a"], prompt_name=""))

    def describe(self) -> Description:
        return Description(self.device, self.limits, self.inputs.length, self.inputs.prompt_names)

    def prepare(self, inputs: Sequence[Input], prompt_name: str) -> list[Item]:
        return [self.inputs.build(given, prompt_name) for given in inputs]

    def prepare_each(self, slices: Sequence[tuple[Sequence[Input], str]]) -> list[list[Item]]:
        """Prepare the inputs of several requests, each with its prompt's name, in one call to the model's process."""
        return [self.prepare(inputs, prompt_name) for inputs, prompt_name in slices]

"""The types for models that embed texts or rank documents, and the rule that recognises such a model's folder."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeVar

from msgspec import Struct

from tabby_core.api.models import ModelSource

Task = Literal["generate", "embed", "rank"]

T = TypeVar("T")


class CountedList(list[T]):
    """A result of `Engine.embed` or `Engine.rank` that also says how many tokens the model read, and what it left out.

    `truncated` has the index of each input or document that was too long and lost its end. The core works out what an
    engine does not say, with the model's tokenizer.
    """

    def __init__(self, items: Iterable[T], prompt_tokens: int, truncated: Iterable[int] | None = None) -> None:
        super().__init__(items)
        self.prompt_tokens = prompt_tokens
        self.truncated = None if truncated is None else tuple(sorted(truncated))


class Embeddings(Struct, frozen=True):
    """The result of `Services.embed`. Refuse a result with `truncated` inputs, or tell your client of them."""

    model: str
    vectors: Sequence[Sequence[float]]  # one for each input, in order
    prompt_tokens: int
    truncated: tuple[int, ...] = ()  # the indexes of the inputs of which the model read only the start
    context_length: int | None = None  # the most tokens that it reads of one input

    def unit_vectors(self, dimensions: int | None = None) -> Iterator[list[float]]:
        """Yield each vector, cut to `dimensions` and then scaled to a length of 1."""
        for vector in self.vectors:
            kept = vector[:dimensions]
            length = math.hypot(*kept) or 1
            yield [float(number) / length for number in kept]


class Ranking(Struct, frozen=True):
    """The result of `Services.rank`. Refuse a result with `truncated` documents, or tell your client of them."""

    model: str
    scores: Sequence[float]  # one for each document, in order; higher is more relevant
    prompt_tokens: int
    truncated: tuple[int, ...] = ()  # the indexes of the documents that did not fit whole beside the whole query
    context_length: int | None = None  # the most tokens that the model reads of a query and a document together


def task_of_folder(source: ModelSource) -> Task:
    """Return what a model in Hugging Face's layout is for, judging by its files and its architecture."""
    architecture = str(next(iter(source.config.get("architectures") or ()), ""))
    if architecture.endswith("ForSequenceClassification"):
        return "rank"
    if "modules.json" in source.files:  # sentence-transformers lists its pooling steps there
        return "embed"
    if "LMHead" in architecture or "auto_map" in source.config or "generation_config.json" in source.files:
        return "generate"
    return "embed" if architecture.endswith(("Model", "ForMaskedLM")) else "generate"

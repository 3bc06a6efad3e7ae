"""The interfaces with which a plugin separates a model's reasoning from its answer."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar, Literal, Self

from msgspec import Struct

# Where a reply starts: inside the reasoning ("open"), in the answer ("closed"), or at a point where the model may still
# begin to reason ("undecided").
Start = Literal["open", "closed", "undecided"]
Piece = tuple[Literal["reasoning", "content", "markup"], str]


class ModelText(Struct, frozen=True, kw_only=True):
    """The evidence from which `ReasoningExtractor.detect` recognises a model. The core collects it."""

    template: str = ""  # the chat template's source, followed by sample prompts that it rendered
    added_tokens: Collection[str] = ()
    architecture: str = ""
    likely_tags: tuple[tuple[str, str], ...] = ()  # the tool formats' reasoning tags, the detected format's first


class Splitter(ABC):
    """Splits the text outside tool calls into reasoning, content and markup, as one reply streams.

    Joined in order, the pieces must equal the input, however that was cut into chunks. `ReasoningExtractor.splitter`
    makes it. It may run on the event loop, a worker or the engine's thread, so it must not block.
    """

    in_reasoning: bool = False  # whether the text so far ends inside the reasoning; `feed` keeps it up to date

    @abstractmethod
    def feed(self, text: str) -> list[Piece]:
        """Return the pieces of the next text. Hold back only what is still ambiguous, such as the start of a tag."""

    @abstractmethod
    def flush(self) -> list[Piece]:
        """Return the text that was held back. The core calls this when a tool call begins or the output ends."""


class ReasoningExtractor(ABC):
    """One way in which models mark their reasoning, such as `<think>` and `</think>`.

    A plugin subclasses it and returns an instance from `tabby_reasoning_extractors`. All requests and threads share
    that instance, so the state of a reply belongs in its `Splitter`.
    """

    name: ClassVar[str]
    opener: str = ""  # the text with which the model begins to reason; grammars need it to allow reasoning
    closer: str  # the text that ends reasoning; the server writes it itself when the reasoning budget is spent

    @abstractmethod
    def detect(self, model: ModelText) -> bool:
        """Return whether the model reasons in this way. It is not called if the operator named this extractor."""

    def for_model(self, model: ModelText) -> Self:
        """Return the extractor to use for one model. Override this if models differ in their markers."""
        return self

    @abstractmethod
    def start(self, prompt: str) -> Start:
        """Return where the reply to this rendered prompt starts."""

    @abstractmethod
    def splitter(self, start: Start) -> Splitter:
        """Return a new splitter for one reply."""

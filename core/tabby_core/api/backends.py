"""A backend loads a model into an engine, which turns jobs into tokens. Neither knows of chat or tools."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, Literal, Protocol, TypeVar

from msgspec import Meta, Struct

from tabby_core.api.models import ModelFacts, ModelSource, Tokenizer
from tabby_core.api.output import Output
from tabby_core.api.requests import Constraint
from tabby_core.api.sampling import Sampling

Progress = Callable[[int, int], None]  # steps done, steps in all


class Controller(Protocol):
    """Decides between steps which tokens may come next. The engine calls it on its own thread.

    Obeying `mask` and reporting to `accept` is enough for every guarantee. Any method may raise `ApiError`, which
    must end that job alone.
    """

    def mask(self) -> bytes | None:
        """Allowed ids, or None for all. Id `i` is bit `i % 8` of byte `i // 8`; ids past the end are banned."""

    def forced(self) -> list[int]:
        """Tokens that must come next, which the engine may `accept` without sampling. The last may be a stop token."""

    def accept(self, token_id: int) -> None:
        """Take note of the next token, sampled or forced."""

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens."""


class Job(Struct, frozen=True, kw_only=True):
    """One sequence to generate. Where the context length is known, prompt and `max_tokens` fit it."""

    prompt: list[int] | str  # text only if the model has no tokenizer
    max_tokens: int | None  # None only if the context length or the prompt's is unknown
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report beside each token
    controller: Controller | None = None

    # For an engine that takes no controller and answers in text:
    constraint: Constraint | None = None  # of a kind that it lists, and binding from the first token
    keep_tokens: tuple[str, ...] | None = None  # special tokens that must show; None hides them all
    grammar: str | None = (
        None  # of the whole output, in the engine's `grammar_syntax`; the server checks the output too
    )
    conversation_key: str | None = (
        None  # equal for the jobs of one conversation, so that a router can keep them together
    )


class Engine(ABC):
    """A loaded model. It never blocks the event loop, and fails one job without failing its neighbours."""

    context_length: int | None = None
    vocab_size: int | None = None  # how many logits there are, if that differs from the tokenizer's size
    max_batch_size: int = 1  # jobs past this many count as waiting
    device: str = "cpu"  # "cpu", "cuda", "remote" or the like
    samplers: frozenset[str] = frozenset()  # the fields of `Sampling` that it honours
    takes_controller: bool = False
    gives_logprobs: bool = False
    constraints: frozenset[str] = frozenset()  # the kinds of `Constraint` that it enforces by itself
    grammar_syntax: Literal["gbnf", "lark"] | None = None  # of `Job.grammar`, if it takes one; Lark is llguidance's

    @abstractmethod
    async def submit(self, job: Job, output: Output) -> None:
        """Start a job, and return once it is accepted. An `ApiError` raised here becomes the HTTP status."""

    def fault(self) -> str | None:
        """Why jobs cannot be served now, if they cannot. `/health` reports it."""
        return None

    @abstractmethod
    async def close(self) -> None:
        """Fail the jobs that are left, and free the model's memory."""


class BackendSettings(Struct, frozen=True, kw_only=True):
    """A backend's keys in a model's config. Subclass it to declare more, each with a default."""

    max_seq_len: Annotated[int, Meta(ge=1)] | None = None


SettingsT = TypeVar("SettingsT", bound=BackendSettings)


class Backend(ABC, Generic[SettingsT]):
    """Makes engines. Its module imports nothing heavy: libraries load in `load`."""

    name: ClassVar[str]
    settings: ClassVar[type[Any]] = BackendSettings
    sections: ClassVar[tuple[str, ...]] = ()  # top-level config sections that also hold its keys
    folder_keys: ClassVar[frozenset[str]] = frozenset()  # its keys that a downloaded tabby_config.yml may set
    load_keys: ClassVar[frozenset[str]] = frozenset()  # more that an admin's request may set; text only to a bare name

    def unavailable(self) -> str | None:
        """Why it cannot run on this machine, with the command that mends it."""
        return None

    @abstractmethod
    def score(self, source: ModelSource, settings: SettingsT) -> int:
        """How well it suits a model, from 0 (cannot load it) to 100. The best available backend is chosen."""

    def weights(self, source: ModelSource) -> list[str]:
        """Which of `source.files` to download from the hub."""
        return []

    def read_facts(self, source: ModelSource) -> ModelFacts | None:
        """Read a model that keeps its facts elsewhere than in Hugging Face's JSON files."""
        return None

    def read_tokenizer(self, source: ModelSource) -> Tokenizer | None:
        """Read a tokenizer that is kept elsewhere than in tokenizer.json."""
        return None

    @abstractmethod
    def load(self, source: ModelSource, facts: ModelFacts, settings: SettingsT, progress: Progress) -> Engine:
        """Load the model, on a worker thread. Raise `SetupError` for what the operator can fix."""

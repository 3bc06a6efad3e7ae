"""What the server does for the plugins that add routes and commands."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from msgspec import Struct

from tabby_core.api.backends import Progress
from tabby_core.api.events import Event, Reply, Usage
from tabby_core.api.models import AddedToken
from tabby_core.api.requests import GenerationRequest, JsonObject, RawPrompt, Tool
from tabby_core.api.search import SearchProvider

SectionT = TypeVar("SectionT", bound=Struct)


class Config(Protocol):
    @property
    def data_dir(self) -> Path:
        """Where to keep data. It may not exist yet."""

    def section(self, declared: type[SectionT]) -> SectionT:
        """The operator's values for a section that `tabby_config_sections` declared."""


class ModelInfo(Struct, frozen=True, kw_only=True):
    """A loaded model."""

    name: str
    folder: Path
    backend: str
    device: str
    context_length: int | None
    max_batch_size: int
    has_tokenizer: bool
    added_tokens: Mapping[str, AddedToken]
    tool_format: str | None
    reasoning: tuple[str, str] | None
    evidence: tuple[str, ...]  # why this format and these tags
    template_name: str | None  # None for the model's own
    template: str | None
    settings: JsonObject  # its config keys in force, without those of secrets and addresses
    running: int
    waiting: int


class Prompt(Struct, frozen=True):
    """Exactly what the model is given."""

    text: str
    token_ids: list[int] | None  # None without a tokenizer


class Generation(Protocol):
    """One running sequence. It stops when closed, or when its HTTP request or else the task that started it ends."""

    @property
    def model(self) -> str: ...

    @property
    def prompt(self) -> Prompt: ...

    def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Yield the events of each step, to be sent in one write. Raises only `ApiError`."""

    async def collect(self) -> Reply: ...

    def close(self) -> None: ...


class FinishedRequest(Struct, frozen=True, kw_only=True):
    model: str
    tool_format: str | None
    outcome: Literal["stop", "length", "tool_calls", "cancelled", "error"]
    usage: Usage
    seconds: float
    seconds_to_first_token: float | None
    calls: int  # complete ones
    malformed_calls: int


class Models(Protocol):
    """The set of models. An empty name means the first, and with one model any name reaches it."""

    @property
    def starting(self) -> bool:
        """Whether the start-up models are still loading."""

    def loaded(self) -> list[ModelInfo]: ...

    def served(self) -> dict[str, int | None]:
        """Return each name that a request may ask for, with the model's context length if that is known."""

    def available(self) -> list[str]:
        """Names that `load` takes: those in the config and in `model_dir`."""

    async def get(self, name: str = "") -> ModelInfo:
        """The model that a request of this name reaches, loaded on demand where the config allows."""

    async def load(self, name: str, settings: JsonObject | None = None, progress: Progress | None = None) -> ModelInfo:
        """Load an available model. `settings` may hold `folder_keys` and `load_keys`; others are ignored."""

    async def unload(self, name: str = "") -> None:
        """Unload a model once its running requests have ended."""

    def templates(self) -> list[str]: ...

    async def switch_template(self, template: str | None, name: str = "") -> None:
        """Give a model one of `templates`, or with None its own."""

    def presets(self) -> list[str]:
        """Names of the sampler presets."""

    def preset(self, name: str = "") -> tuple[str | None, JsonObject]:
        """The name and the overrides of a model's sampler preset."""

    def switch_preset(self, preset: str | JsonObject | None, name: str = "") -> None:
        """Give a model one of `presets`, overrides in a preset's shape, or none."""


class Services(Protocol):
    """Every method raises `ApiError` for a request that cannot be served."""

    @property
    def config(self) -> Config: ...

    @property
    def models(self) -> Models: ...

    @property
    def search_providers(self) -> Sequence[SearchProvider]:
        """Those that are enabled and available."""

    async def generate(self, request: GenerationRequest) -> Generation:
        """Start generating. All that can be refused is refused here, before a stream starts."""

    async def generate_many(self, requests: Sequence[GenerationRequest], count: int = 1) -> list[Generation]:
        """Start `count` generations for each request, which share the work of preparing its prompt.

        The result lists those of the first request first. `limits.max_choices` bounds how many there may be in all.
        """

    async def prompt(self, request: GenerationRequest) -> Prompt:
        """The prompt that `generate` would use, whether or not it fits."""

    async def tokenize(self, prompt: RawPrompt, model: str = "") -> list[int]: ...

    async def detokenize(self, token_ids: Sequence[int], model: str = "", *, special_tokens: bool = True) -> str: ...

    async def parse(self, output: str, tools: Sequence[Tool], model: str = "") -> list[Event]:
        """Parse text as this model's output, with `Trace` events."""

    def subscribe(self, listener: Callable[[FinishedRequest], None]) -> None:
        """Hear of every generation that ends. The listener runs on the event loop."""

"""The interfaces, all implemented by the core, with which a plugin generates, manages models and reads the config."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from msgspec import Struct

from tabby_core.api.backends import Progress
from tabby_core.api.diagnosis import Diagnosis, Fault, Mark
from tabby_core.api.embeddings import Embeddings, Ranking, Task
from tabby_core.api.events import Event, Prompt, Reply, Usage
from tabby_core.api.models import Adapter, AddedToken
from tabby_core.api.requests import GenerationRequest, JsonObject, RawPrompt, Tool
from tabby_core.api.search import SearchProvider

SectionT = TypeVar("SectionT", bound=Struct)


class Config(Protocol):
    """The operator's configuration, as far as a plugin may read it. The core makes it at start-up."""

    @property
    def data_dir(self) -> Path:
        """The folder in which to keep data. It may not exist yet."""

    @property
    def model_dir(self) -> Path:
        """The folder in which models are looked up by name."""

    @property
    def lora_dir(self) -> Path:
        """The folder in which LoRA adapters are looked up by name."""

    @property
    def api_servers(self) -> frozenset[str]:
        """The names in `network.api_servers`, in lower case. They turn on protocols that are off by default."""

    def section(self, declared: type[SectionT]) -> SectionT:
        """Return the operator's values for a section that the plugin declared in `tabby_config_sections`."""


class ModelInfo(Struct, frozen=True, kw_only=True):
    """A description of one model, at the moment when `Models` returned it."""

    name: str
    folder: Path
    backend: str
    device: str  # such as "cpu", "cuda" or "remote"
    context_length: int | None
    max_batch_size: int
    has_tokenizer: bool
    added_tokens: Mapping[str, AddedToken]
    tool_format: str | None
    reasoning: tuple[str, str] | None  # the tags that open and close its reasoning
    evidence: tuple[str, ...]  # the reasons why this tool format and these tags were chosen
    template_name: str | None  # None if the model uses its own chat template
    template: str | None  # the source of the chat template in use
    settings: JsonObject  # the config keys that apply to it, except those that hold secrets or addresses
    running: int  # how many generations are in the engine's batch
    waiting: int  # how many more are queued
    loaded: bool = True  # only `Models.describe` and `describe_all` give a model that is not loaded
    # Any of "generate", "embed", "rank", "tools", "reasoning" and "vision", and what request filters add.
    capabilities: frozenset[str] = frozenset({"generate"})
    architecture: str = ""
    weight_files: tuple[str, ...] = ()  # relative to `folder`; those of a hub model may not be downloaded yet
    adapters: tuple[Adapter, ...] = ()
    prompt_names: frozenset[str] = frozenset()  # the prefixes that `Services.embed` can put before its inputs
    seconds_until_unload: float | None = None  # if it stays idle; None if the server keeps it loaded
    process_id: int | None = None  # of the child process that runs it, if one does
    configured_names: tuple[str, ...] = ()  # its `model_name` and its aliases, as the operator has written them
    cache_use: tuple[int, int] | None = None  # as `Engine.cache_use` gives it
    heals_tokens: bool = False  # whether `RawPrompt.ends_at_cursor` has an effect; a guess until it is loaded
    preset_name: str | None = None  # of its sampler preset
    preset_overrides: JsonObject = {}  # the values that the preset sets


class Generation(Protocol):
    """One reply that is being generated. `Services.generate` starts it. Use it only on the event loop.

    Either iterate over it or call `collect`. It stops when it is closed, or when its HTTP request ends. Outside an HTTP
    request, it stops when the task that started it ends. Reading a closed generation raises `ApiError`.
    """

    @property
    def model(self) -> str:
        """The name of the model that generates it."""

    @property
    def model_info(self) -> ModelInfo:
        """The description of that model, which a request filter may have chosen in place of the one asked for."""

    @property
    def seconds_loading(self) -> float:
        """How long its HTTP request waited for the model to load."""

    @property
    def prompt(self) -> Prompt: ...

    @property
    def usage(self) -> Usage:
        """The token counts so far. A reader that closes the generation before its `Finish` gets them here."""

    def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Yield the events in batches, each of which should go to the client in one write. Raise only `ApiError`."""

    async def collect(self) -> Reply:
        """Read the generation to its end, and return the whole reply."""

    def close(self) -> None:
        """Stop generating, and free the engine for other requests."""


class FinishedRequest(Struct, frozen=True, kw_only=True):
    """The statistics of a generation, embedding or ranking that has ended, for `Services.subscribe`."""

    model: str
    tool_format: str | None
    outcome: Literal["stop", "length", "tool_calls", "cancelled", "error"]
    usage: Usage
    seconds: float
    seconds_to_first_token: float | None
    calls: int  # how many complete tool calls the reply had
    malformed_calls: int
    task: Task = "generate"
    request_id: str = ""  # the x-request-id of the HTTP request that led to it
    key_name: str = ""  # the name of that request's key
    seconds_waiting: float = 0  # how long it stood in the model's queue
    seconds_loading: float = 0  # how long it waited for the model to load
    tries: int = 1  # how often the model wrote the reply
    masked_calls: int = 0  # how many of its calls have a value that the schema's mask chose


class Models(Protocol):
    """Lists, loads and configures the server's models. It is `Services.models`, and is used on the event loop.

    An empty `name` means the first model. On a server with only one model, any name means that model.
    """

    @property
    def starting(self) -> bool:
        """Whether the models that load at start-up are still loading."""

    def loaded(self) -> list[ModelInfo]: ...

    def served(self) -> dict[str, int | None]:
        """Return each name that a request may ask for, with the model's context length if that is known."""

    def resolve(self, name: str) -> str | None:
        """Return the name of the model whose name, alias or glob this is, or None. No other name falls to a default."""

    async def describe(self, name: str = "", task: Task | None = None) -> ModelInfo:
        """Return the model that this name reaches. Unlike `get`, this neither loads it nor keeps it loaded.

        With a `task`, an empty name means the first model that has it, and a model that lacks it is an error.
        """

    async def describe_all(self) -> list[ModelInfo]:
        """Return what `describe` gives for each model that a request can reach, loaded or not."""

    def available(self, task: Task = "generate") -> list[str]:
        """Return the names that `load` accepts: those in the config and those in `model_dir`.

        For another task than "generate", they are those that `load_embedding_model` accepts.
        """

    async def get(self, name: str = "", task: Task | None = None) -> ModelInfo:
        """Do as `describe`, but load the model first. No request filter runs, so do not call this before `generate`."""

    async def load(self, name: str, settings: JsonObject | None = None, progress: Progress | None = None) -> ModelInfo:
        """Load one of the `available` models.

        `settings` may hold the keys in a backend's `folder_keys` and `load_keys`; one that only config.yml may set is a
        400, and unknown ones are ignored. `progress` is called on a worker thread.
        """

    async def load_embedding_model(self, name: str, device: str | None = None) -> ModelInfo:
        """Load a model from `embedding_model_dir` beside the others. It replaces the last one loaded this way."""

    def adapters(self, name: str = "") -> list[str]:
        """Return the names that `switch_adapters` accepts for a model, which are those in its `lora_dir`."""

    async def switch_adapters(self, adapters: Mapping[str, float], name: str = "") -> ModelInfo:
        """Load a model again with exactly these LoRA adapters, each a name in `lora_dir` with its scaling.

        Running requests finish first, and new ones wait. If the load fails, the model gets its former adapters back.
        """

    async def unload(self, name: str = "", *, may_return: bool = False) -> None:
        """Unload a model once its running requests have ended. With `may_return`, the next request loads it again."""

    async def download(
        self,
        repository: str,
        parent: Path,
        *,
        folder_name: str = "",
        revision: str | None = None,
        token: str | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        chunk_bytes: int = 0,
    ) -> Path:
        """Copy a repository of the Hugging Face hub into a new folder in `parent`, and return that folder.

        The folder is named after the repository, unless `folder_name` is given, and must not exist yet. `include` and
        `exclude` are patterns for the files' names. `chunk_bytes` is the most to hold in memory; 0 means the default.
        After a failure or a cancellation, the same call continues the download.
        """

    def templates(self) -> list[str]:
        """Return the names of the chat templates that `switch_template` accepts."""

    async def switch_template(self, template: str | None, name: str = "") -> None:
        """Make a model use one of `templates`. None restores its own template."""

    def presets(self) -> list[str]:
        """Return the names of the sampler presets."""

    def preset(self, name: str = "") -> tuple[str | None, JsonObject]:
        """Return the name of a loaded model's sampler preset, and the values that the preset sets."""

    def switch_preset(self, preset: str | JsonObject | None, name: str = "") -> None:
        """Set a loaded model's sampler preset: a name from `presets`, an object in a preset's shape, or None."""


class Services(Protocol):
    """The server's functions, for use on the event loop. Each raises `ApiError` for a request that it cannot serve."""

    @property
    def config(self) -> Config: ...

    @property
    def models(self) -> Models: ...

    @property
    def search_providers(self) -> Sequence[SearchProvider]:
        """The search providers that are enabled and can run on this machine."""

    async def generate(self, request: GenerationRequest) -> Generation:
        """Start a generation. An invalid request is refused here, while the route can still send an error status."""

    async def generate_many(self, requests: Sequence[GenerationRequest], count: int = 1) -> list[Generation]:
        """Start `count` generations for each request, which share the work of preparing its prompt.

        The result lists those of the first request first. `limits.max_choices` bounds how many there may be in all.
        """

    async def embed(self, inputs: Sequence[list[int] | str], model: str = "", *, prompt_name: str = "") -> Embeddings:
        """Return a vector for each text or list of token ids. An empty `model` means the first that can embed.

        `prompt_name` is one of `ModelInfo.prompt_names`. Without it, the model's default prefix is used, if it has one.
        An input that is too long loses its end, and the result's `truncated` lists it.
        """

    async def rank(self, query: str, documents: Sequence[str], model: str = "") -> Ranking:
        """Return each document's relevance to the query. An empty `model` means the first that can rank."""

    async def prompt(self, request: GenerationRequest) -> Prompt:
        """Return the prompt that `generate` would use, even if it is too long for the model's context."""

    async def tokenize(self, prompt: RawPrompt, model: str = "") -> list[int]: ...

    async def detokenize(self, token_ids: Sequence[int], model: str = "", *, special_tokens: bool = True) -> str: ...

    async def token_bytes(self, token_ids: Sequence[int], model: str = "") -> list[bytes]:
        """Return the bytes of each token, which may be only part of a character."""

    async def parse(self, output: str, tools: Sequence[Tool], model: str = "") -> list[Event]:
        """Return the events, including `Trace` events, of a raw output whose request is unknown.

        Whether it starts inside the reasoning is guessed from the text. If you have the request, use `diagnose`.
        """

    async def diagnose(self, output: str, request: GenerationRequest, *, cut_off: bool = False) -> Diagnosis:
        """Read a raw output as `generate` would read it in reply to this conversation, and say what is wrong with it.

        Nothing is generated, and the request's `stop` is not applied. Set `cut_off` if the output was ended from
        outside, such as by the token limit.
        """

    async def mark_prompt(self, prompt: Prompt, model: str = "") -> list[Mark]:
        """Return the control tokens and markers in a prompt's text. One that is encoded as plain text is left out."""

    async def check_tools(self, tools: Sequence[Tool]) -> list[Fault]:
        """Return the mistakes in the tools' names and schemas. Each path begins with a tool's index."""

    def subscribe(self, listener: Callable[[FinishedRequest], None]) -> None:
        """Call `listener` on the event loop each time a generation, an embedding or a ranking ends."""

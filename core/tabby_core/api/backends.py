"""The interfaces that a backend plugin implements.

A `Backend` loads a model and returns an `Engine`, which turns each `Job` into tokens. Neither knows about chat messages
or tools: the server renders the prompt before it submits a job, and parses the tokens afterwards.
"""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, Protocol, TypeVar

from msgspec import Meta, Struct

from tabby_core.api.drafts import Drafter
from tabby_core.api.embeddings import Task
from tabby_core.api.errors import ApiError
from tabby_core.api.media import Attachment, Media
from tabby_core.api.models import ModelFacts, ModelSource, Tokenizer
from tabby_core.api.output import Output
from tabby_core.api.requests import Constraint
from tabby_core.api.sampling import Sampling

Progress = Callable[[int, int], None]  # A load calls it with the steps that are done and the steps in all.


class Controller(Protocol):
    """Decides, between the steps of one job, which tokens may come next.

    The server makes one for each job that needs it, and the engine calls it on the engine's own thread. An engine that
    obeys `mask` and reports every token to `accept` keeps all of the server's guarantees. Any method may raise
    `ApiError`, which must end that job and no other.
    """

    def mask(self) -> bytes | None:
        """Return the allowed ids as bits, or None if all are allowed.

        Id `i` is bit `i % 8` of byte `i // 8`. Ids past the end of the bytes are banned.
        """

    def forced(self) -> list[int]:
        """Return the tokens that must come next, to `accept` without sampling. The last may be a stop token."""

    def accept(self, token_id: int) -> None:
        """Record the next token, whether it was sampled or forced."""

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens."""


class Job(Struct, frozen=True, kw_only=True):
    """One sequence to generate. If the context length is known, the prompt and `max_tokens` fit within it."""

    prompt: list[int] | str  # text only if the model has no tokenizer
    max_tokens: int | None  # None only if the length of the context or of the prompt is unknown
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report beside each token
    controller: Controller | None = None
    token_bytes: Sequence[bytes] = ()  # with `banned_strings`, the bytes that each token id adds to the reply
    # A job may reuse only the cached work of jobs with the same scope, which follows from the API key and `cache_salt`.
    # Otherwise `cached_tokens` or the time would show whether it had guessed another user's prompt.
    cache_scope: str = ""

    # The preamble is the start of a prompt that has only the instructions and the tools, and none of the conversation.
    preamble_length: int = 0  # in tokens; 0 if it is short or unknown
    # For an engine that has `takes_turn_edges`: about where in the prompt the user's last message starts and ends.
    turn_edges: tuple[int, ...] = ()

    # For an engine that has `takes_turns`. The jobs of one API key have the same caller.
    caller: str = ""
    on_start: Callable[[], None] | None = None  # call it, on any thread, when the job leaves the engine's queue

    # The next four fields are for an engine that takes no controller and answers in text.
    # A constraint is of a kind that `Engine.constraints` lists, and applies from the first token.
    constraint: Constraint | None = None
    # These special tokens must appear in the text. None hides all special tokens.
    keep_tokens: tuple[str, ...] | None = None
    # A grammar describes the whole output, in `Engine.grammar_syntax`. The server checks the output too.
    grammar: str | None = None
    # The jobs of one conversation have the same key, so that a router can send them to the same worker.
    conversation_key: str | None = None

    # For an engine that has `takes_drafter`. It is None if the operator has turned speculation off.
    drafter: Drafter | None = None

    # The images in the prompt, in order, for an engine that has `media_types`. Some text always follows the last.
    media: tuple[Media, ...] = ()


class Engine(ABC):
    """A loaded model, which generates the tokens of jobs.

    `Backend.load` makes it on a worker thread, and the server then calls it on the event loop, which it must never
    block. When one job fails, the other jobs must go on.
    """

    context_length: int | None = None
    vocab_size: int | None = None  # how many logits there are, if that differs from the tokenizer's size
    max_batch_size: int = 1  # jobs past this many count as waiting
    # The core makes API keys take turns, by holding back the jobs that would only wait in the engine. It does that best
    # if `has_fixed_batch` says that the engine runs exactly `max_batch_size` jobs at once. An engine that has
    # `takes_turns` gets all jobs at once, and orders its own queue by `Job.caller`.
    has_fixed_batch: bool = False
    takes_turns: bool = False
    process_id: int | None = None  # of the child process that runs the model, if one does
    device: str = "cpu"  # "cpu", "cuda", "remote" or the like
    samplers: frozenset[str] = frozenset()  # the fields of `Sampling` that it honours
    takes_controller: bool = False
    takes_drafter: bool = False  # whether it verifies the drafts of `Job.drafter`
    takes_turn_edges: bool = False  # whether it keeps checkpoints at `Job.turn_edges`, as it cannot rewind
    gives_logprobs: bool = False
    constraints: frozenset[str] = frozenset()  # the kinds of `Constraint` that it enforces by itself
    grammar_syntax: Literal["gbnf", "lark"] | None = None  # of `Job.grammar`, if it takes one; Lark is llguidance's
    media_types: frozenset[str] = frozenset()  # the attachments that it can read, usually `IMAGE_TYPES`
    why_no_vision: str = ""  # if `media_types` is empty, a client who sends an image is told this
    tasks: frozenset[str] = frozenset({"generate"})  # it may hold "embed" and "rank", for the methods of those names
    prompt_names: frozenset[str] = frozenset()  # the model's own prefixes for `embed`, such as "query"

    async def submit(self, job: Job, output: Output) -> None:
        """Start a job, and return once it is accepted. An `ApiError` raised here becomes the HTTP status."""
        raise ApiError("this model cannot generate text", param="model")

    def keep_preambles(self, folder: Path, max_bytes: int) -> None:  # noqa: B027
        """Store the state after each `Job.preamble_length` in this folder, for later loads, if the engine can.

        The core calls this once, on the loading thread and before any job, unless the operator has turned that off.
        """

    def media_ids(self, attachment: Attachment) -> list[int]:
        """Return all the token ids that stand for an image in a prompt, including the model's markers around it.

        This runs on a worker thread and may block. The core remembers the result for each image.
        """
        raise ApiError("this model cannot read images", param=attachment.field or None, code="unsupported_content")

    async def embed(self, inputs: Sequence[list[int] | str], prompt_name: str = "") -> list[Sequence[float]]:
        """Return a vector for each text or list of token ids, with the model's own pooling and normalisation.

        `prompt_name` is passed only if a request names one of `prompt_names`, in place of the model's default prefix.
        """
        raise ApiError("this model gives no embeddings", param="model")

    async def rank(self, query: str, documents: Sequence[str]) -> list[float]:
        """Return how relevant each document is to the query, in the documents' order. Higher is better."""
        raise ApiError("this model cannot rank documents", param="model")

    def cache_use(self) -> tuple[int, int] | None:
        """Return how many tokens the key-value cache holds and how many it has room for, or None if that is unknown."""
        return None

    def fault(self) -> str | None:
        """Return the reason why the engine cannot serve jobs, or None if it can. `/health` reports the reason."""
        return None

    def recover(self) -> None:  # noqa: B027
        """Try to get going again. The core calls this, on the event loop, when the engine has stopped answering."""

    @abstractmethod
    async def close(self) -> None:
        """Fail the jobs that are left, and free the model's memory."""


class BackendSettings(Struct, frozen=True, kw_only=True):
    """A backend's keys in a model's config. Subclass it to declare more, each with a default."""

    max_seq_len: Annotated[int, Meta(ge=1)] | None = None
    vision: bool | Literal["auto"] = "auto"  # false saves the memory that vision takes
    task: Task | Literal["auto"] = "auto"


class Check(Struct, frozen=True):
    """The result of looking for one thing that a backend needs. `tabby-core doctor` prints it."""

    name: str  # what was looked for, such as "C++ compiler"
    passed: bool
    detail: str = ""  # what was found, or what is wrong
    fix: str = ""  # the command that supplies it, which is shown only if the check did not pass
    optional: bool = False  # whether the backend can run without it

    @classmethod
    def run(
        cls, name: str, command: Sequence[str], fix: str = "", *, optional: bool = False, timeout: float = 40.0
    ) -> "Check":
        """Run a program, and return a check that passes if the program succeeds within `timeout` seconds.

        The detail is the first line of the program's output, or after a failure the last line of its errors.
        """
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
            )
        except subprocess.TimeoutExpired:
            return cls(name, False, f"{command[0]} did not finish in {timeout:g} seconds", fix, optional)
        except OSError as error:
            return cls(name, False, f"{command[0]} cannot be run: {error.strerror}", fix, optional)
        if done.returncode == 0:
            first_line, _, _ = done.stdout.strip().partition("\n")
            return cls(name, True, first_line, fix, optional)
        _, _, last_line = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")
        return cls(name, False, last_line or f"{command[0]} ended with status {done.returncode}", fix, optional)


SettingsT = TypeVar("SettingsT", bound=BackendSettings)


class Backend(ABC, Generic[SettingsT]):
    """Recognises the models that one library can run, and loads them into engines.

    A plugin returns one instance from its `tabby_backends` hook, and the server may call it on any thread. Every
    command imports the plugin's module, so heavy libraries must be imported only in `load`.
    """

    name: ClassVar[str]
    settings: ClassVar[type[Any]] = BackendSettings
    sections: ClassVar[tuple[str, ...]] = ()  # top-level config sections that also hold its keys
    folder_keys: ClassVar[frozenset[str]] = frozenset()  # its keys that a downloaded tabby_config.yml may set
    # An admin's load request may also set these keys. A text value must then be a bare name, without a path.
    load_keys: ClassVar[frozenset[str]] = frozenset()
    # Set this if `read_facts` opens the weights, so that those of a hub model are downloaded before it is called.
    facts_need_weights: ClassVar[bool] = False
    takes_adapters: ClassVar[bool] = False  # whether `load` applies `ModelSource.adapters`

    def unavailable(self) -> str | None:
        """Return the reason why it cannot run on this machine, with the command that fixes it, or None if it can."""
        return None

    def checks(self) -> Iterable[Check]:
        """Look for each thing that the backend needs on this machine, for `tabby-core doctor`.

        It must not compile, download or change anything. Use `Check.run` for whatever could crash or hang, such as
        importing a native library. The default reports the result of `unavailable`.
        """
        reason = self.unavailable()
        return [Check("requirements", reason is None, reason or "nothing is missing")]

    @abstractmethod
    def score(self, source: ModelSource, settings: SettingsT) -> int:
        """Return how well it suits a model, from 0 (it cannot load it) to 100. The best available backend wins."""

    def weights(self, source: ModelSource) -> list[str]:
        """Return those of `source.files` that must be downloaded from the hub before `load`."""
        return []

    def variants(self, source: ModelSource) -> dict[str, str]:
        """Return the first file of each model that `ModelSource.variant` can choose, by that variant's name."""
        return {}

    def extra_files(self, source: ModelSource, settings: SettingsT) -> list[str]:
        """Return further `source.files` that `load` needs with these settings, such as a vision projector."""
        return []

    def task_of(self, source: ModelSource, settings: SettingsT) -> Task:
        """Return what the model is for, without loading it. The key `task` overrides the answer."""
        return "generate"

    def has_vision(self, source: ModelSource, settings: SettingsT) -> bool:
        """Return whether the model could read images, without loading it. The key `vision` overrides the answer."""
        return False

    def expected_context_length(self, facts: ModelFacts, settings: SettingsT) -> int | None:
        """Return the context length that `load` would choose, for the description of a model that is not loaded."""
        return settings.max_seq_len or facts.context_length

    def read_facts(self, source: ModelSource) -> ModelFacts | None:
        """Return the model's facts, or None to have the server read them from Hugging Face's JSON files."""
        return None

    def read_tokenizer(self, source: ModelSource) -> Tokenizer | None:
        """Return the model's tokenizer, or None to have the server read tokenizer.json."""
        return None

    @abstractmethod
    def load(self, source: ModelSource, facts: ModelFacts, settings: SettingsT, progress: Progress) -> Engine:
        """Load the model. This runs on a worker thread. Raise `SetupError` for a problem that the operator can fix.

        `settings.task` is never "auto" here, because the core has filled in the answer of `task_of`.
        """

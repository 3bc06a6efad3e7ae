"""What is known of a model before its weights are loaded: its files, the facts in them, and its tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from tabby_core.api.requests import JsonObject


class Adapter(Struct, frozen=True):
    """A LoRA adapter that a backend applies to a model as it loads."""

    name: str
    path: Path  # a folder or a file, which exists
    scaling: float = 1.0


class ModelSource(Struct, frozen=True):
    """The files of a model, which the core hands to a backend."""

    folder: Path  # for a hub model, it has only the small files until `Backend.weights` has chosen the rest
    files: tuple[str, ...]  # relative to `folder`; if the operator named a single file, only that one
    config: JsonObject = {}  # the contents of config.json
    variant: str | None = None  # the "Q8_0" in a name such as owner/repository:Q8_0
    model_dir: Path = Path("models")  # the folder in which to look up related models, such as a draft model
    adapters: tuple[Adapter, ...] = ()  # only for a backend that has `takes_adapters`


class AddedToken(Struct, frozen=True):
    """An entry of the tokenizer that is matched as a whole, such as `<|im_end|>` or `<tool_call>`."""

    id: int
    special: bool  # true for a control token, which is normally hidden in decoded text


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What a model's small files say about it. The core reads them, unless `Backend.read_facts` does."""

    chat_templates: dict[str, str] = {}  # Jinja source by name; a model's only template is named "default"
    added_tokens: dict[str, AddedToken] = {}  # by the token's text
    named_tokens: dict[str, str] = {}  # the text of bos_token, eos_token and the like, for templates
    stop_token_ids: tuple[int, ...] = ()
    architecture: str = ""
    context_length: int | None = None
    sampling: JsonObject = {}  # the sampler values that the model's makers recommend, by the names in `Sampling`
    # the makers' rules for parsing a reply: `response_template` or `response_schema`
    response_template: JsonObject = {}
    image_placeholder: str = ""  # what the chat template prints for an image; the core fills it in for `Backend.load`


class Tokenizer(ABC):
    """Converts between text and token ids, on any thread. The core or `Backend.read_tokenizer` makes it."""

    pieces: Sequence[bytes]  # the bytes of each token, indexed by id, including special tokens
    bos_id: int | None = None  # the beginning-of-sequence (BOS) token, if every prompt starts with it

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return the ids of a text as the model saw them in training. Recognise added tokens, and add no BOS token."""

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Return ordinary tokens that decode to exactly this text. Use no added token, and add no leading space."""

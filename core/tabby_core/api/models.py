"""A model before it is loaded: where it is, what its files say, and its tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from tabby_core.api.requests import JsonObject


class ModelSource(Struct, frozen=True):
    """A model's files. Of a hub model, only the small ones are on disk until a backend has chosen its weights."""

    folder: Path
    files: tuple[str, ...]  # relative to the folder; just one if the operator named a file
    config: JsonObject = {}  # config.json
    variant: str | None = None  # the Q8_0 of owner/repository:Q8_0
    model_dir: Path = Path("models")  # where the names of companions, such as draft models, are looked up


class AddedToken(Struct, frozen=True):
    id: int
    special: bool


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What can be known of a model without loading its weights."""

    chat_templates: dict[str, str] = {}  # by name; a lone one is "default"
    added_tokens: dict[str, AddedToken] = {}  # those that are matched whole, before ordinary text is split
    named_tokens: dict[str, str] = {}  # bos_token, eos_token and the like, which templates print
    stop_token_ids: tuple[int, ...] = ()
    architecture: str = ""
    context_length: int | None = None
    sampling: JsonObject = {}  # the samplers that its makers recommend, under the names of `Sampling`
    response_template: JsonObject = {}  # how its makers say a reply is parsed: `response_template` or `response_schema`


class Tokenizer(ABC):
    """Text to ids and back. Any thread may call it."""

    pieces: Sequence[bytes]  # what each id spells, special tokens included
    bos_id: int | None = None  # set if the tokenizer starts every prompt with it

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Encode as the model was trained to see text. Added tokens are recognised, and no BOS is added."""

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Encode to ordinary tokens that spell just this text: no added token, and no space in front."""

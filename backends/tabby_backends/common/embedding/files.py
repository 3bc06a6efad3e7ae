"""Reads the JSON files in which sentence-transformers describes an embedding model or a reranker.

They name Python classes, and those names are only compared, never imported.
"""

import json
from pathlib import PurePosixPath
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from tabby_core.api import JsonObject, ModelSource, SetupError, Task, task_of_folder

T = TypeVar("T")

# Older releases named this file after the architecture.
_INPUT_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]


class Module(Struct, frozen=True):
    """One step of the model, such as its transformer or its pooling: an item of modules.json."""

    type: str
    path: str = ""  # the subfolder that holds its config.json and its weights

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    def file(self, name: str) -> str:
        return PurePosixPath(self.path, name).as_posix()


class ModelOptions(Struct, frozen=True):
    """The contents of config_sentence_transformers.json."""

    model_type: str | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Annotated[int, Meta(ge=1)] | None = None


class InputOptions(Struct, frozen=True):
    """The contents of sentence_bert_config.json."""

    max_seq_length: Annotated[int, Meta(ge=1)] | None = None
    do_lower_case: bool = False
    modality_config: JsonObject = {}  # it has the key "message" if inputs go through the chat template
    processing_kwargs: dict[str, JsonObject] | None = None


class SentenceFiles(Struct, frozen=True):
    """What a model's files say. A file that is absent counts as empty."""

    modules: list[Module]
    model: ModelOptions
    inputs: InputOptions

    @classmethod
    def read(cls, source: ModelSource) -> "SentenceFiles":
        inputs = next((name for name in _INPUT_FILES if name in source.files), _INPUT_FILES[0])
        return cls(
            read_file(source, "modules.json", list[Module]) if "modules.json" in source.files else [],
            read_file(source, "config_sentence_transformers.json", ModelOptions),
            read_file(source, inputs, InputOptions),
        )

    @property
    def prompts(self) -> dict[str, str]:
        """The text that each named prompt, such as "query", puts before an input. The name "" has the default."""
        named = {name: prefix or "" for name, prefix in (self.model.prompts or {}).items()}
        return named | {"": named.get(self.model.default_prompt_name or "", "")}


def task_of_files(source: ModelSource) -> Task:
    """Return what `task_of_folder` does, unless sentence-transformers saved the model as a reranker."""
    files = SentenceFiles.read(source)
    ranks = files.model.model_type == "CrossEncoder" or any(module.kind == "LogitScore" for module in files.modules)
    return "rank" if ranks else task_of_folder(source)


def read_file(source: ModelSource, name: str, shape: type[T]) -> T:
    """Read one of the model's JSON files. A name that is not among its files gives an empty object."""
    file = source.folder / name
    try:
        return msgspec.convert(json.loads(file.read_bytes()) if name in source.files else {}, shape)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {file}: {error}. Fix the file, or download it again.") from error

"""Recognises and loads GGUF models that embed or rank. Importing this module does not load llama.cpp."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tabby_backends.common.embedding.files import SentenceFiles, task_of_files
from tabby_backends.llamacpp.files import choose_shards
from tabby_core.api import Engine, ModelFacts, ModelSource, Progress, SetupError, Task

if TYPE_CHECKING:
    from tabby_backends.common.embedding.model import EmbeddingModel
    from tabby_backends.llamacpp import LlamaCppSettings


def task_of(source: ModelSource) -> Task:
    """Judge by the file's header. If it is not downloaded yet or cannot be read, judge by the JSON files beside it."""
    with suppress(SetupError):  # The load reports what is wrong with the file or with the library.
        if (file := source.folder / choose_shards(source)[0]).is_file():
            from tabby_backends.llamacpp.embedding_header import read_header

            return read_header(file).task
    return task_of_files(source)


def load_engine(source: ModelSource, facts: ModelFacts, settings: LlamaCppSettings, progress: Progress) -> Engine:
    from tabby_backends.common.embedding.engine import EmbeddingEngine

    arguments = source.folder / choose_shards(source)[0], SentenceFiles.read(source), facts, settings
    return EmbeddingEngine(load_model, *arguments, settings=settings, progress=progress)


def load_model(
    file: Path, files: SentenceFiles, facts: ModelFacts, settings: LlamaCppSettings, progress: Progress
) -> EmbeddingModel:
    from tabby_backends.llamacpp.embedding_model import LlamaEmbeddingModel

    return LlamaEmbeddingModel(file, files, facts, settings, progress)

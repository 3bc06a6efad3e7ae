"""Recognises and loads models that embed or rank. Only `load_model` imports torch, by default in a child process."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tabby_backends.common.embedding.files import SentenceFiles, task_of_files
from tabby_backends.common.openmp import limit_spinning
from tabby_core.api import Engine, ModelFacts, ModelSource, Progress, Task

if TYPE_CHECKING:
    from tabby_backends.common.embedding.model import EmbeddingModel
    from tabby_backends.transformers import TransformersSettings


def task_of(source: ModelSource) -> Task:
    return task_of_files(source)


def further_weights(source: ModelSource) -> list[str]:
    """Return the weights of the layers that follow the pooling, which are in subfolders."""
    files = (module.file("model.safetensors") for module in SentenceFiles.read(source).modules)
    return [file for file in files if "/" in file and file in source.files]


def load_engine(source: ModelSource, facts: ModelFacts, settings: TransformersSettings, progress: Progress) -> Engine:
    from tabby_backends.common.embedding.engine import EmbeddingEngine

    return EmbeddingEngine(load_model, source, settings, settings=settings, progress=progress)


def load_model(source: ModelSource, settings: TransformersSettings, progress: Progress) -> EmbeddingModel:
    limit_spinning()
    from tabby_backends.transformers.embedding_model import TorchEmbeddingModel

    return TorchEmbeddingModel(source, settings, progress)

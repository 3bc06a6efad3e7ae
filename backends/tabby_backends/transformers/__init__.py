"""The `transformers` backend, which runs safetensors models on torch, on a CPU or a GPU.

Every start of the server imports this module, so whatever needs torch or numpy is imported where it is used.
"""

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from tabby_backends.common.embedding.files import SentenceFiles, task_of_files
from tabby_backends.common.openmp import limit_spinning
from tabby_core.api import (
    Backend,
    Check,
    Engine,
    ModelFacts,
    ModelSource,
    Progress,
    SetupError,
    Task,
    has_mlx_quantisation,
    hookimpl,
    safetensors_files,
    safetensors_problem,
)
from tabby_core.stepping.backend import SteppingBackend, load_keys_of
from tabby_core.stepping.settings import SteppingSettings

if TYPE_CHECKING:
    from tabby_backends.common.embedding.model import EmbeddingModel
    from tabby_core.stepping.runner import Runner

_PROCESSOR_FILES = frozenset({"preprocessor_config.json", "processor_config.json"})
_DESCRIBE_DEVICE = """
import torch, transformers
if torch.cuda.is_available():
    device = f"{torch.cuda.get_device_name()} with {torch.cuda.mem_get_info()[0] / 2**30:.1f} GiB free"
else:
    device = "Apple's GPU" if torch.backends.mps.is_available() else "the CPU, as it finds no GPU"
print(f"torch {torch.__version__} with transformers {transformers.__version__} will use {device}")
"""


class TransformersSettings(SteppingSettings, frozen=True, kw_only=True):
    """The keys of one model on the `transformers` backend."""

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_image_edge: Annotated[int, Meta(ge=64)] | None = None  # the most pixels on an image's longer side


class TransformersBackend(SteppingBackend[TransformersSettings]):
    """Chooses and loads safetensors models."""

    name = "transformers"
    settings = TransformersSettings
    packages = ("torch", "transformers", "numpy")
    install_command = "pip install 'tabby-core[transformers]'"
    load_keys = load_keys_of(TransformersSettings)
    takes_adapters = True

    def library_checks(self, installed: bool) -> Iterable[Check]:
        if installed:
            reinstall = "pip install --force-reinstall torch transformers"
            yield Check.run("libraries", [sys.executable, "-c", _DESCRIBE_DEVICE], reinstall)
            found = find_spec("accelerate") is not None
            detail = "installed" if found else "without it, a model passes through RAM on its way to a GPU"
            yield Check("accelerate", found, detail, "pip install accelerate", optional=True)

    def score(self, source: ModelSource, settings: TransformersSettings) -> int:
        return 0 if self._refusal(source) else 50

    def task_of(self, source: ModelSource, settings: TransformersSettings) -> Task:
        return task_of_files(source)

    def has_vision(self, source: ModelSource, settings: TransformersSettings) -> bool:
        return is_multimodal(source) and not _PROCESSOR_FILES.isdisjoint(source.files)

    def weights(self, source: ModelSource) -> list[str]:
        # The layers that follow an embedding model's pooling have their weights in subfolders.
        further = (module.file("model.safetensors") for module in SentenceFiles.read(source).modules)
        return safetensors_files(source) + [file for file in further if "/" in file and file in source.files]

    def load(
        self, source: ModelSource, facts: ModelFacts, settings: TransformersSettings, progress: Progress
    ) -> Engine:
        if refusal := self._refusal(source):
            raise SetupError(f"the transformers backend cannot load {source.folder}: {refusal}")
        if settings.task in ("embed", "rank"):
            from tabby_backends.common.embedding.engine import EmbeddingEngine

            return EmbeddingEngine(load_embedding_model, source, settings, settings=settings, progress=progress)
        from tabby_core.stepping.engine import SteppingEngine
        from tabby_core.stepping.process import runner_loader

        load = runner_loader(load_runner, source, facts, settings, progress=progress, isolate=settings.isolate)
        return SteppingEngine.configured(load, settings)

    def _refusal(self, source: ModelSource) -> str | None:
        if has_mlx_quantisation(source):
            return "its weights are quantised for MLX, which the mlx backend runs"
        return safetensors_problem(source)


def is_multimodal(source: ModelSource) -> bool:
    return bool(source.config.get("vision_config"))


def load_runner(source: ModelSource, facts: ModelFacts, settings: TransformersSettings, progress: Progress) -> "Runner":
    """Import torch and load the model, in the process that will run it."""
    limit_spinning()
    from tabby_backends.transformers.loading import build_runner

    return build_runner(source, facts, settings, progress)


def load_embedding_model(source: ModelSource, settings: TransformersSettings, progress: Progress) -> "EmbeddingModel":
    limit_spinning()
    from tabby_backends.transformers.embedding_model import TorchEmbeddingModel

    return TorchEmbeddingModel(source, settings, progress)


@hookimpl
def tabby_backends() -> Iterable[Backend[Any]]:
    return [TransformersBackend()]

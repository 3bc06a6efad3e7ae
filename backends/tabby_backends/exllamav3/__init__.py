"""The `exllamav3` backend, which runs EXL3 and unquantised safetensors models on a GPU.

Importing the library may compile its extension for minutes, so only `load_batch` imports the modules that use it,
by default in a child process. The engine is imported only in `load`, so that other backends start without it.
"""

import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from tabby_backends.exllamav3 import installation
from tabby_backends.exllamav3.context import choose_sizes
from tabby_backends.exllamav3.settings import ExLlamaV3Settings
from tabby_core.api import (
    Backend,
    Check,
    Engine,
    ModelFacts,
    ModelSource,
    Progress,
    SetupError,
    has_mlx_quantisation,
    hookimpl,
    task_of_folder,
)
from tabby_core.stepping.backend import SteppingBackend, load_keys_of
from tabby_core.stepping.settings import DEFAULT_TOKEN_LIMIT

if TYPE_CHECKING:
    from tabby_backends.exllamav3.batch import Batch

# The library pads a hidden size to a multiple of this, and some of its architectures then fail on the padding.
WIDTH_STEP = 128


class ExLlamaV3Backend(Backend[ExLlamaV3Settings]):
    """Chooses and loads models for ExLlamaV3."""

    name = "exllamav3"
    settings = ExLlamaV3Settings
    sections = ("draft_model", "memory")
    folder_keys = SteppingBackend.folder_keys.union(
        {"cache_mode", "output_chunking", "rope_scale", "rope_alpha", "draft_cache_mode", "draft_num_tokens"}
    )
    takes_adapters = True
    load_keys = load_keys_of(ExLlamaV3Settings)

    def unavailable(self) -> str | None:
        return installation.problem()

    def checks(self) -> Iterable[Check]:
        return installation.checks()

    def score(self, source: ModelSource, settings: ExLlamaV3Settings) -> int:
        if not source.config or not self.weights(source) or has_mlx_quantisation(source):
            return 0
        task = task_of_folder(source) if settings.task == "auto" else settings.task
        if task != "generate":
            return 0
        text_config = source.config.get("text_config") or source.config
        quantisation = source.config.get("quantization_config") or text_config.get("quantization_config")
        if quantisation and quantisation.get("quant_method") == "exl3":
            return 90
        known = not installation.architectures().isdisjoint(source.config.get("architectures") or ())
        # The library refuses embeddings that feed each layer separately, although it knows their architecture.
        supported = known and not quantisation and not text_config.get("hidden_size_per_layer_input")
        # transformers scores 50, so with 10 this backend gets the model only if it is named or no other can run.
        return 60 if supported and text_config.get("hidden_size", 0) % WIDTH_STEP == 0 else 10

    def has_vision(self, source: ModelSource, settings: ExLlamaV3Settings) -> bool:
        draft = settings.draft_folder(source.model_dir)
        return source.config.get("vision_config") is not None and (not draft or installation.is_attached_draft(draft))

    def expected_context_length(self, facts: ModelFacts, settings: ExLlamaV3Settings) -> int:
        trained_length = facts.context_length or settings.cache_size or DEFAULT_TOKEN_LIMIT
        context_length, _ = choose_sizes(settings, trained_length, DEFAULT_TOKEN_LIMIT)
        return context_length

    def weights(self, source: ModelSource) -> list[str]:
        files = [name for name in source.files if name.endswith(".safetensors") and "/" not in name]
        # Some repositories hold the same weights a second time, in Mistral's own layout.
        return [name for name in files if not name.startswith("consolidated")]

    def load(self, source: ModelSource, facts: ModelFacts, settings: ExLlamaV3Settings, progress: Progress) -> Engine:
        if settings.task in ("embed", "rank"):
            raise SetupError("the exllamav3 backend only generates: set backend to transformers for this model")
        from tabby_backends.exllamav3.engine import ExLlamaV3Engine
        from tabby_core.stepping.model_process import host_model

        load = partial(host_model, load_batch, (source, settings), progress, isolate=settings.isolate)
        return ExLlamaV3Engine(load, settings)


def load_batch(source: ModelSource, settings: ExLlamaV3Settings, progress: Progress) -> "Batch":
    """Import the library and load the model, in the process that will run it."""
    # On ROCm a core spins for good unless this is set before the first use of the GPU, which `prepare_build` may be.
    os.environ.setdefault("ROCPROFILER_REGISTER_ENABLED", "0")
    try:
        if not installation.is_compiled():
            from tabby_backends.exllamav3.build import prepare_build

            prepare_build()
        from tabby_backends.exllamav3.batch import Batch
        from tabby_backends.exllamav3.loading import LoadedModel
    except (ImportError, OSError, RuntimeError) as error:
        advice = f"{installation.DOCTOR_ADVICE} {installation.WHEEL_ADVICE}"
        raise SetupError(f"exllamav3 cannot be imported: {error}. {advice}") from error
    model = LoadedModel.load(source, settings, progress)
    try:
        return Batch(model)
    except Exception as error:
        raise SetupError(f"exllamav3 cannot start a generator: {error}") from error


@hookimpl
def tabby_backends() -> list[ExLlamaV3Backend]:
    return [ExLlamaV3Backend()]

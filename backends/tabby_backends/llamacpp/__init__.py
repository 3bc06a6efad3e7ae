"""The `llamacpp` backend, which runs GGUF models on llama.cpp. It is the fastest choice on a CPU.

Every start of the server imports this module, so whatever needs llama.cpp or numpy is imported where it is used.
"""

import logging
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from tabby_backends.common.embedding.files import SentenceFiles, task_of_files
from tabby_backends.llamacpp.companions import Companions, adapter_file, choose_projector, projectors
from tabby_backends.llamacpp.files import choose_shards, model_files, variants_of
from tabby_core.api import (
    Backend,
    Check,
    Engine,
    ModelFacts,
    ModelSource,
    Progress,
    SetupError,
    Task,
    Tokenizer,
    hookimpl,
)
from tabby_core.stepping.backend import SteppingBackend, load_keys_of
from tabby_core.stepping.settings import SteppingSettings

logger = logging.getLogger(__name__)

_REBUILD_COMMAND = "pip install --force-reinstall --no-deps --no-cache-dir 'llama-cpp-python<0.4'"
_PRINT_VERSION = "import llama_cpp; print('llama-cpp-python', llama_cpp.__version__)"
_FIND_GPU = "import sys, llama_cpp; sys.exit(0 if llama_cpp.llama_supports_gpu_offload() else 'this build finds none')"


class LlamaCppSettings(SteppingSettings, frozen=True, kw_only=True):
    """The keys of one model on the `llamacpp` backend."""

    device: str = "auto"  # "cpu" stands for `gpu_layers: 0`. Any other value leaves the choice to that key.
    gpu_layers: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1  # -1 means as many as fit.
    # These three are llama.cpp's own, for several GPUs.
    split_mode: Literal["layer", "row", "tensor", "none"] = "layer"
    tensor_split: tuple[Annotated[float, Meta(ge=0, le=1e9)], ...] = ()  # each GPU's share
    main_gpu: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    cache_type: Literal["f16", "q8_0", "q4_0"] = "f16"
    mmproj: str | None = None  # the vision projector's file, if it is not the one that the file names point to
    max_image_tokens: Annotated[int, Meta(ge=1, le=2**16)] | None = None

    # These keys may also be in the `draft_model` section.
    draft_mode: Literal["model", "disabled", "mtp", "ngram"] = "model"
    draft_model_dir: str | None = None
    draft_model_name: str | None = None
    draft_num_tokens: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if self.tensor_split and not any(self.tensor_split):
            raise ValueError("tensor_split must give a share to at least one GPU")
        if self.tensor_split and self.split_mode == "none":
            raise ValueError("split_mode none uses only main_gpu, so it takes no tensor_split")

    @property
    def draft_length(self) -> int:
        """The most tokens that a draft model or a prediction head drafts for one pass."""
        return self.draft_num_tokens or 7

    @property
    def may_use_head(self) -> bool:
        """Whether to draft with the model's multi-token prediction (MTP) head, if it has one."""
        is_default = self.draft_mode == "model" and not self.draft_model_name
        return self.speculation and (is_default or self.draft_mode == "mtp")


class LlamaCppBackend(SteppingBackend[LlamaCppSettings]):
    """Chooses and loads GGUF models."""

    name = "llamacpp"
    settings = LlamaCppSettings
    packages = ("llama_cpp", "numpy", "psutil")
    install_command = "pip install 'tabby-core[llamacpp]'"
    load_keys = load_keys_of(LlamaCppSettings)
    takes_adapters = True
    sections = ("draft_model",)
    facts_need_weights = True

    def library_checks(self, installed: bool) -> Iterable[Check]:
        """Yield the checks for `doctor`. They import llama.cpp in another process, where a bad build may crash."""
        if installed:
            library = Check.run("llama.cpp", [sys.executable, "-c", _PRINT_VERSION], _REBUILD_COMMAND, timeout=25)
            yield library
            if library.passed:
                fix = f"for an NVIDIA GPU: CMAKE_ARGS=-DGGML_CUDA=ON {_REBUILD_COMMAND}"
                yield Check.run("GPU", [sys.executable, "-c", _FIND_GPU], fix, optional=True, timeout=25)
        elif os.name != "nt":  # Installing the package compiles llama.cpp.
            compiler = os.environ.get("CXX", "").split() or ["c++"]
            yield Check.run("C++ compiler", [*compiler, "--version"], "sudo apt install build-essential", timeout=10)

    def score(self, source: ModelSource, settings: LlamaCppSettings) -> int:
        return 80 if model_files(source) else 0

    def task_of(self, source: ModelSource, settings: LlamaCppSettings) -> Task:
        """Judge by the file's header. If it is not downloaded or cannot be read, judge by the JSON files beside it."""
        with suppress(SetupError):  # The load reports what is wrong with the file or with the library.
            if (file := _first_shard(source)).is_file():
                from tabby_backends.llamacpp.header import read_header

                return read_header(file).task
        return task_of_files(source)

    def weights(self, source: ModelSource) -> list[str]:
        return choose_shards(source)

    def variants(self, source: ModelSource) -> dict[str, str]:
        return variants_of(source)

    def extra_files(self, source: ModelSource, settings: LlamaCppSettings) -> list[str]:
        return [name] if (name := _projector_name(source, settings)) and name in source.files else []

    def has_vision(self, source: ModelSource, settings: LlamaCppSettings) -> bool:
        with suppress(SetupError):  # such as several quantisations and no choice, which a load reports
            return _projector_name(source, settings) is not None
        return False

    def read_facts(self, source: ModelSource) -> ModelFacts:
        from tabby_backends.llamacpp.vocabulary import Vocabulary

        return Vocabulary(_first_shard(source)).facts()

    def read_tokenizer(self, source: ModelSource) -> Tokenizer:
        from tabby_backends.llamacpp.tokenizer import GgufTokenizer
        from tabby_backends.llamacpp.vocabulary import Vocabulary

        return GgufTokenizer(Vocabulary(_first_shard(source)))

    def load(self, source: ModelSource, facts: ModelFacts, settings: LlamaCppSettings, progress: Progress) -> Engine:
        if settings.device.strip().lower() == "cpu":
            settings = structs.replace(settings, gpu_layers=0)
        if settings.task in ("embed", "rank"):
            from tabby_backends.common.embedding.engine import EmbeddingEngine

            # The class is given by name, so that only the process that runs the model imports it.
            model = "tabby_backends.llamacpp.embedding_model:LlamaEmbeddingModel"
            file, files = _first_shard(source), SentenceFiles.read(source)
            return EmbeddingEngine(model, file, files, facts, settings, settings=settings, progress=progress)
        from tabby_core.stepping.engine import SteppingEngine
        from tabby_core.stepping.process import runner_loader

        draft_model, projector = _draft_file(source, settings), _projector_file(source, settings)
        companions = Companions(draft_model, projector, tuple(map(adapter_file, source.adapters)))
        arguments = _first_shard(source), facts, settings, companions
        runner = "tabby_backends.llamacpp.loading:load_runner"
        load = runner_loader(runner, *arguments, progress=progress, isolate=settings.isolate)
        return SteppingEngine.configured(load, settings)


def _projector_name(source: ModelSource, settings: LlamaCppSettings) -> str | None:
    if settings.vision is False or settings.task in ("embed", "rank"):
        return None
    return settings.mmproj or choose_projector(source)


def _projector_file(source: ModelSource, settings: LlamaCppSettings) -> Path | None:
    if name := _projector_name(source, settings):
        for folder in (source.folder, source.model_dir):
            if (path := folder / Path(name).expanduser()).is_file():
                return path
        if settings.mmproj:
            raise SetupError(f"there is no projector '{name}' in {source.folder} or {source.model_dir}: check mmproj")
    if settings.vision is not False and (others := projectors(source)):
        model = _first_shard(source).name
        logger.info("%s has no projector of its own. To use one of these, set mmproj: %s", model, ", ".join(others))
    return None


def _draft_file(source: ModelSource, settings: LlamaCppSettings) -> Path | None:
    if not (settings.draft_model_name and settings.draft_mode == "model" and settings.speculation):
        return None
    name = Path(settings.draft_model_name).expanduser()
    draft_dir = settings.draft_model_dir
    folders = [Path(draft_dir).expanduser()] if draft_dir else [source.model_dir, source.folder]
    for folder in folders:
        path = folder / name
        if path.is_dir():
            files = tuple(file.name for file in path.iterdir())
            return _first_shard(structs.replace(source, folder=path, files=files, variant=None))
        if path.is_file():
            return path
    raise SetupError(f"there is no draft model '{name}' in {folders[-1]}: check draft_model_name and draft_model_dir")


def _first_shard(source: ModelSource) -> Path:
    """Return the model's first file. llama.cpp finds any further shards from its name."""
    return source.folder / choose_shards(source)[0]


@hookimpl
def tabby_backends() -> Iterable[Backend[Any]]:
    return [LlamaCppBackend()]

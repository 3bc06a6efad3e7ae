"""The `mlx` backend, which runs safetensors models on Apple's MLX. It needs neither a compiler nor torch.

The server's step loop does the batching and the sampling, and mlx-lm's models compute only the forward passes. This
package imports only documented names of tabby-core, so it can serve as a pattern for a plugin of your own.
"""

import sys
from collections.abc import Iterable
from typing import Any

from tabby_backends.mlx import installation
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
    task_of_folder,
)
from tabby_core.stepping.backend import SteppingBackend, load_keys_of
from tabby_core.stepping.settings import SteppingSettings

_PREFERRED = 70  # above transformers, and above exllamav3 with weights that are not its own
_LAST_RESORT = 5
_DESCRIBE_DEVICE = "from tabby_backends.mlx.library import describe_device; print(describe_device())"


class MlxBackend(SteppingBackend[SteppingSettings]):
    """Chooses and loads models for MLX."""

    name = "mlx"
    settings = SteppingSettings
    packages = ("mlx", "mlx_lm", "numpy", "psutil")
    install_command = "pip install 'tabby-core[mlx]'"
    load_keys = load_keys_of(SteppingSettings)
    takes_adapters = True

    def library_checks(self, installed: bool) -> Iterable[Check]:
        if installation.is_apple_silicon():
            yield Check("Apple silicon", passed=True)
        elif sys.platform == "darwin":
            fix = "install a Python for arm64, or on an Intel Mac use llamacpp"
            yield Check("Apple silicon", passed=False, detail="this Python is built for Intel's processors", fix=fix)
        else:
            detail = "MLX is meant for a Mac, and is slow on a CPU"
            yield Check("Apple silicon", passed=False, detail=detail, fix="use llamacpp or transformers", optional=True)
        if installed:
            reinstall = "pip install --force-reinstall 'tabby-core[mlx]'"
            yield Check.run("libraries", [sys.executable, "-c", _DESCRIBE_DEVICE], reinstall)

    def score(self, source: ModelSource, settings: SteppingSettings) -> int:
        if safetensors_problem(source):
            return 0
        if has_mlx_quantisation(source):
            return _PREFERRED  # No other backend reads these weights, so it is for `load` to say what is wrong.
        if _refusal(source, settings):
            return 0
        # This backend reads only text, so a model that can read images is better off on another.
        loses_vision = source.config.get("vision_config") and settings.vision is not False
        return _PREFERRED if installation.is_apple_silicon() and not loses_vision else _LAST_RESORT

    def task_of(self, source: ModelSource, settings: SteppingSettings) -> Task:
        return task_of_folder(source)

    def weights(self, source: ModelSource) -> list[str]:
        return safetensors_files(source)

    def load(self, source: ModelSource, facts: ModelFacts, settings: SteppingSettings, progress: Progress) -> Engine:
        if refusal := safetensors_problem(source) or _refusal(source, settings):
            raise SetupError(f"the mlx backend cannot load {source.folder}: {refusal}")
        from tabby_core.stepping.engine import SteppingEngine  # late, since numpy comes only with an extra
        from tabby_core.stepping.process import runner_loader

        runner = "tabby_backends.mlx.loading:load_runner"
        load = runner_loader(runner, source, facts, settings, progress=progress, isolate=settings.isolate)
        engine = SteppingEngine.configured(load, settings)
        engine.why_no_vision = "the mlx backend reads only text"
        return engine


def _refusal(source: ModelSource, settings: SteppingSettings) -> str | None:
    task = task_of_folder(source) if settings.task == "auto" else settings.task
    if task != "generate":
        return "it is a model for embeddings or ranking, which need its original weights on the transformers backend"
    if (file := source.config.get("model_file")) is not None:
        return f"its architecture is in its own file {file!r}, and a model's own code is never run"
    model_type = str(source.config.get("model_type"))
    if installation.lacks_architecture(model_type):
        return f"mlx-lm has no architecture {model_type!r}, and a model's own code is never run: use another backend"
    return None


@hookimpl
def tabby_backends() -> Iterable[Backend[Any]]:
    return [MlxBackend()]

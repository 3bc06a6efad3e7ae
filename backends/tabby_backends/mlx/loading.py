"""Loads a model, in the process that will run it.

No code from the folder ever runs: the architecture must be one that mlx-lm has, and the server reads the tokenizer.
"""

import logging
from textwrap import shorten
from typing import Any

from tabby_backends.mlx import memory
from tabby_backends.mlx.adapters import apply_adapters, files_of
from tabby_backends.mlx.library import VERSIONS, device_name, mx, utils
from tabby_backends.mlx.probes import probe
from tabby_backends.mlx.runner import MlxRunner
from tabby_core.api import ModelFacts, ModelSource, Progress, SetupError, safetensors_files
from tabby_core.stepping.settings import Sizes, SteppingSettings
from tabby_core.stepping.state_files import weights_identity

logger = logging.getLogger(__name__)

STEPS = 2
STATE_VERSION = 1  # of the bytes that the runner saves; the disk cache ignores those of another version


def load_runner(source: ModelSource, facts: ModelFacts, settings: SteppingSettings, progress: Progress) -> MlxRunner:
    progress(0, STEPS)
    wanted = Sizes.choose(settings, facts.context_length, on_cpu=device_name() == "cpu")
    memory.set_limits()
    try:
        model = _read_model(source)
        progress(1, STEPS)
        runner = MlxRunner(model, memory.fit_sizes(model, wanted.fallbacks(settings)))
        probe(runner)
    except SetupError:
        raise
    except Exception as error:  # Each architecture reads its own config and tensors, and has its own exceptions.
        logger.debug("Loading failed", exc_info=True)
        raise SetupError(f"the mlx backend cannot load {source.folder}: {_reason(error, source)}") from error
    runner.sizes.log_choice(str(source.folder), wanted)
    runner.state_key = _state_key(source, runner.device)
    progress(STEPS, STEPS)
    sharing = "batched" if runner.can_batch else "interleaved"
    logger.info("%s on MLX's %s device, %s", source.config["model_type"], runner.device, sharing)
    return runner


def _read_model(source: ModelSource) -> Any:
    model, _ = utils.load_model(source.folder, lazy=True, trust_remote_code=False)
    memory.check_weights_fit(model)
    apply_adapters(model, source.adapters)
    mx.eval(model.parameters())
    return model


def _state_key(source: ModelSource, device: str) -> str:
    """Name all that a saved state depends on, because the disk cache restores one only under the same key."""
    software = (STATE_VERSION, VERSIONS, device)
    weights = weights_identity(source.folder / file for file in ("config.json", *safetensors_files(source)))
    adapters = [(weights_identity(files_of(adapter)), adapter.scaling) for adapter in source.adapters]
    return repr((software, weights, adapters))


def _reason(error: Exception, source: ModelSource) -> str:
    """Return the start of the library's message, which can list every tensor, and a likely cause."""
    reason = shorten(str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}", 300)
    quantisation = source.config.get("quantization_config")
    if isinstance(quantisation, dict) and (method := quantisation.get("quant_method")):
        return f"{reason} (its weights are quantised with {method}, which mlx-lm may not read)"
    return reason

"""Reads a model folder, tunes the model for its device, and chooses the runner that suits it.

No code from the folder ever runs: the architecture must be one that transformers has, and the weights safetensors.
"""

import json
import logging
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers

from tabby_backends.transformers import TransformersSettings, is_multimodal
from tabby_backends.transformers.adapter_files import adapters_identity, read_adapter
from tabby_backends.transformers.adapters import merge_adapters
from tabby_backends.transformers.errors import NoVisionError, first_line
from tabby_backends.transformers.interleaved import InterleavedRunner
from tabby_backends.transformers.lean_layers import use_lean_layers
from tabby_backends.transformers.linear import tune_for_cpu
from tabby_backends.transformers.memory import fit_sizes
from tabby_backends.transformers.packed import PackedRunner
from tabby_backends.transformers.probes import (
    can_pack,
    can_save_interleaved,
    forgets_between_chunks,
    interleaved_logit_rows,
)
from tabby_backends.transformers.processor import ImageProcessor
from tabby_backends.transformers.runner import TorchRunner, free_model
from tabby_backends.transformers.vision import Vision, remove_vision_tower
from tabby_backends.transformers.vision_check import VisionCheck
from tabby_core.api import JsonObject, ModelFacts, ModelSource, Progress, SetupError
from tabby_core.stepping.machine import cpu_quota
from tabby_core.stepping.runner import Runner
from tabby_core.stepping.settings import Sizes
from tabby_core.stepping.state_files import weights_identity

logger = logging.getLogger(__name__)

STEPS = 3
STATE_VERSION = 2  # of the bytes that the runners save; the disk cache ignores those of another version


def build_runner(source: ModelSource, facts: ModelFacts, settings: TransformersSettings, progress: Progress) -> Runner:
    """Load the model, with vision if it has that and it works, and otherwise for text only."""
    if settings.threads:
        torch.set_num_threads(settings.threads)
    elif quota := cpu_quota():  # torch counts the host's cores, and does not see a container's quota.
        torch.set_num_threads(min(quota, torch.get_num_threads()))
    if settings.vision is not False and is_multimodal(source):
        try:
            return _build(source, facts, settings, progress, ImageProcessor(source, settings.max_image_edge))
        except NoVisionError as error:
            logger.debug("Vision failed", exc_info=True)
            logger.warning(
                "%s is served for text only, because %s. Set vision: false to load it so without this warning.",
                source.folder,
                str(error).rstrip("."),
            )
    return _build(source, facts, settings, progress, None)


def _build(
    source: ModelSource,
    facts: ModelFacts,
    settings: TransformersSettings,
    progress: Progress,
    processor: ImageProcessor | None,
) -> Runner:
    progress(0, STEPS)
    device = _device(settings.device)
    wanted = Sizes.choose(settings, facts.context_length, on_cpu=device.type == "cpu")
    adapters = [read_adapter(adapter) for adapter in source.adapters]
    model = _read_model(source, settings.dtype, device, with_vision=processor is not None)
    try:
        text_only = processor is None and is_multimodal(source)
        if text_only:
            remove_vision_tower(model)
        merge_adapters(model, adapters, text_only=text_only)
        progress(1, STEPS)
        if device.type == "cpu":
            tune_for_cpu(model, may_widen=settings.dtype == "auto")
        progress(2, STEPS)
        runner = _choose_runner(model, wanted, settings, processor)
    except (NoVisionError, SetupError):
        free_model(model)  # Another load follows, and must find the memory free.
        raise
    runner.sizes.log_choice(str(source.folder), wanted)
    runner.state_key = repr(
        (
            (STATE_VERSION, type(runner).__name__, transformers.__version__, torch.__version__),
            weights_identity([source.folder / "config.json", *source.folder.glob("*.safetensors")]),
            (device.type, settings.dtype, str(model.dtype)),
            adapters_identity(source.adapters),
            processor and processor.identity,
        )
    )
    progress(STEPS, STEPS)
    sharing = "batched" if isinstance(runner, PackedRunner) else "interleaved"
    logger.info("%s on %s in %s, %s", type(model).__name__, device, model.dtype, sharing)
    return runner


def _choose_runner(
    model: Any, wanted: Sizes, settings: TransformersSettings, processor: ImageProcessor | None
) -> Runner:
    check = VisionCheck(model, processor) if processor else None
    sizes = fit_sizes(model, wanted.fallbacks(settings))
    if can_pack(model) and (check is None or check.passes_packed()):
        use_lean_layers(model)
        runner: TorchRunner[Any] = PackedRunner(model, sizes)
    else:
        runner = _interleaved_runner(model, sizes, settings)
        if check:
            check.require(runner)
    if processor:
        runner.use_vision(Vision(model, processor))
    return runner


def _interleaved_runner(model: Any, sizes: Sizes, settings: TransformersSettings) -> InterleavedRunner:
    forgets = forgets_between_chunks(model)
    runner = InterleavedRunner(model, sizes, token_by_token=forgets)
    runner.max_logit_rows = 1 if forgets else interleaved_logit_rows(model)
    runner.can_save = bool(settings.disk_cache_dir) and can_save_interleaved(model)
    return runner


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name.lower()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SetupError(f"device {name!r} cannot be used: {first_line(error)}") from error


def _read_model(source: ModelSource, dtype: str, device: torch.device, *, with_vision: bool = False) -> Any:
    folder = source.folder
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        _check_weight_files(folder, source.config)
        config = _read_config(source)
        auto: Any = transformers.AutoModelForCausalLM
        if with_vision or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            auto = transformers.AutoModelForImageTextToText
        model, report = auto.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            # A device map sends each tensor straight to the device. Without one, the whole model passes through RAM.
            device_map=device if find_spec("accelerate") else None,
            trust_remote_code=False,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        # transformers fills such tensors with random numbers, and the model would then write nonsense.
        if unfit := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
            raise ValueError(f"{len(unfit)} tensors are missing or not of the config's shape, such as {unfit[0]}")
        if model.device != device:
            model.to(device)
        return model.eval().requires_grad_(False)
    except Exception as error:  # Several libraries read these files, and each has its own exceptions.
        logger.debug("Loading failed", exc_info=True)
        if with_vision:  # A checkpoint may lack just its vision weights. If it lacks more, the next load says so.
            raise NoVisionError(f"it cannot be loaded with vision: {first_line(error)}") from error
        raise SetupError(f"cannot load {folder}: {first_line(error)}") from error


def _read_config(source: ModelSource) -> Any:
    model_type = str(source.config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no architecture {model_type!r}, "
            "and a model's own code is never run: upgrade transformers, or use another backend"
        )
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    # These two keys are cleared because they can name a hub repository, whose code transformers would import.
    config._attn_implementation = config._experts_implementation = None
    generators = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    if config.is_encoder_decoder or not any(type(config) in mapping for mapping in generators):
        raise ValueError(f"{model_type!r} is not a decoder-only language model")
    return config


def _check_weight_files(folder: Path, config: JsonObject) -> None:
    """Refuse other formats named in an index or in the config, which `use_safetensors` does not rule out."""
    indexes = [json.loads(index.read_bytes()) for index in folder.glob("*.safetensors.index.json")]
    shards = chain.from_iterable(index["weight_map"].values() for index in indexes)
    for name in {*shards, config.get("transformers_weights") or "model.safetensors"}:
        if not name.endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"it keeps weights in {name}, and only safetensors are read")

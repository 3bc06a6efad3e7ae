"""Loads a model that generates, tunes it for its device, and chooses the runner that suits it."""

import logging
from typing import Any

import torch
import transformers

from tabby_backends.transformers import TransformersSettings, is_multimodal, probes
from tabby_backends.transformers.adapter_files import adapters_identity, read_adapter
from tabby_backends.transformers.adapters import merge_adapters
from tabby_backends.transformers.errors import NoVisionError, first_line
from tabby_backends.transformers.interleaved import InterleavedRunner
from tabby_backends.transformers.lean_layers import use_lean_layers
from tabby_backends.transformers.linear import tune_for_cpu
from tabby_backends.transformers.memory import fit_sizes
from tabby_backends.transformers.packed import PackedRunner
from tabby_backends.transformers.processor import ImageProcessor
from tabby_backends.transformers.reading import choose_device, read_config, read_weights, set_threads
from tabby_backends.transformers.runner import TorchRunner, free_model
from tabby_backends.transformers.vision import Vision, remove_vision_tower
from tabby_backends.transformers.vision_check import VisionCheck
from tabby_core.api import ModelFacts, ModelSource, Progress, SetupError
from tabby_core.stepping.runner import Runner
from tabby_core.stepping.settings import Sizes
from tabby_core.stepping.state_files import weights_identity

logger = logging.getLogger(__name__)

STEPS = 3
STATE_VERSION = 3  # of the bytes that the runners save; the disk cache ignores those of another version


def build_runner(source: ModelSource, facts: ModelFacts, settings: TransformersSettings, progress: Progress) -> Runner:
    """Load the model, with vision if it has that and it works, and otherwise for text only."""
    set_threads(settings.threads)
    if settings.vision is not False and is_multimodal(source):
        try:
            return _build(source, facts, settings, progress, with_vision=True)
        except NoVisionError as error:
            logger.debug("Vision failed", exc_info=True)
            advice = "Set vision: false to load it so without this warning."
            logger.warning("%s is served for text only, because %s. %s", source.folder, str(error).rstrip("."), advice)
    return _build(source, facts, settings, progress, with_vision=False)


def _build(
    source: ModelSource, facts: ModelFacts, settings: TransformersSettings, progress: Progress, *, with_vision: bool
) -> Runner:
    processor = ImageProcessor(source, settings.max_image_edge) if with_vision else None
    progress(0, STEPS)
    device = choose_device(settings.device)
    wanted = Sizes.choose(settings, facts.context_length, on_cpu=device.type == "cpu")
    adapters = [read_adapter(adapter) for adapter in source.adapters]
    model = _read_model(source, settings.dtype, device, with_vision=with_vision)
    try:
        text_only = not with_vision and is_multimodal(source)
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
    software = (STATE_VERSION, type(runner).__name__, transformers.__version__, torch.__version__)
    weights = weights_identity([source.folder / "config.json", *source.folder.glob("*.safetensors")])
    arithmetic = (device.type, settings.dtype, str(model.dtype))
    images = processor.identity if processor else None
    runner.state_key = repr((software, weights, arithmetic, adapters_identity(source.adapters), images))
    progress(STEPS, STEPS)
    sharing = "batched" if isinstance(runner, PackedRunner) else "interleaved"
    logger.info("%s on %s in %s, %s", type(model).__name__, device, model.dtype, sharing)
    return runner


def _choose_runner(
    model: Any, wanted: Sizes, settings: TransformersSettings, processor: ImageProcessor | None
) -> Runner:
    # The check records the model's own logits for a prompt with images, before a runner replaces its attention.
    check = VisionCheck(model, processor) if processor else None
    sizes = fit_sizes(model, wanted.fallbacks(settings))
    if probes.can_pack(model) and (check is None or check.passes_packed()):
        use_lean_layers(model)
        runner: TorchRunner[Any] = PackedRunner(model, sizes)
    else:
        forgets = probes.forgets_between_chunks(model)
        runner = InterleavedRunner(model, sizes, token_by_token=forgets)
        runner.max_logit_rows = 1 if forgets else probes.interleaved_logit_rows(model)  # 1 turns speculation off.
        runner.can_save = probes.can_save_interleaved(model)
        if check:
            check.require(runner)  # No other runner is left, so a failure raises `NoVisionError`.
    if processor:
        runner.use_vision(Vision(model, processor))
    return runner


def _read_model(source: ModelSource, dtype: str, device: torch.device, *, with_vision: bool = False) -> Any:
    try:
        config = read_config(source)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if config.is_encoder_decoder or not (is_causal or reads_images):
            raise ValueError(f"{source.config['model_type']!r} is not a decoder-only language model")
        is_for_text = is_causal and not with_vision
        auto = transformers.AutoModelForCausalLM if is_for_text else transformers.AutoModelForImageTextToText
        return read_weights(auto, source, config, dtype, device)
    except Exception as error:  # Several libraries read these files, and each has its own exceptions.
        logger.debug("Loading failed", exc_info=True)
        if with_vision:  # A checkpoint may lack just its vision weights. If it lacks more, the next load says so.
            raise NoVisionError(f"it cannot be loaded with vision: {first_line(error)}") from error
        raise SetupError(f"cannot load {source.folder}: {first_line(error)}") from error

"""Loads a GGUF model and its companions as `fitting` plans it, in the process that will run them.

A plan rests on an estimate, and other programs may take memory meanwhile. So if the cache does not fit after all, the
smaller layouts are tried on the weights that are loaded. Only then is the model planned and read again.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from tabby_backends.common.positions import FORMAT_VERSION
from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.companions import Companions
from tabby_backends.llamacpp.files import shards_of
from tabby_backends.llamacpp.fitting import Plan, choose_plan, headroom
from tabby_backends.llamacpp.head import STATE_VERSION
from tabby_backends.llamacpp.layout import Layout
from tabby_backends.llamacpp.library import DoesNotFitError, llama_cpp, open_adapter, open_model, read_gpu
from tabby_backends.llamacpp.placement import ON_CPU, Gpu, Placement
from tabby_backends.llamacpp.runner import LlamaRunner
from tabby_backends.llamacpp.threads import Threads
from tabby_backends.llamacpp.vocabulary import Vocabulary
from tabby_core.api import ApiError, ModelFacts, Progress, SetupError
from tabby_core.stepping.state_files import weights_identity

if TYPE_CHECKING:
    from tabby_backends.llamacpp.projector import Projector

logger = logging.getLogger(__name__)

_TRUSTS = (1, 0.85, 0.6, 0.3, 0)  # the share of the GPUs' free memory that each attempt plans with
_SHARE_OF_EQUAL_TOKENS = 0.98  # Models of one family may differ in their special tokens.


def load_runner(
    file: Path, facts: ModelFacts, settings: LlamaCppSettings, companions: Companions, progress: Progress
) -> LlamaRunner:
    with ExitStack() as resources:
        threads = resources.enter_context(closing(Threads(settings.threads)))
        runner = _load_to_fit(file, facts, settings, companions, threads, progress)
        runner.own(resources.pop_all())  # From here on, closing the runner stops the threads.
    try:
        runner.state_key = _state_key(runner, file, settings, companions)
        if companions.draft_model:
            _add_draft_model(runner, file, companions.draft_model, settings, threads)
    except BaseException:
        runner.close()
        raise
    return runner


def asked_placement(settings: LlamaCppSettings) -> Placement:
    if settings.gpu_layers and llama_cpp.llama_supports_gpu_offload():
        return Placement(settings.gpu_layers, settings.tensor_split, settings.split_mode, settings.main_gpu)
    if settings.gpu_layers > 0:
        logger.warning("gpu_layers is set, but this build of llama-cpp-python finds no GPU: running on the CPU")
    return ON_CPU


def _load_to_fit(
    file: Path,
    facts: ModelFacts,
    settings: LlamaCppSettings,
    companions: Companions,
    threads: Threads,
    progress: Progress,
) -> LlamaRunner:
    """Return a runner and log what was chosen, or raise `SetupError`. It leaves room for the draft model."""
    asked = asked_placement(settings)
    trusts = _TRUSTS if asked.gpu_layers < 0 else _TRUSTS[:1]  # A fixed number of layers gets one attempt.
    cause = ""  # why the last attempt failed
    failed_placement: Placement | None = None
    for trust in trusts:
        plan = choose_plan(file, facts, settings, asked, companions.byte_count(), trust)
        if plan.placement == failed_placement:
            continue
        if failed_placement:
            logger.warning("%s does not fit (%s). Trying with %s.", file.name, cause, plan.placement)
        try:
            runner = _load(file, plan, settings, companions, threads, progress)
        except DoesNotFitError as error:
            cause = str(error)
            failed_placement = plan.placement
        else:
            _log_choice(file, runner, plan, asked)
            return runner
    raise SetupError(
        f"{cause}. Lower gpu_layers, cache_size or max_seq_len, set cache_type to q8_0, or use a smaller quantisation."
    )


def _add_draft_model(
    runner: LlamaRunner, file: Path, draft_file: Path, settings: LlamaCppSettings, threads: Threads
) -> None:
    """Load a draft model beside the main one. Both run in one process, so that they share llama.cpp's threads."""
    draft_vocabulary = Vocabulary(draft_file)
    pieces, draft_pieces = Vocabulary(file).pieces(), draft_vocabulary.pieces()
    equal_tokens = sum(piece == draft_piece for piece, draft_piece in zip(pieces, draft_pieces, strict=False))
    if equal_tokens < _SHARE_OF_EQUAL_TOKENS * len(pieces):
        raise SetupError(f"{draft_file.name} has another vocabulary than {file.name}: use a model of the same family")
    # The draft model gets no projector and no adapters, and reads an image's ids as text. That costs only wrong drafts.
    length = runner.sizes.context
    settings = structs.replace(settings, max_seq_len=length, cache_size=length, max_batch_size=1, draft_mode="disabled")
    facts = draft_vocabulary.facts()
    draft_runner = _load_to_fit(draft_file, facts, settings, Companions(), threads, lambda *_: None)
    runner.use_draft_model(draft_runner, settings.draft_length)
    # Only a model with recurrent layers has a `max_undoable_feed`. It would read the prompt again after a wrong draft.
    if draft_runner.max_undoable_feed:
        raise SetupError(f"{draft_file.name} has recurrent layers, so it cannot undo a draft: use another draft model")


def _state_key(runner: LlamaRunner, file: Path, settings: LlamaCppSettings, companions: Companions) -> str:
    """Name all that a saved slot depends on, so that the disk cache never restores one into another set-up."""
    weights = weights_identity(file.with_name(name) for name in shards_of(file.name))
    key = f"llama-cpp-python {llama_cpp.__version__}, {settings.cache_type}, {runner.device}, {weights}"
    for adapter in companions.adapters:
        key += f", LoRA {weights_identity([adapter.path])} scaled by {adapter.scaling}"
    if companions.projector and runner.media_types:
        projector = weights_identity([companions.projector])
        key += f", projector {projector} up to {settings.max_image_tokens}, positions v{FORMAT_VERSION}"
    if runner.max_predicted:
        key += f", head v{STATE_VERSION}"
    return key


def _load(
    file: Path, plan: Plan, settings: LlamaCppSettings, companions: Companions, threads: Threads, progress: Progress
) -> LlamaRunner:
    on_gpu = plan.placement.gpu_layers != 0
    with ExitStack() as resources:
        model = open_model(file, plan.placement, with_head=plan.layouts[0].with_head, progress=progress)
        resources.callback(llama_cpp.llama_model_free, model)
        scaled = [(open_adapter(model, adapter), adapter.scaling) for adapter in companions.adapters]
        projector = _open_projector(file, companions.projector, model, settings, threads.most, on_gpu=on_gpu)
        if projector:
            resources.callback(projector.close)
        make = partial(LlamaRunner, model, plan.placement, settings, threads, projector, scaled)
        runner = _first_that_fits(make, plan.layouts, plan.gpus if on_gpu and settings.gpu_layers < 0 else [])
        runner.own(resources.pop_all())
    return runner


def _open_projector(
    file: Path, path: Path | None, model: Any, settings: LlamaCppSettings, threads: int, *, on_gpu: bool
) -> "Projector | None":
    """Return the projector at `path`. One that cannot be used gets only a warning, since the model still reads text."""
    if path is None:
        return None
    try:
        from tabby_backends.llamacpp.projector import Projector
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        logger.warning("%s reads only text, because llama-cpp-python was built without mtmd: %s", file.name, error)
        return None
    try:
        projector = Projector(path, model, threads=threads, max_tokens=settings.max_image_tokens, on_gpu=on_gpu)
    except (SetupError, ApiError) as error:
        if isinstance(error, DoesNotFitError) and on_gpu and settings.gpu_layers < 0:
            raise  # The next plan leaves more of the GPU free.
        logger.warning("%s reads only text: %s. Set mmproj to its own projector, or vision to false.", file.name, error)
        return None
    logger.info("%s has the projector %s", file.name, path.name)
    return projector


def _first_that_fits(make: Callable[[Layout], LlamaRunner], layouts: list[Layout], gpus: list[Gpu]) -> LlamaRunner:
    """Return a runner with the first layout that can be allocated, and that leaves some room on each of `gpus`."""
    for layout in layouts:
        try:
            runner = make(layout)
        except DoesNotFitError as error:
            cause = str(error)
            continue
        # The runner's first pass has taken some of the headroom for kernels and scratch memory, so half must do.
        if all(read_gpu(gpu.name).free >= headroom(gpu) // 2 for gpu in gpus):
            return runner
        runner.close()
        cause = f"a cache of {layout.sizes.cache} tokens leaves too little of the GPU's memory free"
    raise DoesNotFitError(cause)


def _log_choice(file: Path, runner: LlamaRunner, plan: Plan, asked: Placement) -> None:
    """Log what was given up to fit. It is a warning if the plan moved weights to RAM, which is much slower."""
    runner.sizes.log_choice(file.name, plan.wanted.sizes)
    if losses := runner.layout.losses(plan.wanted):
        logger.info("To fit in memory, %s has %s", file.name, ", and ".join(losses))
    has_moved = asked.gpu_layers < 0 and not plan.placement.is_whole
    logger.log(logging.WARNING if has_moved else logging.INFO, "%s runs with %s", file.name, plan.placement)
    if runner.max_predicted:
        logger.info("%s drafts with its prediction head", file.name)

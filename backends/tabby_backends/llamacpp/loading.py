"""Loads a GGUF model with the largest default sizes and the most GPU layers that fit in memory.

A long context comes first: if the GPU is too small, layers move to RAM. The default context shrinks only when RAM is
short too, or when `gpu_layers` fixes the placement. A GPU that is too full makes an allocation fail, so GPU memory is
tested by trying. RAM is estimated beforehand, because Linux grants too large an allocation and then kills the process.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from tabby_backends.llamacpp import LlamaCppSettings
from tabby_backends.llamacpp.cores import ThreadBudget
from tabby_backends.llamacpp.library import (
    DoesNotFitError,
    free_gpu_memory,
    llama_cpp,
    open_adapter,
    open_model,
    read_metadata,
)
from tabby_backends.llamacpp.placement import Placement, smaller_placements
from tabby_backends.llamacpp.runner import RECURRENT_SNAPSHOTS, LlamaRunner
from tabby_core.api import Adapter, ApiError, ModelFacts, Progress, SetupError
from tabby_core.stepping.machine import free_memory
from tabby_core.stepping.runner import Feed
from tabby_core.stepping.settings import Sizes

if TYPE_CHECKING:
    from tabby_backends.llamacpp.projector import Projector

logger = logging.getLogger(__name__)

GPU_HEADROOM = 2**29  # llama.cpp allocates more while it runs, and ends the process if that fails.
RAM_HEADROOM = 2**30  # This is left for llama.cpp's working buffers and for the server.
RECURRENT_SPARE_SLOTS = 2

_PROBE_SIZES = Sizes(context=256, cache=256, chunk=2, batch=1, spare_slots=1)


def load_to_fit(
    file: Path, facts: ModelFacts, settings: LlamaCppSettings, progress: Progress, adapters: Sequence[Adapter] = ()
) -> LlamaRunner:
    """Return a runner and log what was chosen, or raise `SetupError`. `settings.mmproj` is a file's path, if any."""
    has_gpu = llama_cpp.llama_supports_gpu_offload()
    if settings.gpu_layers > 0 and not has_gpu:
        logger.warning("gpu_layers is set, but this build of llama-cpp-python finds no GPU: running on the CPU")
    cause = None
    for placement in _placements(file, settings.gpu_layers if has_gpu else 0):
        if cause is not None:
            logger.warning("%s does not fit (%s). Trying with %s.", file.name, cause, placement)
        try:
            return _load(file, facts, settings, placement, progress, adapters)
        except DoesNotFitError as error:
            cause = str(error)
    raise SetupError(
        f"{cause}. Lower gpu_layers, cache_size or max_seq_len, set cache_type to q8_0, or use a smaller quantisation."
    )


def _placements(file: Path, gpu_layers: int) -> Iterator[Placement]:
    yield Placement(gpu_layers)
    if gpu_layers < 0:  # this means as many as fit
        model = open_model(file, vocab_only=True)
        metadata = read_metadata(model)
        llama_cpp.llama_model_free(model)
        architecture = metadata.get("general.architecture")
        layers, experts = (int(metadata.get(f"{architecture}.{key}", 0)) for key in ("block_count", "expert_count"))
        yield from smaller_placements(layers, has_experts=experts > 0)


def _load(
    file: Path,
    facts: ModelFacts,
    settings: LlamaCppSettings,
    placement: Placement,
    progress: Progress,
    adapters: Sequence[Adapter],
) -> LlamaRunner:
    """Load with one placement, or free everything and raise."""
    on_gpu = placement.gpu_layers != 0
    wanted = Sizes.choose(settings, facts.context_length, on_cpu=not on_gpu)
    free_ram, free_vram = free_memory(), free_gpu_memory() if on_gpu else []
    model = open_model(
        file, gpu_layers=placement.gpu_layers, tensors_in_ram=placement.tensors_in_ram, progress=progress
    )
    is_automatic = on_gpu and settings.gpu_layers < 0
    with ExitStack() as on_failure:
        on_failure.callback(llama_cpp.llama_model_free, model)
        scaled = [(open_adapter(model, adapter), adapter.scaling) for adapter in adapters]
        other_files = [adapter.path for adapter in adapters]
        if projector := _open_projector(file, model, settings, on_gpu=on_gpu, may_retry=is_automatic):
            on_failure.callback(projector.close)
            other_files.append(projector.file)
        if llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model):
            # Such a model allocates a whole state for every slot at load, whether or not the slot is ever used.
            wanted = structs.replace(wanted, spare_slots=RECURRENT_SPARE_SLOTS)
        choices = wanted.fallbacks(settings)
        if free_ram is not None and len(choices) > 1:
            weights_on_gpu = sum(free_vram) - sum(free_gpu_memory()) if on_gpu else 0
            weights = llama_cpp.llama_model_size(model) + sum(other.stat().st_size for other in other_files)
            weights_in_ram = max(0, weights - weights_on_gpu)
            # Weights that are larger than RAM are read from disk on demand, and the cache still gets a share.
            room = max(free_ram - weights_in_ram - RAM_HEADROOM, free_ram // 8)
            choices = _those_that_fit_ram(model, settings, placement, choices, room)
        if is_automatic:
            # A shorter context is not tried, because the next placement frees GPU memory by moving layers to RAM.
            choices = [sizes for sizes in choices if sizes.context == choices[0].context]
        make = partial(LlamaRunner, model, settings=settings, on_gpu=on_gpu, projector=projector, adapters=scaled)
        runner = _first_that_fits(make, choices, free_vram if is_automatic else [])
        on_failure.pop_all()
    runner.take_ownership_of_model()
    runner.sizes.log_choice(file.name, wanted)
    logger.info("%s runs with %s", file.name, placement)
    return runner


def _open_projector(
    file: Path, model: Any, settings: LlamaCppSettings, *, on_gpu: bool, may_retry: bool
) -> "Projector | None":
    """Return the model's projector. A model whose projector cannot be used still reads text, so that is a warning."""
    if not settings.mmproj:
        return None
    try:
        from tabby_backends.llamacpp.projector import Projector
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        logger.warning("%s reads only text, because llama-cpp-python was built without mtmd: %s", file.name, error)
        return None
    threads = ThreadBudget(settings.threads).most
    try:
        projector = Projector(
            Path(settings.mmproj), model, threads=threads, max_tokens=settings.max_image_tokens, on_gpu=on_gpu
        )
    except (SetupError, ApiError) as error:
        if may_retry and isinstance(error, DoesNotFitError):
            raise
        logger.warning("%s reads only text: %s. Set mmproj to its own projector, or vision to false.", file.name, error)
        return None
    logger.info("%s has the projector %s", file.name, projector.file.name)
    return projector


def _those_that_fit_ram(
    model: Any, settings: LlamaCppSettings, placement: Placement, choices: list[Sizes], room: int
) -> list[Sizes]:
    """Return the choices whose cache needs at most `room` bytes of RAM, or else the smallest."""
    share = placement.share_in_ram(llama_cpp.llama_model_n_layer(model))
    if not share:
        return choices
    # Architectures differ too much for a formula, so this measures a sequence's state after one token and after two.
    with closing(LlamaRunner(model, _PROBE_SIZES, settings, on_gpu=False)) as probe:
        probe.forward([Feed(0, 0, [0], wants_logits=True)])
        first = probe.state_size(0)
        probe.forward([Feed(0, 1, [0], wants_logits=True)])
        per_token = probe.state_size(0) - first
    # This is what a slot takes whatever its length. With speculation, it also has snapshots of that state.
    per_slot = (first - per_token) * (1 + RECURRENT_SNAPSHOTS * settings.speculation)
    fitting = [sizes for sizes in choices if share * (sizes.cache * per_token + sizes.slots * per_slot) <= room]
    return fitting or choices[-1:]


def _first_that_fits(make: Callable[[Sizes], LlamaRunner], choices: list[Sizes], free_vram: list[int]) -> LlamaRunner:
    """Return a runner with the first sizes that can be allocated, and leave headroom on each GPU in `free_vram`."""
    for sizes in choices:
        try:
            runner = make(sizes)
        except DoesNotFitError as error:
            cause = str(error)
            continue
        # A GPU that other programs had nearly filled need only keep half of what was free.
        pairs = zip(free_vram, free_gpu_memory(), strict=True) if free_vram else ()
        if all(after >= min(GPU_HEADROOM, before // 2) for before, after in pairs):
            return runner
        runner.close()
        cause = f"a cache of {sizes.cache} tokens leaves too little of the GPU's memory free"
    raise DoesNotFitError(cause)

"""Puts a model, its draft model and their caches on the GPU, and makes generators over them.

What the settings leave open gives way if memory is short: first the model's own prediction head, then its vision, and
then half of the cache at a time.
"""

import logging
import traceback
from pathlib import Path
from typing import Any, Self

import torch
from exllamav3 import Cache, CacheLayer_quant, Config, Model, Tokenizer
from exllamav3.util.memory import free_mem

from tabby_backends.common import adapters
from tabby_backends.exllamav3 import devices
from tabby_backends.exllamav3.adapters import UNSUPPORTED_KEYS, apply_adapters
from tabby_backends.exllamav3.context import choose_sizes, stretch_rope
from tabby_backends.exllamav3.disk_cache import disk_tier_options, extend_fingerprint
from tabby_backends.exllamav3.generator import FastForwardGenerator
from tabby_backends.exllamav3.lock import LIBRARY_LOCK
from tabby_backends.exllamav3.messages import LONGEST_DRAFT, MOST_ROWS
from tabby_backends.exllamav3.settings import ExLlamaV3Settings, cache_bits, whole_pages
from tabby_backends.exllamav3.vision import VisionTower
from tabby_backends.exllamav3.warmup import is_out_of_memory, try_generating, warm_up
from tabby_core.api import ModelSource, Progress, SetupError
from tabby_core.stepping.settings import DEFAULT_TOKEN_LIMIT, SMALLEST_DEFAULT_CONTEXT

logger = logging.getLogger(__name__)

BATCH_SIZE = 32
RECURRENT_BATCH_SIZE = 4  # A recurrent model allocates a whole state for each place in its batch.
DRAFT_LENGTH = 4
MEGABYTE = 1024**2


class LoadedModel:
    """The library's model, draft model, caches and tokenizer. Make one with `LoadedModel.load`."""

    def __init__(
        self,
        source: ModelSource,
        settings: ExLlamaV3Settings,
        default_limit: int = DEFAULT_TOKEN_LIMIT,
        *,
        may_use_head: bool = True,
    ) -> None:
        """Build the parts and choose their sizes, without reading any weights."""
        self.settings = settings
        self.vision: VisionTower | None = None
        self.why_no_vision = ""
        self._adapters = source.adapters
        if source.adapters and settings.tensor_parallel:
            raise SetupError("exllamav3 cannot apply LoRA adapters with tensor_parallel")
        for adapter in source.adapters:
            adapters.read_config(adapter, UNSUPPORTED_KEYS)  # This refuses a bad adapter before the long load.
        self._tiers = {"cpu_cache_size": (settings.sysmem_kv_cache or 0) * MEGABYTE} | disk_tier_options(settings)
        config = _read_config(source.folder)
        self.context_length, self.cache_size = choose_sizes(settings, config.max_position_embeddings, default_limit)
        if (asked := settings.max_seq_len) and asked > self.cache_size:
            message = "max_seq_len is lowered from %d to %d, because cache_size is no larger"
            logger.warning(message, asked, self.cache_size)
        stretch_rope(config, self.context_length, settings.rope_scale, settings.rope_alpha)
        extend_fingerprint(config, self.context_length, settings.rope_scale, settings.rope_alpha, source.adapters)
        _set_offload(config.infer_params, settings)
        self.tokenizer = Tokenizer.from_config(config)
        self.model = Model.from_config(config)
        self.vocab_size: int = config.vocab_size

        # A prediction head ("mtp") is optional if the settings did not ask for it.
        self._has_optional_head = may_use_head and settings.leaves_drafting_open and "mtp" in config.model_classes
        self.draft = self._build_draft(source)
        self._parts = [part for part in (self.draft, self.model) if part is not None]
        recurrent = any(part.caps.get("recurrent_states") for part in self._parts)
        self.max_batch_size = settings.max_batch_size or (RECURRENT_BATCH_SIZE if recurrent else BATCH_SIZE)

        self._lookahead = max(self._draft_length(), settings.hybrid_draft_tokens, LONGEST_DRAFT)  # the longest draft
        # The library keeps room for a draft and one token past the end of a sequence, and a job with banned strings
        # samples one token extra. Without room for those, a reply would stop short of the context length.
        self._cache_tokens = whole_pages(max(self.cache_size, self.context_length + self._lookahead + 2))
        # The library measures memory by passing one whole chunk through the cache, so a chunk must fit in it.
        chunk_size = min(whole_pages(settings.chunk_size), self._cache_tokens)
        self._pass_limits = {"max_chunk_size": chunk_size, "max_batch_size": self.max_batch_size}
        self._cache = self._build_cache(self.model, settings.cache_mode)
        self._draft_cache = self.draft and self._build_cache(self.draft, settings.draft_cache_mode)

    @classmethod
    def load(cls, source: ModelSource, settings: ExLlamaV3Settings, progress: Progress) -> Self:
        """Return the model with its weights on the GPU, or free what was taken and raise `SetupError`."""
        if settings.cuda_malloc_async:
            logger.warning(
                "cuda_malloc_async has no effect: set PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync instead"
            )
        limit = DEFAULT_TOKEN_LIMIT
        may_use_head = True
        while True:
            loaded = None
            try:
                loaded = cls(source, settings, limit, may_use_head=may_use_head)
                with LIBRARY_LOCK:
                    loaded._read_weights(progress)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # The frames' variables would keep tensors on the GPU.
                if loaded is not None:
                    loaded.unload()
                    with LIBRARY_LOCK:
                        free_mem()  # The interrupted load may have left tensors in reference cycles.
                if isinstance(error, SetupError):
                    raise
                if loaded is None and may_use_head:  # The parts could not even be built, perhaps because of the head.
                    may_use_head = False
                    continue
                if loaded is not None and loaded._has_optional_head:
                    logger.warning("%s loads again without its prediction head: %s", source.folder, _explain(error))
                    may_use_head = False
                    continue
                if loaded is None or not is_out_of_memory(error) or not loaded._can_shrink():
                    raise SetupError(f"exllamav3 cannot load {source.folder}: {_explain(error)}") from error
                limit = max(loaded.cache_size // 2, SMALLEST_DEFAULT_CONTEXT)
                may_use_head = True  # It may fit beside the smaller cache.
                logger.warning(
                    "A cache of %d tokens does not fit in the GPU's memory, so %d is tried next. "
                    "Set cache_mode to Q8 or Q4 to fit more tokens, or set max_seq_len to skip these attempts.",
                    loaded.cache_size,
                    limit,
                )
            else:
                sizes = (loaded.context_length, loaded.cache_size)
                logger.info("%s has a context of %d tokens and a cache of %d tokens", source.folder, *sizes)
                return loaded

    def new_generator(self, *, has_tiers: bool = True) -> Any:
        """Return a generator that takes over the caches from any earlier one, and starts with them empty."""
        settings = self.settings
        most_rows = settings.draft_max_rows
        if most_rows is None and self._has_optional_head:  # A head that nobody asked for must not slow a large batch.
            most_rows = MOST_ROWS
        return FastForwardGenerator(
            self.model,
            self._cache,
            self.tokenizer,
            draft_model=self.draft,
            draft_cache=self._draft_cache,
            num_draft_tokens=self._draft_length(),
            ngram_match_min=settings.ngram_match_min if settings.draft_mode == "ngram" else 0,
            dynamic_draft_tokens=settings.dynamic_draft,
            draft_confidence=settings.draft_confidence,
            hybrid_draft_tokens=settings.hybrid_draft_tokens,
            ngram_corpus=settings.ngram_corpus and str(Path(settings.ngram_corpus).expanduser()),
            draft_max_rows=most_rows,
            sparse_draft_head=settings.sparse_draft_head,
            recurrent_cache_size=settings.sysmem_recurrent_cache * MEGABYTE,
            recurrent_checkpoint_interval=settings.recurrent_checkpoint_interval,
            recurrent_checkpoint_interval_pp=settings.recurrent_checkpoint_interval_pp,
            **self._pass_limits,
            **(self._tiers if has_tiers else {}),
        )

    def check_devices(self) -> None:
        for part in self._parts:
            devices.check_devices(part)

    def unload(self) -> None:
        """Free the weights and the caches. It runs no garbage collection, which would stall every other stream."""
        with LIBRARY_LOCK:
            if self.vision:
                self.vision.unload()
            for part in self._parts:
                part.unload()
                devices.stop_workers(part)
            torch.cuda.empty_cache()

    def _can_shrink(self) -> bool:
        is_default = not self.settings.cache_size and not self.settings.max_seq_len
        return is_default and self.cache_size > SMALLEST_DEFAULT_CONTEXT

    def _build_draft(self, source: ModelSource) -> Any:
        settings = self.settings
        if settings.draft_mode == "mtp" or self._has_optional_head:
            if "mtp" not in self.model.config.model_classes:
                raise SetupError(f"draft_mode is mtp, but {source.folder} has no multi-token prediction head")
            return Model.from_config(self.model.config, component="mtp")
        folder = settings.draft_folder(source.model_dir)
        if folder is None:
            return None

        config = _read_config(folder)
        stretch_rope(config, self.context_length, settings.draft_rope_scale, settings.draft_rope_alpha)
        extend_fingerprint(config, self.context_length, settings.draft_rope_scale, settings.draft_rope_alpha)
        draft = Model.from_config(config)
        if not draft.caps.get("attach_target"):  # An attached draft uses the main model's vocabulary.
            if config.vocab_size < min(self.tokenizer.actual_vocab_size, self.vocab_size):
                raise SetupError(
                    f"the draft model {settings.draft_model_name} knows {config.vocab_size} tokens, and the model "
                    f"has {self.tokenizer.actual_vocab_size}: they must share a tokenizer"
                )
            self.vocab_size = min(self.vocab_size, config.vocab_size)  # Both models must be able to read every token.
        return draft

    def _draft_length(self) -> int:
        if self.draft is not None:
            return self.settings.draft_num_tokens or int(self.draft.caps.get("default_draft_size", DRAFT_LENGTH))
        if self.settings.draft_mode == "ngram":
            return self.settings.draft_num_tokens or DRAFT_LENGTH
        return 0

    def _build_cache(self, model: Any, mode: str) -> Any:
        options = {"max_batch_size": self.max_batch_size, "max_history": self._lookahead}
        if bits := cache_bits(mode):
            key_bits, value_bits = bits
            options |= {"layer_type": CacheLayer_quant, "k_bits": key_bits, "v_bits": value_bits}
        return Cache(model, self._cache_tokens, **options)

    def _read_weights(self, progress: Progress) -> None:
        """Load every part onto the GPUs, apply the adapters and warm up. The caller holds `LIBRARY_LOCK`."""
        settings = self.settings
        total = sum(len(part.modules) for part in self._parts) + 1  # The last step is the warm-up.
        earlier = 0  # the modules of the parts that have loaded, since the library counts each part from 0

        def report(done: int, _: int) -> None:
            """The library calls this as it loads each module, and another model in this process then gets a turn."""
            progress(earlier + done, total)
            with devices.memory_caps_lifted():
                LIBRARY_LOCK.yield_to_waiter()

        placement = devices.Placement(settings)
        try:
            if settings.vision is True:  # The tower loads first, so that the main model's split allows for its memory.
                self._load_vision(placement)
            # The draft loads first for the same reason, unless its layers go beside those of the main model.
            if self.draft is not None and not self.draft.caps.get("load_with_target"):
                with placement.of_draft() as options:
                    self.draft.load(callback=report, **self._pass_limits, **options)
                earlier = len(self.draft.modules)
            self.model.load(
                callback=report,
                tensor_p=settings.tensor_parallel,
                tp_backend=settings.tensor_parallel_backend,
                draft_model=self.draft,
                **self._pass_limits,
                **placement.options(),
            )
            if settings.vision == "auto":  # The tower gets only what is left, so it never keeps a model from loading.
                self._load_vision(placement)
        finally:
            devices.lift_memory_caps()

        # Adapters need the passes even without `warmup`, because those show whether they take effect.
        if self._adapters:
            apply_adapters(self.model, self._adapters, self._warm_up)
        elif settings.warmup:
            self._warm_up()
        if settings.warmup:
            try_generating(self.new_generator(has_tiers=False))
        progress(total, total)

    def _warm_up(self) -> None:
        """Run the library's trial passes. If they lack memory and vision is optional, unload the tower and retry."""
        try:
            warm_up(self.model, self._cache, **self._pass_limits)
        except RuntimeError as error:
            has_optional_vision = self.vision is not None and self.settings.vision == "auto"
            if not (has_optional_vision and is_out_of_memory(error)):
                raise
            self._give_up_vision(error)
            warm_up(self.model, self._cache, **self._pass_limits)

    def _load_vision(self, placement: devices.Placement) -> None:
        """Load the vision tower if the model has one. If that fails, the model serves text only."""
        config, settings = self.model.config, self.settings
        if "vision" not in config.model_classes:
            return
        if self.draft is not None and not self.draft.caps.get("attach_target"):
            self.why_no_vision = "exllamav3 takes no images with a separate draft model"
            logger.warning("%s serves text only, because %s", config.directory, self.why_no_vision)
            return
        config.infer_params.vision_pinned |= settings.vision_offload
        try:
            self.vision = VisionTower(config, self.tokenizer, settings.sysmem_multimodal_cache * MEGABYTE)
            self.vision.model.load(**placement.options())
        except Exception as error:
            self._give_up_vision(error)

    def _give_up_vision(self, error: Exception) -> None:
        if self._has_optional_head and is_out_of_memory(error):
            raise error  # `load` then tries again without the head, which only adds speed.
        self.why_no_vision = f"its vision did not load: {_explain(error)}"
        logger.warning("%s serves text only, because %s", self.model.config.directory, self.why_no_vision)
        tower, self.vision = self.vision, None
        if tower:
            tower.unload()
            torch.cuda.empty_cache()


def _read_config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        raise SetupError(f"{folder} is not a model folder: it has no config.json")
    return Config.from_directory(str(folder))


def _set_offload(params: Any, settings: ExLlamaV3Settings) -> None:
    """Apply the offload settings. One that is not set keeps the value from the library's environment variables."""
    params.moe_cpu_offload = settings.cpu_moe_offload_layers or params.moe_cpu_offload
    params.moe_cpu_split = settings.cpu_moe_split_experts or params.moe_cpu_split
    params.moe_cpu_threads = params.draft_moe_cpu_threads = settings.cpu_moe_threads
    params.ngram_stream_from_disk &= not settings.ngram_ram
    params.embed_stream_from_disk |= settings.embed_stream_from_disk


def _explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "it does not fit the GPU's memory. Lower cache_size or chunk_size, or set cache_mode to Q8 or Q4."
    return str(error) or repr(error)

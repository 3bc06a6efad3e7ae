"""The backend's config keys, most of which are named as in TabbyAPI. docs/backends/exllamav3.md explains each."""

import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from tabby_core.api import BackendSettings
from tabby_core.stepping.settings import Positive

PAGE_SIZE = 256  # The library's cache is made of pages of this many tokens.

Count = Annotated[int, Meta(ge=0)]
WholePages = Annotated[int, Meta(ge=PAGE_SIZE, multiple_of=PAGE_SIZE)]
Factor = Annotated[float, Meta(gt=0)]
Gigabytes = Annotated[float, Meta(ge=0)]
RopeAlpha = Factor | Literal["auto"] | None

# A request may set these fields of `Sampling`.
SAMPLERS = frozenset(
    {
        *("temperature", "temperature_last", "top_k", "top_p", "min_p", "seed", "logit_bias"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty", "penalty_range", "repetition_decay"),
        *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"),
        *("xtc_probability", "xtc_threshold", "adaptive_target", "adaptive_decay"),
        # These are not steps of the library's sampler. mask_filter.py and job_bridge.py apply them.
        *("banned_tokens", "allowed_tokens", "min_tokens", "ban_eos_token", "banned_strings", "loop_detect_window"),
    }
)


class ExLlamaV3Settings(BackendSettings, frozen=True, kw_only=True):
    """The keys of one model on the `exllamav3` backend."""

    cache_size: Positive | None = None
    cache_mode: str = "FP16"
    chunk_size: Positive = 2048
    output_chunking: bool = True
    max_batch_size: Positive | None = None
    recurrent_checkpoint_interval: WholePages | None = None
    recurrent_checkpoint_interval_pp: WholePages = 32768
    rope_scale: Factor = 1.0
    rope_alpha: RopeAlpha = None
    isolate: bool = True
    warmup: bool = True
    fast_forward: bool = True
    speculation: bool = True  # The core has this key too.
    vision_offload: bool = False
    disk_cache_dir: str | None = None
    disk_cache_size: Annotated[float, Meta(gt=0, le=1e9)] = 50  # in GB

    gpu_split: tuple[Gigabytes, ...] = ()
    gpu_split_auto: bool = True
    autosplit_reserve: tuple[float, ...] = (96,)  # megabytes
    tensor_parallel: bool = False
    tensor_parallel_backend: Literal["native", "nccl"] = "native"
    cpu_moe_offload_layers: Count = 0
    cpu_moe_split_experts: Count = 0
    cpu_moe_threads: Positive | None = None
    ngram_ram: bool = False
    embed_stream_from_disk: bool = False

    # These keys may also be in the `draft_model` section.
    draft_mode: Literal["model", "disabled", "mtp", "ngram"] = "model"
    draft_model_dir: str | None = None
    draft_model_name: str | None = None
    draft_rope_scale: Factor = 1.0
    draft_rope_alpha: RopeAlpha = None
    draft_cache_mode: str = "FP16"
    draft_gpu_split: tuple[Gigabytes, ...] = ()
    draft_num_tokens: Positive | None = None
    dynamic_draft: bool = False
    draft_confidence: Annotated[float, Meta(gt=0, lt=1)] | None = None
    ngram_match_min: Positive = 2
    ngram_corpus: str | None = None
    hybrid_draft_tokens: Count = 0
    draft_max_rows: Count | None = None
    sparse_draft_head: Count = 0

    # These keys may also be in the `memory` section. The sizes are in megabytes.
    sysmem_recurrent_cache: Count = 4096
    sysmem_kv_cache: Count | None = None
    sysmem_multimodal_cache: Count = 1024
    cuda_malloc_async: bool = False

    @property
    def leaves_drafting_open(self) -> bool:
        """Whether no way of drafting is named or ruled out, so that the model's own prediction head may be used."""
        return self.speculation and self.draft_mode == "model" and not self.draft_model_name

    def draft_folder(self, model_dir: Path) -> Path | None:
        if self.draft_mode != "model" or not self.draft_model_name:
            return None
        return Path(self.draft_model_dir or model_dir).expanduser() / Path(self.draft_model_name).expanduser()

    def __post_init__(self) -> None:
        cache_bits(self.cache_mode, "cache_mode")
        cache_bits(self.draft_cache_mode, "draft_cache_mode")
        for key, split in (("gpu_split", self.gpu_split), ("draft_gpu_split", self.draft_gpu_split)):
            if split and not any(split):
                raise ValueError(f"{key} must give some memory to at least one GPU")
        if self.ngram_corpus and self.draft_mode != "ngram":
            raise ValueError("ngram_corpus needs draft_mode: ngram")
        if self.cpu_moe_offload_layers and self.cpu_moe_split_experts:
            raise ValueError("cpu_moe_offload_layers and cpu_moe_split_experts exclude each other")
        if self.tensor_parallel and (self.cpu_moe_offload_layers or self.cpu_moe_split_experts):
            raise ValueError("cpu_moe_offload_layers and cpu_moe_split_experts do not work with tensor_parallel")


def cache_bits(mode: str, key: str = "cache_mode") -> tuple[int, int] | None:
    """Return the bits of a cached key and of a cached value, or None if the cache is not quantised."""
    spelled = mode.replace(" ", "").upper()
    if spelled == "FP16":
        return None
    if re.fullmatch("Q[2-8]|[2-8],[2-8]", spelled):
        bits = spelled.removeprefix("Q").split(",")
        return int(bits[0]), int(bits[-1])
    raise ValueError(f"{key} is {mode!r}, and must be FP16, Q2 to Q8, or key and value bits from 2 to 8, such as 6,4")


def whole_pages(tokens: int) -> int:
    return (tokens + PAGE_SIZE - 1) // PAGE_SIZE * PAGE_SIZE

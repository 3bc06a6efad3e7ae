"""`Sampling`, the settings that control how each token is chosen."""

from typing import Annotated

from msgspec import Meta, Struct

Probability = Annotated[float, Meta(ge=0, le=1)]
Strength = Annotated[float, Meta(ge=0, le=1e6)]
Offset = Annotated[float, Meta(ge=-1e6, le=1e6)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Sampler settings, under TabbyAPI's names.

    In a `GenerationRequest`, None means that the operator's preset decides. In a `Job`, None means that the sampler is
    off: by then the core has applied the preset, cleared every value that has no effect, and checked every token id.
    """

    temperature: Strength | None = None  # 0 always picks the likeliest token
    temperature_last: bool | None = None
    top_k: Count | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical: Probability | None = None
    seed: int | None = None  # in a `Job`, this is between 0 and 2**63 - 1

    frequency_penalty: Offset | None = None
    presence_penalty: Offset | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    penalty_range: Count | None = None  # how many of the latest tokens the penalties see
    repetition_decay: Count | None = None

    logit_bias: dict[int, float] | None = None
    banned_tokens: tuple[int, ...] | None = None
    allowed_tokens: tuple[int, ...] | None = None
    banned_strings: tuple[str, ...] | None = None
    min_tokens: Count | None = None
    ban_eos_token: bool | None = None
    token_healing: bool | None = None
    loop_detect_window: Count | None = None

    dry_multiplier: Strength | None = None
    dry_base: Strength | None = None
    dry_allowed_length: Count | None = None
    dry_range: Count | None = None
    dry_sequence_breakers: tuple[str, ...] | None = None
    xtc_probability: Probability | None = None
    xtc_threshold: Probability | None = None
    adaptive_target: Probability | None = None
    adaptive_decay: Probability | None = None

    top_a: Strength | None = None
    tfs: Probability | None = None
    skew: Offset | None = None
    smoothing_factor: Strength | None = None
    mirostat_mode: Count | None = None
    mirostat_tau: Strength | None = None
    mirostat_eta: Strength | None = None
    min_temp: Strength | None = None
    max_temp: Strength | None = None
    temp_exponent: Strength | None = None

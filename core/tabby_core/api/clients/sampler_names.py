"""Tables of the other names that clients use for samplers, and of the values that turn a sampler off."""

import json
from typing import Any

ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "stop_sequence": "stop",
    "min_length": "min_tokens",
    "min_new_tokens": "min_tokens",
    "bad_words": "banned_strings",
    "custom_token_bans": "banned_tokens",
    "allowed_token_ids": "allowed_tokens",
    "typical_p": "typical",
    "tfs_z": "tfs",
    "rep_pen": "repetition_penalty",
    "rep_pen_range": "penalty_range",
    "repetition_range": "penalty_range",
    "repetition_penalty_range": "penalty_range",
    "dry_penalty_last_n": "dry_range",
    "dynatemp_low": "min_temp",
    "dynatemp_high": "max_temp",
    "dynatemp_exponent": "temp_exponent",
    "ignore_eos": "ban_eos_token",
}

# The value at which each sampler has no effect. For a sampler that is not listed, that value is zero or empty.
NEUTRAL: dict[str, Any] = {
    "temperature": 1,
    "top_p": 1,
    "typical": 1,
    "tfs": 1,
    "repetition_penalty": 1,
    "adaptive_target": 1,
}
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# Maps a setting to the samplers that it adjusts. The setting has no effect while those are all off.
TUNES = {
    **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"), ("dry_multiplier",)),
    **dict.fromkeys(("mirostat_tau", "mirostat_eta"), ("mirostat_mode",)),
    **dict.fromkeys(("penalty_range", "repetition_decay"), _PENALTIES),
    **dict.fromkeys(("min_temp", "temp_exponent"), ("max_temp",)),
    "xtc_threshold": ("xtc_probability",),
    "adaptive_decay": ("adaptive_target",),
    "temperature_last": ("temperature",),
}

# Other servers' fields that change the answer, and that no engine here applies. Each maps to the values that mean
# "off", beside zero, false and an empty value.
UNSUPPORTED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("cfg_scale", "guidance_scale", "num_beams", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("top_n_sigma", "nsigma"), (-1,)),
    **dict.fromkeys(("use_beam_search", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), ()),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "truncate_prompt_tokens", "prompt_embeds"), ()),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "lora", "lora_path", "chat_template"), ()),
}

_NEGATIVE_MEANS_OFF = ("top_k", "penalty_range", "dry_range", "adaptive_target")
_LISTS = ("banned_tokens", "allowed_tokens", "banned_strings", "dry_sequence_breakers", "stop")


def as_sampler_value(key: str, value: Any) -> Any:
    """Convert a value, as clients send it, to the type that the setting `key` has. Validation comes later."""
    if key == "logit_bias" and value == []:  # an empty list counts as an empty object
        return {}
    if isinstance(value, list):
        return list(map(_whole, value))
    value = _whole(value)
    if key == "seed" and type(value) is int:
        return None if value == -1 else value % 2**63
    if key == "max_tokens" and type(value) is int and value == -1:
        return None  # -1 means no limit, as in llama.cpp and LM Studio
    if key in _NEGATIVE_MEANS_OFF and type(value) in (int, float) and -1 <= value < 0:
        return 0
    if key in _LISTS and isinstance(value, str):
        return _list_in(key, value) if value else []
    return value


def _whole(value: Any) -> Any:
    """Return 40 for 40.0, which sliders give. A setting that is a float takes either."""
    return int(value) if type(value) is float and value.is_integer() else value


def _list_in(key: str, text: str) -> Any:
    """Return the list that a client sent as one string, such as "1,2,3" for token ids."""
    if key.endswith("_tokens"):
        words = [word for word in text.split(",") if word.strip()]
        return [int(word) if word.strip().isdecimal() and len(word) < 20 else word for word in words]
    if key != "dry_sequence_breakers":
        return [text]
    try:
        return json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
    except (ValueError, RecursionError):
        return [text]

"""Keys of TabbyAPI that have no effect here, or another shape, so that its config.yml loads as it is."""

from collections.abc import Collection
from typing import Any

from tabby_core.config.entries import BOOLEANS, Entries, Entry

# Each key has its value in TabbyAPI's sample config, and the reason why it has no effect.
_KEYS: dict[str, dict[str, tuple[object, str]]] = {
    "network": {"send_tracebacks": (False, "sending tracebacks is not supported")},
    "logging": {"log_live_status": (True, "there is no live status display")},
    "model": {
        "reasoning_suppress_header": (None, "suppressing a reasoning header is not supported"),
        "layer_map": ([], "repeating layers is not supported"),
        "fasttensors": (False, "the backend chooses how to read weights"),
        "use_as_default": ([], ""),  # it needs no warning, since every key of `model:` is a default
    },
    "developer": {
        "disable_request_streaming": (False, "disabling streams is not supported"),
        "realtime_process_priority": (False, "raising the process's priority is not supported"),
        "seqlog": (False, "logging to Seq is not supported"),
        "seqlog_server_url": ("http://localhost:5341", "logging to Seq is not supported"),
        "seqlog_api_key": (None, "logging to Seq is not supported"),
        "unsafe_launch": (False, "there is no version check to skip"),
        "cuda_malloc_backend": (False, "torch's allocator is chosen by PYTORCH_CUDA_ALLOC_CONF"),
        "uvloop": (False, "uvloop is used wherever it runs"),
    },
}

SECTIONS = frozenset({*_KEYS, "draft_model", "memory"})


def is_known(section: str, key: str) -> bool:
    return key in _KEYS.get(section, {})


def why_ignored(section: str, key: str, value: Any) -> str | None:
    """Return the reason why a key has no effect, unless it is blank or has its sample value, which asks for nothing."""
    sample, reason = _KEYS[section][key]
    meant = BOOLEANS.get(str(value).strip().lower(), value)
    is_unchanged = meant in (None, "", sample) or (not sample and meant in (False, "0", []))
    return None if is_unchanged else reason


def with_samplers_gathered(entries: Entries, known: Collection[str]) -> Entries:
    """Move overrides such as `temperature: {override: 1}`, which TabbyAPI writes inline, to `sampler_overrides`."""
    inline = {key: entry for key, entry in entries.items() if key not in known and _is_override(key, entry.value)}
    if not inline:
        return entries
    first_origin = next(iter(inline.values())).origin
    gathered = Entry({key: entry.value for key, entry in inline.items()}, first_origin)
    return {"sampler_overrides": gathered} | {key: entry for key, entry in entries.items() if key not in inline}


def _is_override(key: str, value: Any) -> bool:
    return isinstance(value, dict) and (key == "reasoning_override" or "override" in map(str.lower, map(str, value)))

"""What the log says of a model as it loads, above all of settings that the operator may not have meant.

TabbyAPI's sample config sets keys that are detected here, so a copied config can hide what a model is able to do.
"""

import logging
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from tabby_core.api import SetupError
from tabby_core.config.entries import Entry, build
from tabby_core.config.settings import ModelSettings
from tabby_core.detection.format_choice import AUTO
from tabby_core.detection.reply_style import find_style
from tabby_core.models.plan import ModelPlan
from tabby_core.models.spec import ModelSpec
from tabby_core.plugins.loading import Plugins

logger = logging.getLogger(__name__)

_DETECTED_KEYS = ("tool_format", "reasoning", "reasoning_start_token", "reasoning_end_token")


def log_notices(spec: ModelSpec, tasks: frozenset[str], plugins: Plugins, *, reads_images: bool) -> None:
    plan = spec.plan
    if "generate" not in tasks:
        logger.info("%s is a model to %s with", plan.name, " and ".join(sorted(tasks)))
        return
    for notice in _keys_of_other_backends(plan, plugins):
        logger.warning("%s", notice)
    if reads_images:
        logger.info("%s reads images", plan.name)
    elif plan.backend_settings.vision is True:
        logger.warning("vision is true, but %s has no vision on this backend", plan.name)
    for adapter in plan.source.adapters:
        logger.info("%s has the LoRA adapter %s, scaled by %g", plan.name, adapter.name, adapter.scaling)
    logger.info("Response parsing: %s for %s", spec.chat.style.summary(), plan.name)
    if warning := format_warning(spec):
        logger.warning("%s", warning)
    for notice in _overridden_detections(spec, plugins):
        logger.info("For %s, %s. Remove the key to have that detected.", plan.name, notice)


def format_warning(spec: ModelSpec) -> str | None:
    if not spec.chat.style.unmatched:
        return None
    return (
        f"The template of {spec.plan.name} defines tools, but no format matches it and none could be derived, so its "
        f"calls are not parsed{spec.chat.style.left_out}. Set tool_format, reasoning_start_token and "
        "reasoning_end_token in config.yml or its tabby_config.yml, or write a plugin with: tabby-core new-plugin "
        f"format NAME. To see what could not be read, run: tabby-core inspect {spec.plan.source.folder}"
    )


def _overridden_detections(spec: ModelSpec, plugins: Plugins) -> Iterator[str]:
    """Yield a sentence for each key that turns off or replaces something that the server would have detected."""
    plan = spec.plan
    settings, backend = plan.settings, plan.backend
    if plan.backend_settings.vision is False and backend and backend.has_vision(plan.source, plan.backend_settings):
        yield "vision is false, but the model can read images"
    if all(getattr(settings, key) == AUTO for key in _DETECTED_KEYS):
        return
    automatic = structs.replace(settings, **dict.fromkeys(_DETECTED_KEYS, AUTO))
    detected = find_style(plugins, spec.facts, spec.chat.probe, automatic, plan.formats)
    configured = spec.chat.style
    if detected.format and not configured.format:
        yield f"tool_format is {settings.tool_format}, but the model writes its calls as {detected.format.name}"
    if detected.tags and detected.reasons and configured.tags != detected.tags:
        is_turned_off = settings.reasoning is False
        cause = "reasoning is false" if is_turned_off else "reasoning_start_token or reasoning_end_token is set"
        yield f"{cause}, but the model reasons between {' and '.join(tag.strip() for tag in detected.tags)}"


def _keys_of_other_backends(plan: ModelPlan, plugins: Plugins) -> Iterator[str]:
    """Yield a sentence for each key that only other backends than the model's have, unless its value is the default."""
    assert plan.backend
    effective_keys = {*plan.backend_settings.__struct_fields__, *ModelSettings.__struct_fields__}
    for key, entry in plan.entries.items():
        owners = [backend for backend in plugins.backends.values() if key in backend.settings.__struct_fields__]
        if key in effective_keys or not owners or any(_is_default(key, entry, owner.settings) for owner in owners):
            continue
        notice = f"{entry.origin}: {key} has no effect on {plan.name}, because the {plan.backend.name} backend lacks it"
        topic = key.partition("_")[0] + "_"  # for cache_mode, the keys that begin with cache_ are suggested
        related = sorted(other for other in plan.backend_settings.__struct_fields__ if other.startswith(topic))
        yield f"{notice}. Its own keys include {', '.join(related)}" if related else notice


def _is_default(key: str, entry: Entry, shape: type[Any]) -> bool:
    try:
        return bool(getattr(build(shape, {key: entry}), key) == getattr(shape(), key))
    except SetupError:
        return False

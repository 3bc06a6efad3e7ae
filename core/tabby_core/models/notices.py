"""Finds the settings of a model that the operator may not have meant, for its lines in the log.

TabbyAPI's sample config sets keys that are detected here, so a copied config can hide what a model is able to do.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import structs

from tabby_core.api import ModelFacts, SetupError
from tabby_core.config.entries import Entry, build
from tabby_core.config.settings import ModelSettings
from tabby_core.detection.format_choice import AUTO
from tabby_core.detection.reply_style import find_style
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.plan import ModelPlan
from tabby_core.plugins.loading import Plugins

_DETECTED_KEYS = ("tool_format", "reasoning", "reasoning_start_token", "reasoning_end_token")


def overridden_detections(plan: ModelPlan, facts: ModelFacts, chat: ChatSetup, plugins: Plugins) -> Iterator[str]:
    """Yield a sentence for each key that turns off or replaces something that the server would have detected."""
    settings, backend = plan.settings, plan.backend
    if plan.backend_settings.vision is False and backend and backend.has_vision(plan.source, plan.backend_settings):
        yield "vision is false, but the model can read images"
    if all(getattr(settings, key) == AUTO for key in _DETECTED_KEYS):
        return
    automatic = structs.replace(settings, **dict.fromkeys(_DETECTED_KEYS, AUTO))
    detected, style = find_style(plugins, facts, chat.probe, automatic, plan.switches), chat.style
    if detected.format and not style.format:
        yield f"tool_format is {settings.tool_format}, but the model writes its calls as {detected.format.name}"
    if detected.tags and style.tags != detected.tags:
        key = (
            "reasoning is false"
            if settings.reasoning is False
            else "reasoning_start_token or reasoning_end_token is set"
        )
        yield f"{key}, but the model reasons between {' and '.join(tag.strip() for tag in detected.tags)}"


def keys_of_other_backends(plan: ModelPlan, plugins: Plugins) -> Iterator[str]:
    """Yield a sentence for each key that only other backends than the model's have, unless its value is the default."""
    own = {*plan.backend_settings.__struct_fields__, *ModelSettings.__struct_fields__}
    for key, entry in plan.entries.items():
        owners = [backend for backend in plugins.backends.values() if key in backend.settings.__struct_fields__]
        if key in own or not owners or not plan.backend or any(_is_default(key, entry, one.settings) for one in owners):
            continue
        yield f"{entry.origin}: {key} has no effect on {plan.name}, because the {plan.backend.name} backend lacks it"


def _is_default(key: str, entry: Entry, shape: type[Any]) -> bool:
    try:
        return bool(getattr(build(shape, {key: entry}), key) == getattr(shape(), key))
    except SetupError:
        return False

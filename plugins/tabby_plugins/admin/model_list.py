"""Routes that describe the loaded models and list those that can be loaded.

As in TabbyAPI, only an admin sees models that are not loaded. No route here loads a model or keeps one loaded.
"""

from tabby_core.api import HttpRequest, JsonObject, ModelInfo, Models
from tabby_plugins.admin.model_choice import model_of
from tabby_plugins.admin.templates import template_name
from tabby_plugins.common.listings import card_of, list_of

# Front ends read these keys from every model, so they are sent even if the backend has no such setting.
_USUAL_PARAMETERS = {"cache_size": None, "cache_mode": None, "rope_scale": 1.0, "rope_alpha": 1.0, "chunk_size": None}


async def current(models: Models, request: HttpRequest) -> JsonObject:
    """Describe one model in TabbyAPI's shape: its settings, overridden by the values that are really in use."""
    model = await models.describe(model_of(request))
    draft = _draft_name(model)
    parameters = _USUAL_PARAMETERS | {key: value for key, value in model.settings.items() if value is not None}
    parameters |= {
        "max_seq_len": model.context_length,
        "max_batch_size": model.max_batch_size,
        "backend": model.backend,
        "tool_format": model.tool_format,
        "prompt_template": template_name(model),
        "prompt_template_content": model.template,
        "use_vision": "vision" in model.capabilities,
        "draft": card_of(draft) if draft else None,
    }
    return card_of(model.name) | {"parameters": parameters, "meta": {"n_ctx": model.context_length}}


async def listing(models: Models, request: HttpRequest) -> JsonObject:
    generating = [model for model in models.loaded() if "generate" in model.capabilities]
    cards = {model.name: card_of(model.name) | {"meta": {"n_ctx": model.context_length}} for model in generating}
    if request.access == "admin":
        cards |= {name: card_of(name) for name in models.available() if name not in cards}
    return list_of(cards.values())


async def drafts(models: Models, request: HttpRequest) -> JsonObject:
    names = list(filter(None, map(_draft_name, models.loaded())))
    if request.access == "admin":
        names += models.available()
    return list_of(map(card_of, dict.fromkeys(names)))


async def props(models: Models, request: HttpRequest) -> JsonObject:
    """Describe a model in llama-server's shape. `model_path` is only its name, to hide the server's folders."""
    model = await models.describe(model_of(request))
    return {
        "total_slots": model.max_batch_size,
        "model_path": model.name,
        "chat_template": model.template or "",
        "default_generation_settings": {"n_ctx": model.context_length},
        "modalities": {"vision": "vision" in model.capabilities},
    }


def _draft_name(model: ModelInfo) -> str | None:
    return model.settings.get("draft_model_name") if model.settings.get("draft_mode") == "model" else None

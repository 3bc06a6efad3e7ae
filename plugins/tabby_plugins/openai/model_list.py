"""Serves `GET /v1/models` and `GET /v1/models/{id}`, to OpenAI's clients and to Anthropic's."""

from datetime import UTC, datetime

from tabby_core.api import ApiError, HttpRequest, JsonObject, ModelInfo, Models
from tabby_plugins.common.listings import STARTED, card_of, list_of


async def list_models(models: Models, request: HttpRequest) -> JsonObject:
    """List each name that a request may ask for."""
    described = {info.name: info for info in await models.describe_all()}
    language_models = [info for info in described.values() if "generate" in info.capabilities]
    first = next(iter(language_models or described.values()), None)
    names = list(models.served())
    # A dummy name, such as gpt-3.5-turbo, is for clients that insist on it, and reaches the first language model.
    dummies = set(names) - set(models.available()) - described.keys()
    listing = list_of(_card(name, first if name in dummies else described.get(name), request) for name in names)
    if _speaks_anthropic(request):
        listing |= {"has_more": False, "first_id": names[0] if names else None, "last_id": names[-1] if names else None}
    return listing


async def retrieve_model(models: Models, request: HttpRequest) -> JsonObject:
    """Describe one model. An unknown name is a 404, even where a request to generate would reach the only model."""
    name = request.path_params["id"]
    listed = name if name in models.served() else models.resolve(name)
    if listed is None:
        message = f"there is no model {name!r:.200}: see /v1/models"
        raise ApiError(message, status=404, code="model_not_found", param="model")
    return _card(listed, await models.describe(listed), request)


def _speaks_anthropic(request: HttpRequest) -> bool:
    return "anthropic-version" in request.headers


def _card(name: str, model: ModelInfo | None, request: HttpRequest) -> JsonObject:
    """Return a model's entry, with more fields for Anthropic's clients. `model` is None if only its name is known."""
    card = card_of(name)
    if model and model.context_length:
        card |= {"max_model_len": model.context_length, "context_length": model.context_length}
    if not _speaks_anthropic(request):
        return card | ({"capabilities": sorted(model.capabilities)} if model else {})
    return card | {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(STARTED, UTC),
        "lifecycle": "active",
        "max_input_tokens": card.get("context_length"),
        "max_tokens": card.get("context_length"),
        "capabilities": _anthropic_capabilities(model.capabilities) if model else None,
    }


def _anthropic_capabilities(capabilities: frozenset[str]) -> JsonObject:
    """Return the object that Anthropic's SDKs expect, which must name the unsupported capabilities too."""
    unsupported = {"supported": False}
    reasoning = {"supported": "reasoning" in capabilities}
    thinking_types = dict.fromkeys(("adaptive", "between_tools", "enabled"), reasoning)
    thinking_types["disabled"] = {"supported": True}
    never_supported = ("async_tools", "batch", "citations", "code_execution", "context_management", "pdf_input")
    return {
        "image_input": {"supported": "vision" in capabilities},
        "structured_outputs": {"supported": "generate" in capabilities},
        "thinking": reasoning | {"types": thinking_types},
        "effort": reasoning | dict.fromkeys(("low", "medium", "high", "max"), reasoning),
        "server_tools": unsupported | {"code_execution": unsupported, "web_search": unsupported},
        **dict.fromkeys(never_supported, unsupported),
    }

"""Routes that describe the loaded models and list those that can be loaded.

As in TabbyAPI, only a caller with the admin key sees models that are not loaded. No route here loads a model
or keeps one loaded.
"""

import time
from collections.abc import Iterable

from tabby_core.api import HttpRequest, JsonObject, ModelInfo, Models, Route

# Front ends read these keys from every model, so they are sent even if the backend has no such setting.
_USUAL_PARAMETERS = {"cache_size": None, "cache_mode": None, "rope_scale": 1.0, "rope_alpha": 1.0, "chunk_size": None}


class ModelListRoutes:
    """The handlers that list and describe models. `tabby_routes` makes one, and it runs on the event loop."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/model", self.current, "user"),
            Route("GET", "/v1/model/list", self.listing, "user"),
            Route("GET", "/v1/model/draft/list", self.drafts, "user"),
            Route("GET", "/props", self.props, "user"),
        ]

    async def current(self, request: HttpRequest) -> JsonObject:
        """Describe one model in TabbyAPI's shape: its settings, overridden by the values that are really in use."""
        model = await self._models.describe(request.query.get("model", ""))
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
            "draft": self._card(draft) if draft else None,
        }
        return self._card(model.name) | {"parameters": parameters, "meta": {"n_ctx": model.context_length}}

    async def listing(self, request: HttpRequest) -> JsonObject:
        generating = [model for model in self._models.loaded() if "generate" in model.capabilities]
        cards = {model.name: self._card(model.name) | {"meta": {"n_ctx": model.context_length}} for model in generating}
        if request.access == "admin":
            cards |= {name: self._card(name) for name in self._models.available() if name not in cards}
        return _list_of(cards.values())

    async def drafts(self, request: HttpRequest) -> JsonObject:
        names = list(filter(None, map(_draft_name, self._models.loaded())))
        if request.access == "admin":
            names += self._models.available()
        return _list_of(map(self._card, dict.fromkeys(names)))

    async def props(self, request: HttpRequest) -> JsonObject:
        """Describe a model in llama-server's shape. `model_path` is only its name, to hide the server's folders."""
        model = await self._models.describe(request.query.get("model", ""))
        return {
            "total_slots": model.max_batch_size,
            "model_path": model.name,
            "chat_template": model.template or "",
            "default_generation_settings": {"n_ctx": model.context_length},
            "modalities": {"vision": "vision" in model.capabilities},
        }

    def _card(self, name: str) -> JsonObject:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "tabby-core"}


def template_name(model: ModelInfo) -> str | None:
    return model.template_name or ("default" if model.template else None)


def _draft_name(model: ModelInfo) -> str | None:
    return model.settings.get("draft_model_name") if model.settings.get("draft_mode") == "model" else None


def _list_of(cards: Iterable[JsonObject]) -> JsonObject:
    return {"object": "list", "data": list(cards)}

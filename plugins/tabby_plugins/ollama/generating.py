"""Serves /api/chat and /api/generate. A request with nothing to answer only loads or unloads its model."""

import time

from msgspec import structs

from tabby_core.api import ApiError, Conversation, EventStream, HttpRequest, ModelInfo, Models, Services
from tabby_plugins.ollama.request import ChatRequest, GenerateRequest
from tabby_plugins.ollama.wire import answering_name, single_reply
from tabby_plugins.ollama.writer import ReplyWriter, envelope


async def answer(services: Services, http: HttpRequest) -> object:
    started = time.monotonic()
    body: ChatRequest | GenerateRequest = http.body
    if body.is_empty:
        return await _load_or_unload(services.models, body, is_admin=http.access == "admin")
    request = body.translate()
    # The kind of model is checked first, so that a wrong request does not load one model in place of another.
    described = await services.models.describe(request.model, "generate")
    model = await services.models.get(described.name)
    loaded = time.monotonic()
    prompt = request.prompt
    if isinstance(prompt, Conversation) and prompt.thinking is None and _thinks_unasked(model):
        request = structs.replace(request, prompt=structs.replace(prompt, thinking=True))
    writer = ReplyWriter(await services.generate(request), body, started, loaded)
    return await writer.collect() if body.stream is False else EventStream(writer.stream(), json_lines=True)


def _thinks_unasked(model: ModelInfo) -> bool:
    """In Ollama, a model that can think does so by default. A default in the operator's config still comes first."""
    defaults = model.settings.get("template_vars_default") or {}
    return "reasoning" in model.capabilities and not any("think" in name or "reasoning" in name for name in defaults)


async def _load_or_unload(models: Models, body: ChatRequest | GenerateRequest, *, is_admin: bool) -> object:
    if body.asks_to_unload:
        model = await models.describe(body.model or "")
        if model.loaded and not is_admin:  # other people may be using the model
            message = f"'{model.name}' stays loaded, because only the admin key may unload a model"
            raise ApiError(message, status=403, code="admin_key_required", param="keep_alive")
        if model.loaded:
            await models.unload(model.name, may_return=True)
    else:
        model = await models.get(body.model or "")
    reply = envelope(answering_name(body.model, model.name), done=True) | body.output_fields("", "", [])
    return single_reply(reply | {"done_reason": "unload" if body.asks_to_unload else "load"}, body.stream)

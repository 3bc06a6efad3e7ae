"""Serves /api/chat and /api/generate. A request with nothing to answer only loads or unloads its model."""

import time

from tabby_core.api import ApiError, EventStream, GenerationRequest, HttpRequest, RawPrompt, Services
from tabby_plugins.ollama.request import ChatRequest, GenerateRequest
from tabby_plugins.ollama.wire import answering_name, single_reply
from tabby_plugins.ollama.writer import ReplyWriter, envelope


async def answer(services: Services, http: HttpRequest) -> object:
    started = time.monotonic()
    body: ChatRequest | GenerateRequest = http.body
    if body.is_empty:
        return await _load_or_unload(services, body, is_admin=http.access == "admin")
    writer = ReplyWriter(await services.generate(body.translate()), body, started)
    return await writer.collect() if body.stream is False else EventStream(writer.stream(), json_lines=True)


async def _load_or_unload(services: Services, body: ChatRequest | GenerateRequest, *, is_admin: bool) -> object:
    """Answer a request without a prompt. As in Ollama, it loads the model, or with `keep_alive: 0` unloads it."""
    model = await services.models.describe(body.model or "")
    if body.asks_to_unload:
        if model.loaded and not is_admin:  # other people may be using the model
            message = f"'{model.name}' stays loaded, because only the admin key may unload a model"
            raise ApiError(message, status=403, code="admin_key_required", param="keep_alive")
        if model.loaded:
            await services.models.unload(model.name, may_return=True)
    elif "generate" in model.capabilities:  # asking for a prompt loads the model only if the request filters allow it
        await services.prompt(GenerationRequest(prompt=RawPrompt(), model=body.model or ""))
    else:
        await services.models.get(model.name)
    reply = envelope(answering_name(body.model, model.name), done=True)
    reply |= body.output_fields(content="", thinking="", calls=[])
    return single_reply(reply | {"done_reason": "unload" if body.asks_to_unload else "load"}, body.stream)

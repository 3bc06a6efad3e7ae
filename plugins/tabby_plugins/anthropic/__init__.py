"""Anthropic's Messages API: POST /v1/messages and /v1/messages/count_tokens."""

from functools import partial

from tabby_core.api import ApiError, EventStream, HttpRequest, JsonObject, Route, Services, hookimpl
from tabby_plugins.anthropic.errors import anthropic_error
from tabby_plugins.anthropic.request import MessagesRequest
from tabby_plugins.anthropic.writer import MessageWriter


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    handlers = {"/v1/messages": _create_message, "/v1/messages/count_tokens": _count_tokens}
    return [
        Route("POST", path, partial(handler, services), "user", MessagesRequest, anthropic_error)
        for path, handler in handlers.items()
    ]


async def _create_message(services: Services, request: HttpRequest) -> object:
    body: MessagesRequest = request.body
    writer = MessageWriter(await services.generate(body.translate()), body)
    return EventStream(writer.stream()) if body.stream else await writer.collect()


async def _count_tokens(services: Services, request: HttpRequest) -> JsonObject:
    body: MessagesRequest = request.body
    prompt = await services.prompt(body.translate())
    if prompt.token_ids is None:
        raise ApiError("tokens cannot be counted, as this model's folder has no tokenizer.json")
    return {"input_tokens": len(prompt.token_ids)}

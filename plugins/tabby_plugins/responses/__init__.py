"""OpenAI's Responses API, without stored state: POST /v1/responses."""

import asyncio
from functools import partial

from tabby_core.api import ApiError, EventStream, HttpRequest, JsonObject, Route, Services, hookimpl, openai_error
from tabby_plugins.responses.request import ResponsesRequest
from tabby_plugins.responses.writer import ResponseWriter

_FIELD_NAMES = {"messages": "input", "logprobs": "top_logprobs"}


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    return [Route("POST", "/v1/responses", partial(_respond, services), "user", ResponsesRequest, _error)]


async def _respond(services: Services, request: HttpRequest) -> object:
    body: ResponsesRequest = request.body
    wanted, declared_tools = await asyncio.to_thread(body.translate)  # a custom tool's grammar may take a while
    generation = await services.generate(wanted)
    writer = ResponseWriter(
        generation,
        body.echo(declared_tools),
        declared_tools,
        seals_reasoning=body.wants_sealed_reasoning,
        summarises=body.wants_summary,
    )
    return EventStream(writer.stream()) if body.stream else await writer.collect()


def _error(error: ApiError) -> JsonObject:
    """Return an error in OpenAI's shape. The core names fields as in chat completions, so `param` is translated."""
    if error.param not in _FIELD_NAMES:
        return openai_error(error)
    return openai_error(ApiError(error.message, status=error.status, code=error.code, param=_FIELD_NAMES[error.param]))

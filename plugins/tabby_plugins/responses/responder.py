"""Serves `POST /v1/responses`: completes the history from the store, generates the response, and stores it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec import structs

from tabby_core.api import ContextOverflowError, EventStream, HttpRequest, JsonObject, Services, run_in_worker
from tabby_plugins.common.counting import count_prompt
from tabby_plugins.responses.codex import CodexCompaction, as_request_to_compact
from tabby_plugins.responses.request import ResponsesRequest
from tabby_plugins.responses.store import ResponseStore
from tabby_plugins.responses.stored import earlier_items, without_references
from tabby_plugins.responses.writer import ResponseWriter, empty_stream, new_response


class Responder:
    """Creates responses, and counts their input."""

    def __init__(self, services: Services, store: ResponseStore) -> None:
        self._services = services
        self._store = store
        self._codex = CodexCompaction()

    async def respond(self, request: HttpRequest) -> object:
        body, earlier = await self._completed(request)
        history = [*earlier, *body.input_items]
        wanted, declared_tools = await run_in_worker(body.translate, earlier)  # a tool's grammar may take a while
        echo = body.echo(declared_tools)
        try:
            generation = await self._services.generate(wanted)
        except ContextOverflowError as error:
            if not (body.stream and self._codex.should_compact(request, history, error.message)):
                raise
            model = await self._services.models.describe(wanted.model, "generate")
            return EventStream(empty_stream(as_request_to_compact(new_response(model.name, echo))))
        echo["store"] = body.store is not False and self._store.settings.enabled
        writer = ResponseWriter(generation, body, declared_tools, echo)
        if body.stream:
            return EventStream(self._stream(writer, request, history))
        await writer.collect()
        await self._save(request, history, writer.response)
        return writer.response

    async def count_input_tokens(self, request: HttpRequest) -> JsonObject:
        body, earlier = await self._completed(request)
        wanted, _ = await run_in_worker(body.translate, earlier)
        return {"object": "response.input_tokens", "input_tokens": await count_prompt(self._services, wanted)}

    async def _completed(self, request: HttpRequest) -> tuple[ResponsesRequest, list[JsonObject]]:
        """Return the body with its references and updates applied, and the items of the response that it continues."""
        body: ResponsesRequest = request.body
        earlier = await earlier_items(self._store, request.key_id, body.previous_response_id)
        body = structs.replace(body, input=await without_references(self._store, request.key_id, body.input_items))
        return body.updated(earlier), earlier

    async def _stream(
        self, writer: ResponseWriter, request: HttpRequest, history: list[JsonObject]
    ) -> AsyncGenerator[bytes, None]:
        """Yield the stream, and store the response however it ends. `history` has all the items that it answers."""
        response = writer.response
        try:
            async with aclosing(writer.stream()) as stream:
                async for frames in stream:
                    yield frames
        except BaseException:
            # A client that stops a reply still has the ids of its items, and refers to them in the next request.
            writer.cancel()
            if response["store"]:
                self._store.save(request.key_id, history, response)
            raise
        await self._save(request, history, response)  # the client's next request follows the last event at once
        if writer.is_context_full and self._codex.should_compact(request, history, "The reply filled the context."):
            response = as_request_to_compact(response)
        yield writer.ending(response)

    async def _save(self, request: HttpRequest, history: list[JsonObject], response: JsonObject) -> None:
        """Store the response if it says `store: true`. If that fails, it is still sent, and says `store: false`."""
        if response["store"]:
            saving = asyncio.wrap_future(self._store.save(request.key_id, history, response))
            response["store"] = await asyncio.shield(saving)  # it is stored even if the client leaves now

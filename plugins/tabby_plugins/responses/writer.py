"""Converts a generation's events to a response. An unstreamed response is the object that ends the stream."""

import secrets
import time
from collections.abc import AsyncGenerator

from tabby_core.api import (
    ApiError,
    Arguments,
    CallEnd,
    CallStart,
    Content,
    Event,
    Finish,
    Generation,
    JsonObject,
    Logprobs,
    Reasoning,
    TokenLogprob,
    Usage,
    openai_error,
)
from tabby_plugins.responses.items import (
    CallItem,
    CustomCallItem,
    EventBuffer,
    MessageItem,
    OutputItem,
    ReasoningItem,
    Status,
    SummarisedReasoningItem,
)
from tabby_plugins.responses.request import ResponsesRequest
from tabby_plugins.responses.tools import DeclaredTools


class ResponseWriter:
    """Writes one response, whole or as a stream."""

    def __init__(
        self, generation: Generation, request: ResponsesRequest, declared_tools: DeclaredTools, echo: JsonObject
    ) -> None:
        self.response = new_response(generation.model, echo)
        self.is_context_full = False  # that has ended the reply
        self._generation = generation
        self._request = request
        self._declared_tools = declared_tools
        self._frames = EventBuffer()
        self._item: OutputItem | None = None  # the one that is open
        self._logprobs: list[TokenLogprob] = []  # they come just before the event that their tokens made
        self._failure: ApiError | None = None

    async def collect(self) -> None:
        async for events in self._generation:
            self._write(events)

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Yield the stream's events until `response` is finished. `ending` gives those that remain."""
        self._frames.add("response.created", response=self.response)
        self._frames.add("response.in_progress", response=self.response)
        yield self._frames.take()
        try:
            async for events in self._generation:
                if written := self._write(events):
                    yield written
        except ApiError as error:
            self._failure = error
            self.is_context_full = error.code == "context_length_exceeded"
            self._break_off(status="failed", error={"code": _failure_code(error), "message": error.message})

    def ending(self, response: JsonObject) -> bytes:
        """Return the stream's last events, which send this as the finished response."""
        # An error is reported twice: the SDK raises on the `error` event, and Codex reads the later `response.failed`.
        if (error := self._failure) and response["status"] == "failed":
            self._frames.add("error", code=error.code, message=error.message, param=error.param, **openai_error(error))
        self._frames.add(f"response.{response['status']}", response=response)
        return self._frames.take()

    def cancel(self) -> None:
        """End the response of a client that has left, unless the model had finished."""
        if self.response["status"] == "in_progress":
            self._break_off(status="cancelled")

    def _write(self, events: list[Event]) -> bytes:
        """Add the events to the response, and return their encoded server-sent events."""
        for event in events:
            item = self._item
            if type(event) is Content:
                if not isinstance(item, MessageItem):
                    item = MessageItem(self._frames)
                    self._open(item)
                if self._logprobs:
                    item.extend_scored(event.text, self._logprobs)
                else:
                    item.extend(event.text)
            elif type(event) is Reasoning:
                if not isinstance(item, ReasoningItem):
                    kind = SummarisedReasoningItem if self._request.wants_summary else ReasoningItem
                    item = kind(self._frames, sealed=self._request.wants_sealed_reasoning)
                    self._open(item)
                item.extend(event.text)
            elif type(event) is Arguments:
                assert item
                item.extend(event.text)
            elif type(event) is Logprobs:
                self._logprobs += event.tokens
                continue
            else:
                self._write_border(event)
            self._logprobs.clear()  # only the answer's text reports them
        return self._frames.take()

    def _write_border(self, event: Event) -> None:
        """Handle an event that opens or closes an item, or that ends the response."""
        match event:
            case CallStart():
                if isinstance(self._item, MessageItem):
                    self._item.precedes_call = True
                client_tool = self._declared_tools.client_tool(event.name)
                kind = CustomCallItem if client_tool.free_text else CallItem
                self._open(kind(self._frames, event.id, client_tool))
            case CallEnd(status="abandoned"):  # the output was cut off inside the call
                # No `output_item.done` is sent, because agents run any call that arrives in that event.
                self._item = None
            case CallEnd():  # it is complete, or the model broke its syntax
                self._close("completed" if event.status == "complete" else "incomplete")
            case Finish():
                status: Status = "incomplete" if event.reason == "length" else "completed"
                self.is_context_full = event.is_context_full
                self._close(status)
                self.response.update(event.extra_fields(), status=status, usage=usage_object(event.usage))
                if status == "completed":
                    self.response["completed_at"] = int(time.time())
                else:
                    self.response["incomplete_details"] = {"reason": "max_output_tokens"}

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._item = item
        item.open()

    def _close(self, status: Status) -> None:
        if self._item:
            self.response["output"].append(self._item.close(status))
            self._item = None

    def _break_off(self, **fields: object) -> None:
        """End the response early. It keeps unfinished text, but no unfinished call."""
        if self._item and not isinstance(self._item, CallItem):
            self.response["output"].append(self._item.so_far())
        self.response.update(fields)


def new_response(model: str, echo: JsonObject) -> JsonObject:
    return {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        **echo,
    }


async def empty_stream(response: JsonObject) -> AsyncGenerator[bytes, None]:
    frames = EventBuffer()
    frames.add("response.created", response=response | {"status": "in_progress", "usage": None})
    frames.add(f"response.{response['status']}", response=response)
    yield frames.take()


def _failure_code(error: ApiError) -> str:
    if error.code == "context_length_exceeded":
        return error.code
    if error.status >= 500:
        return "server_error"
    return "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"


def usage_object(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

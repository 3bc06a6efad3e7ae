"""Converts a generation's events to Ollama's reply, either whole or as lines of JSON."""

import time
from collections.abc import AsyncGenerator

import msgspec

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
    Reply,
    json_line,
)
from tabby_plugins.ollama.request import ChatRequest, GenerateRequest
from tabby_plugins.ollama.wire import answering_name, nanoseconds, timestamp

_QUOTED_CHARACTERS = 2000  # how much of a broken call its error shows


def envelope(model: str, *, done: bool) -> JsonObject:
    return {"model": model, "created_at": timestamp(time.time()), "done": done}


class ReplyWriter:
    """Writes one reply. `started` is the time, from `time.monotonic`, at which the request came."""

    def __init__(self, generation: Generation, request: ChatRequest | GenerateRequest, started: float) -> None:
        self._generation = generation
        self._request = request
        self._started = started
        self._first_output: float | None = None
        self._unsent: list[Event] = []  # the text and logprobs that have come since the last line
        self._unsent_calls: list[JsonObject] = []
        self._answer: list[str] = []  # the content of the lines so far
        self._call = CallStart(id="", name="")  # the latest call
        self._arguments: list[str] = []
        self._call_count = 0
        self._broken_call: ApiError | None = None  # the error for the first call that broke its syntax
        self._finish = Finish("stop")

    async def collect(self) -> JsonObject:
        async for events in self._generation:
            self._read(events)
        return self._last_line()

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Yield the lines. The last has no output, since some clients stop reading when they see `done`."""
        async for events in self._generation:
            self._read(events)
            if self._unsent or self._unsent_calls:
                yield json_line(self._line(done=False))
        yield json_line(self._last_line())

    def _read(self, events: list[Event]) -> None:
        """Note the events for the next line. Ollama sends only whole calls, so one that was cut off is dropped."""
        self._first_output = self._first_output or time.monotonic()
        for event in events:
            match event:
                case Content() | Reasoning() | Logprobs():
                    self._unsent.append(event)
                case Arguments():
                    self._arguments.append(event.text)
                case CallStart():
                    self._call = event
                    self._arguments = []
                case CallEnd(status="complete"):
                    self._unsent_calls.append(self._finished_call())
                case CallEnd(status="broken"):
                    self._broken_call = self._broken_call or self._broken_call_error()
                case Finish():
                    self._finish = event

    def _finished_call(self) -> JsonObject:
        # A model may spread its JSON over several lines. Formatting puts it on one, and keeps each number's digits.
        arguments = msgspec.Raw(msgspec.json.format("".join(self._arguments), indent=-1))
        function = {"index": self._call_count, "name": self._call.name, "arguments": arguments}
        self._call_count += 1
        return {"id": self._call.id, "function": function}

    def _broken_call_error(self) -> ApiError:
        """A call's `arguments` must be an object, so a broken call can only be reported as an error, as in Ollama."""
        written = "".join(self._arguments)[:_QUOTED_CHARACTERS]
        message = f"error parsing tool call: the model broke off its call of '{self._call.name}' after: {written}"
        return ApiError(message, status=502, code="malformed_tool_call")

    def _line(self, *, done: bool) -> JsonObject:
        """Return a line with the output that has not been sent yet, and count that as sent."""
        unsent = Reply.of(self._unsent)
        self._answer.append(unsent.content)
        line = envelope(answering_name(self._request.model, self._generation.model), done=done)
        line |= self._request.output_fields(unsent.content, unsent.reasoning, self._unsent_calls)
        if unsent.logprobs:
            line["logprobs"] = [token.as_json() for token in unsent.logprobs]
        self._unsent, self._unsent_calls = [], []
        return line

    def _last_line(self) -> JsonObject:
        if self._broken_call:
            raise self._broken_call
        now = time.monotonic()
        usage = self._finish.usage
        loading = self._generation.seconds_loading
        first_output = self._first_output or now
        return self._line(done=True) | {
            "done_reason": "length" if self._finish.reason == "length" else "stop",
            "total_duration": nanoseconds(now - self._started),
            "load_duration": nanoseconds(loading),
            "prompt_eval_count": usage.prompt_tokens,
            # Clients divide the counts by the two durations of evaluation, so neither is ever zero.
            "prompt_eval_duration": max(nanoseconds(first_output - self._started - loading), 1),
            "eval_count": usage.completion_tokens,
            "eval_duration": max(nanoseconds(now - first_output), 1),
            **self._request.closing_fields("".join(self._answer)),
            **self._finish.extra_fields(),
        }

"""Serves `POST /v1/chat/completions`, as one JSON response or as a stream of chunks."""

import itertools
from collections.abc import Collection, Iterable

import msgspec

from tabby_core.api import (
    Arguments,
    CallEnd,
    CallStart,
    Content,
    ContextOverflowError,
    Event,
    EventStream,
    Finish,
    HttpRequest,
    JsonObject,
    Logprobs,
    Reasoning,
    Reply,
    Services,
    TokenLogprob,
)
from tabby_plugins.openai import choices
from tabby_plugins.openai.chat_request import ChatRequest
from tabby_plugins.openai.custom_calls import custom_call, message_of
from tabby_plugins.openai.opencode import OpencodeCompaction, with_readable_overflow

_encode = msgspec.json.Encoder().encode


async def complete_chat(services: Services, request: HttpRequest, opencode: OpencodeCompaction) -> object:
    body: ChatRequest = request.body
    count = body.n or 1
    wanted = body.request(await body.conversation(), logprobs=body.alternatives)
    try:
        generations = await services.generate_many([wanted], count)
    except ContextOverflowError as error:
        if stream := opencode.reply(request, error):  # an empty reply that makes that agent compact its history
            return EventStream(stream)
        raise
    if body.stream:
        head = choices.envelope("chatcmpl", "chat.completion.chunk", generations[0].model)
        writers = [_ChunkWriter(head, index, body.custom_tools) for index in range(count)]
        roles = b"".join(writer.frame({"role": "assistant"}) for writer in writers)  # each choice's first chunk
        stream = choices.stream(generations, [writer.write for writer in writers], head, body, first=roles)
        return EventStream(with_readable_overflow(request, stream))
    replies = await choices.collect(generations)
    return choices.envelope("chatcmpl", "chat.completion", generations[0].model) | {
        "choices": [
            {
                "index": index,
                "message": message_of(reply, body.custom_tools),
                "logprobs": None if body.alternatives is None else _logprobs(reply.logprobs),
                "finish_reason": reply.finish.reason,
                **reply.finish.extra_fields(),
            }
            for index, reply in enumerate(replies)
        ],
        "usage": choices.total_usage([reply.finish.usage for reply in replies], count),
    }


class _ChunkWriter:
    """Encodes one choice as chunks. Chunks of text differ only in that text, so the rest is an encoded template."""

    def __init__(self, head: JsonObject, index: int, custom_tools: Collection[str]) -> None:
        # Every chunk starts with the fields of `head`, without its closing brace, and goes up to the delta's value.
        self._start = b'data: %b,"choices":[{"index":%d,"delta":' % (_encode(head)[:-1], index)
        self._call_indexes = itertools.count()
        self._logprobs: list[TokenLogprob] = []  # they wait for the next chunk
        self._content = self._template(b'{"content":%b}')
        self._reasoning = self._template(b'{"reasoning_content":%b}')
        self._arguments = b""  # the template for the open call
        self._custom_tools = custom_tools
        self._custom_call: list[Event] = []  # the events of an open call of a custom tool, which wait for its end

    def write(self, events: list[Event]) -> bytes:
        """Return the chunks for a batch of events. The frequent kinds of event are tested for first."""
        frames = []
        for event in events:
            if type(event) is Content:
                frame = self._content % _encode(event.text)
            elif type(event) is Arguments and not self._custom_call:
                frame = self._arguments % _encode(event.text)
            elif type(event) is Reasoning:
                frame = self._reasoning % _encode(event.text)
            else:
                frame = self._write_rare(event)
                if not frame:
                    continue
            if self._logprobs:  # reopen the chunk's choice, to add them to it
                unclosed = frame.removesuffix(b"}]}\n\n")
                frame = b'%b,"logprobs":%b}]}\n\n' % (unclosed, _encode(_logprobs(self._logprobs)))
                self._logprobs = []
            frames.append(frame)
        return b"".join(frames)

    def frame(self, delta: JsonObject, finish_reason: str | None = None, extra: bytes = b"") -> bytes:
        return b'%b%b,"finish_reason":%b%b}]}\n\n' % (self._start, _encode(delta), _encode(finish_reason), extra)

    def _write_rare(self, event: Event) -> bytes:
        """Return the chunk for any other event, or no bytes if the event has no chunk of its own."""
        match event:
            case CallStart() if event.name in self._custom_tools:
                self._custom_call = [event]
            case Arguments():
                self._custom_call.append(event)
            case CallEnd() if self._custom_call:
                finished_calls = Reply.of([*self._custom_call, event]).calls
                self._custom_call = []
                if finished_calls:  # a call that was cut off is dropped
                    call = {"index": next(self._call_indexes)} | custom_call(finished_calls[0])
                    return self.frame({"tool_calls": [call]})
            case CallStart():
                index = next(self._call_indexes)
                self._arguments = self._template(b'{"tool_calls":[{"index":%d,"function":{"arguments":%%b}}]}' % index)
                function = {"name": event.name, "arguments": ""}
                call = {"index": index, "id": event.id, "type": "function", "function": function}
                return self.frame({"tool_calls": [call]})
            case Finish():
                members = _encode(event.extra_fields())[1:-1]  # without the braces
                return self.frame({}, event.reason, b"," + members if members else b"")
            case Logprobs():
                self._logprobs += event.tokens
        return b""

    def _template(self, delta: bytes) -> bytes:
        return self._start.replace(b"%", b"%%") + delta + b',"finish_reason":null}]}\n\n'


def _logprobs(tokens: Iterable[TokenLogprob]) -> JsonObject:
    return {"content": [token.as_json() for token in tokens]}

"""The model that answers in a chat, which this process has loaded or a running server has. It raises `ApiError`."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, closing, suppress
from typing import TYPE_CHECKING

import msgspec

from tabby_core.api import (
    ApiError,
    Content,
    Conversation,
    Event,
    Finish,
    GenerationRequest,
    JsonObject,
    Message,
    ModelInfo,
    Reasoning,
    Services,
    Usage,
)

if TYPE_CHECKING:
    from tabby_core.cli.servers.finding import ServedModel


class LocalSpeaker:
    """A model in this process."""

    def __init__(self, services: Services, model: ModelInfo) -> None:
        self.name, self.place = model.name, f"on {model.backend}"
        self.context_length, self.capabilities = model.context_length, model.capabilities
        self._services = services
        self._has_tokenizer = model.has_tokenizer

    async def count(self, messages: Sequence[Message], thinking: bool | None) -> int | None:
        """Return how many tokens the prompt has, or None if they cannot be counted."""
        if not self._has_tokenizer:
            return None
        return len((await self._services.prompt(self._request(messages, thinking))).token_ids or [])

    async def reply(self, messages: Sequence[Message], thinking: bool | None) -> AsyncGenerator[Event, None]:
        """Yield the reply's events. Closing this stops the model."""
        with closing(await self._services.generate(self._request(messages, thinking))) as generation:
            async for batch in generation:
                for event in batch:
                    yield event

    def _request(self, messages: Sequence[Message], thinking: bool | None) -> GenerationRequest:
        return GenerationRequest(prompt=Conversation(messages=list(messages), thinking=thinking), model=self.name)


class ServedSpeaker:
    """A model of a running server, which is asked through OpenAI's route."""

    def __init__(self, served: "ServedModel") -> None:
        self._client, card = served
        self.name, self.place = card.id, f"at {self._client.url}"
        self.context_length, self.capabilities = card.context_length, card.capabilities

    async def count(self, messages: Sequence[Message], thinking: bool | None) -> int | None:
        with suppress(ApiError):  # the model has no tokenizer, or the reply will meet the same fault
            body = self._body(thinking) | {"text": list(map(_as_json, messages))}
            return int((await self._client.post("/v1/token/encode", body))["length"])
        return None

    async def reply(self, messages: Sequence[Message], thinking: bool | None) -> AsyncGenerator[Event, None]:
        body = self._body(thinking) | {"messages": list(map(_as_json, messages))}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        reason = None
        usage = Usage()
        async with aclosing(self._client.events("/v1/chat/completions", body)) as chunks:
            async for chunk in chunks:
                if chunk.get("usage"):
                    usage = msgspec.convert(chunk["usage"], Usage)
                for choice in chunk["choices"]:
                    reason = choice["finish_reason"] or reason
                    if text := choice["delta"].get("reasoning_content"):
                        yield Reasoning(text)
                    if text := choice["delta"].get("content"):
                        yield Content(text)
        if reason is None:
            raise ApiError(f"the server {self.place} has stopped in mid-reply", status=502)
        yield Finish(reason, usage)

    def _body(self, thinking: bool | None) -> JsonObject:
        return {"model": self.name} | ({} if thinking is None else {"enable_thinking": thinking})


Speaker = LocalSpeaker | ServedSpeaker


def _as_json(message: Message) -> JsonObject:
    return {"role": message.role, "content": message.content, "reasoning_content": message.reasoning or None}

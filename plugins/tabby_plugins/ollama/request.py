"""The bodies of /api/chat and /api/generate, and their translation to a `GenerationRequest`."""

import re
from typing import Annotated

from msgspec import Meta, structs

from tabby_core.api import (
    ApiError,
    Conversation,
    ExtraFields,
    GenerationRequest,
    JsonObject,
    Message,
    RawPrompt,
    Span,
    read_field,
    unsupported_field,
)
from tabby_plugins.ollama.context import read_context, write_context
from tabby_plugins.ollama.history import ChatMessage, attachments, read_messages
from tabby_plugins.ollama.options import Options
from tabby_plugins.ollama.tools import DeclaredTool

_ZERO_DURATION = re.compile(r"[+-]?(?:[0.]++[nuµmsh]*+)++")  # such as "0", "0s" or "0h0m0s"
# A Go template that prints the prompt and nothing else. Ollama ends a template at `.Response`.
_ONLY_THE_PROMPT = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}(\{\{-?\s*\.Response\s*-?\}\})?")


class _CommonFields(ExtraFields, kw_only=True):
    """The fields that both routes take. `think` and `format` come from `ExtraFields`."""

    model: str | None = None
    stream: bool | None = None  # only false turns streaming off
    options: JsonObject | None = None
    keep_alive: float | str | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None

    @property
    def asks_to_unload(self) -> bool:
        duration = self.keep_alive
        return bool(_ZERO_DURATION.fullmatch(duration)) if isinstance(duration, str) else duration == 0

    def _request(self, prompt: Conversation | RawPrompt) -> GenerationRequest:
        # A count may be written as 40.0, since some clients keep all numbers as floats.
        request = read_field(self.options or {}, Options, "options", strict=False).request(prompt)
        alternatives = (self.top_logprobs or 0) if self.logprobs else None
        return structs.replace(request, model=self.model or "", constraint=self.constraint(), logprobs=alternatives)


class ChatRequest(_CommonFields, kw_only=True):
    """The body of `POST /api/chat`."""

    messages: list[ChatMessage] | None = None
    tools: list[DeclaredTool] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def translate(self) -> GenerationRequest:
        messages = list(read_messages(self.messages or []))
        last = messages[-1]
        conversation = Conversation(
            messages=messages,
            tools=tuple(tool.translate() for tool in self.tools or ()),
            continue_final_message=last.role == "assistant" and not last.calls,  # it is the start of the reply
            thinks_by_default=True,  # as in Ollama, a model that can reason does so by default
        )
        return self._request(self.with_thinking(conversation))

    def output_fields(self, content: str, thinking: str, calls: list[JsonObject]) -> JsonObject:
        """Return the fields in which this route's reply holds the model's output."""
        optional = {key: value for key, value in {"thinking": thinking, "tool_calls": calls}.items() if value}
        return {"message": {"role": "assistant", "content": content, **optional}}

    def closing_fields(self, _answer: str) -> JsonObject:
        return {}


class GenerateRequest(_CommonFields, kw_only=True):
    """The body of `POST /api/generate`."""

    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    suffix: str | None = None
    raw: bool | None = None
    template: str | None = None
    context: list[int] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def translate(self) -> GenerationRequest:
        self._refuse_unsupported()
        if self._is_raw or self.suffix:
            return self._request(RawPrompt((Span(self.prompt or "", trusted=self._is_raw),), suffix=self.suffix or ""))
        return self._request(self.with_thinking(Conversation(messages=self._messages(), thinks_by_default=True)))

    def closing_fields(self, answer: str) -> JsonObject:
        """Return the fields that only this route's last line has."""
        if self._is_raw or self.suffix:
            return {}
        return {"context": write_context([*self._messages(), Message("assistant", answer)])}

    def output_fields(self, content: str, thinking: str, calls: list[JsonObject]) -> JsonObject:
        return {"response": content, "thinking": thinking} if thinking else {"response": content}

    @property
    def _is_raw(self) -> bool:
        return bool(self.raw or _ONLY_THE_PROMPT.fullmatch(self.template or ""))

    def _messages(self) -> list[Message]:
        messages = read_context(self.context) if self.context else []
        if self.system:
            messages = [Message("system", self.system), *(message for message in messages if message.role != "system")]
        return [*messages, Message("user", self.prompt or "", attachments=attachments(self.images, "images"))]

    def _refuse_unsupported(self) -> None:
        """Refuse a Go template, and the fields that need the chat template in a request that skips it."""
        if self.template and not _ONLY_THE_PROMPT.fullmatch(self.template):
            reason = "this server does not run Go templates; send the finished prompt with raw: true"
            raise unsupported_field("template", reason)
        why_raw = "raw" if self.raw else "a template that prints only the prompt"
        if self._is_raw and self.system:
            raise ApiError(f"system cannot be used with {why_raw}: write it into the prompt", param="system")
        if (self._is_raw or self.suffix) and (self.images or self.context):
            field = "images" if self.images else "context"
            cause = why_raw if self._is_raw else "suffix"
            raise ApiError(f"{field} cannot be used with {cause}, which skips the chat template", param=field)

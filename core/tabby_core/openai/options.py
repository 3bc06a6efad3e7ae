"""The fields that chat completions and text completions share."""

from typing import Annotated

from msgspec import Meta, Struct, structs

from tabby_core.api import Conversation, GenerationRequest, RawPrompt, SamplerFields

MAX_LOGPROBS = 20


class StreamOptions(Struct):
    """The `stream_options` of a request."""

    include_usage: bool | None = None


class CompletionOptions(SamplerFields, kw_only=True):
    """The base of both request bodies."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def request(self, prompt: Conversation | RawPrompt, logprobs: int | None) -> GenerationRequest:
        return structs.replace(self.generation_request(prompt), model=self.model or "", logprobs=logprobs)

"""The fields that chat completions and text completions share."""

from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from tabby_core.api import Conversation, GenerationRequest, RawPrompt
from tabby_plugins.common.llama_fields import LlamaServerFields

MAX_LOGPROBS = 20


class StreamOptions(Struct):
    """The `stream_options` of a request."""

    include_usage: bool | None = None


class CompletionOptions(LlamaServerFields, kw_only=True):
    """The base of both request bodies."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n_predict: Any = None  # llama-server's name for `max_tokens`; it counts only if that is not set

    def request(self, prompt: Conversation | RawPrompt, logprobs: int | None) -> GenerationRequest:
        body = structs.replace(self, max_tokens=self.n_predict) if getattr(self, "max_tokens", None) is None else self
        return structs.replace(body.generation_request(prompt), model=self.model or "", logprobs=logprobs)

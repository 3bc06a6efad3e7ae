"""The fields that chat completions and text completions share."""

from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from tabby_core.api import Conversation, GenerationRequest, RawPrompt, SamplerFields
from tabby_plugins.common.fields import refuse_fields

MAX_LOGPROBS = 20

# These names of llama-server's are not among the aliases of `SamplerFields`, because /infill reads them its own way.
_LLAMA_NAMES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "repeat_last_n": "penalty_range"}


class StreamOptions(Struct):
    """The `stream_options` of a request."""

    include_usage: bool | None = None


class CompletionOptions(SamplerFields, kw_only=True):
    """The base of both request bodies."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    # These are llama-server's. The last two are refused, because ignoring them would change the answer.
    n_predict: Any = None
    repeat_penalty: Any = None
    repeat_last_n: Any = None
    mirostat: Any = None
    dynatemp_range: Any = None

    def request(self, prompt: Conversation | RawPrompt, logprobs: int | None) -> GenerationRequest:
        """Return the request for this prompt. A field of llama-server's counts only if its usual name is not set."""
        refuse_fields(self, {"mirostat": "leave it out", "dynatemp_range": "leave it out"})
        renamed = {usual: getattr(self, llama) for llama, usual in _LLAMA_NAMES.items() if getattr(self, usual) is None}
        if self.repeat_last_n == 0:  # llama-server then applies no penalty
            renamed.pop("repetition_penalty", None)
        request = structs.replace(self, **renamed).generation_request(prompt)
        return structs.replace(request, model=self.model or "", logprobs=logprobs)

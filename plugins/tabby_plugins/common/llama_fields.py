"""Reads the sampler fields of llama.cpp, which llama-server's and Ollama's clients send."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from tabby_core.api import Conversation, GenerationRequest, RawPrompt, SamplerFields, Sampling
from tabby_plugins.common.fields import refuse_fields


class LlamaServerFields(SamplerFields, kw_only=True):
    """A base class for the body of a route that llama-server has too."""

    repeat_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None

    # The server does not support these fields. It refuses them, because ignoring them would change the answer.
    mirostat: Any = None
    dynatemp_range: Any = None

    def generation_request(self, prompt: Conversation | RawPrompt) -> GenerationRequest:
        refuse_fields(self, {"mirostat": "leave it out", "dynatemp_range": "leave it out"})
        request = super().generation_request(prompt)
        return replace(request, sampling=with_repeat_penalty(request.sampling, self.repeat_penalty, self.repeat_last_n))


def with_repeat_penalty(sampling: Sampling, penalty: float | None, last_n: int | None) -> Sampling:
    """Apply `repeat_penalty` and `repeat_last_n`, unless `sampling` already has them under their usual names.

    `last_n` is the range of all three penalties, in which -1 means the whole context and 0 turns them off. For
    `penalty_range`, 0 means the whole context, and SillyTavern sends one value under both names.
    """
    if last_n is not None and sampling.penalty_range is None:
        sampling = replace(sampling, penalty_range=max(last_n, 0))
        if last_n == 0:  # a preset would fill in None, so these get the values that have no effect
            sampling = replace(sampling, presence_penalty=0, frequency_penalty=0)
            penalty = 1
    return replace(sampling, repetition_penalty=sampling.repetition_penalty or penalty)

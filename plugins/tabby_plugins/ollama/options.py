"""Reads the `options` of a request, which hold its sampler settings, token limit and stop strings."""

from typing import Annotated

from msgspec import Meta, Struct

from tabby_core.api import Conversation, GenerationRequest, RawPrompt, Sampling
from tabby_plugins.common.llama_fields import with_repeat_penalty

Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-1e6, le=1e6)]
Count = Annotated[int, Meta(le=2**31 - 1)]


class Options(Struct):
    """The options that the server honours. It ignores the others, such as `num_ctx`, which its own config decides."""

    num_predict: Count | None = None  # 0 or less means no limit
    stop: list[str] | str | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Count | None = None  # 0 or less turns it off
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    seed: int | None = None  # -1 means a random one
    repeat_penalty: Annotated[float, Meta(ge=0, le=1e3)] | None = None
    repeat_last_n: Count | None = None  # -1 means the whole context, and 0 turns the penalties off
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | None = None
    tfs_z: Annotated[float, Meta(ge=0)] | None = None  # 1 or more turns it off

    def request(self, prompt: Conversation | RawPrompt) -> GenerationRequest:
        max_tokens = _not_negative(self.num_predict) or None
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        return GenerationRequest(prompt=prompt, max_tokens=max_tokens, stop=stop, sampling=self._sampling())

    def _sampling(self) -> Sampling:
        sampling = Sampling(
            temperature=self.temperature,
            top_k=_not_negative(self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            typical=self.typical_p,
            seed=None if self.seed == -1 else self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            mirostat_mode=self.mirostat,
            tfs=None if self.tfs_z is None else min(self.tfs_z, 1),
        )
        # The penalty divides logits, so it must not come close to zero. Front ends send 0 for "not set".
        penalty = max(self.repeat_penalty, 1e-3) if self.repeat_penalty else None
        return with_repeat_penalty(sampling, penalty, self.repeat_last_n)


def _not_negative(count: int | None) -> int | None:
    return None if count is None else max(count, 0)

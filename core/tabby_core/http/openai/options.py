"""The fields that chat and text completions share."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tabby_core.api import ApiError, Conversation, ExtraFields, GenerationRequest, JsonObject, RawPrompt, Sampling
from tabby_core.config.entries import field_types
from tabby_core.http.body import invalid
from tabby_core.models.samplers import ALIASES, NEUTRAL, as_sampler_value

MAX_LOGPROBS = 20

# Each sampler's own name comes before its aliases, and outranks them unless it is "off".
_KEYS = {name: name for name in (*field_types(Sampling), "max_tokens", "stop")} | ALIASES

if TYPE_CHECKING:

    class _Samplers(ExtraFields, kw_only=True):
        max_completion_tokens: Any = None

else:
    _Samplers = msgspec.defstruct("Samplers", [(name, Any, None) for name in _KEYS], bases=(ExtraFields,), kw_only=True)


class _Ending(Struct):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: list[str | int] = []


class StreamOptions(Struct):
    include_usage: bool | None = None


class Options(_Samplers, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop_token_ids: list[int] | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def choices(self, prompts: int, limit: int) -> int:
        count = self.n or 1
        if count * prompts > limit:
            raise ApiError(
                f"n asks for {count * prompts} choices, and the limit is {limit} (limits.max_choices)", param="n"
            )
        return count

    def request(self, prompt: Conversation | RawPrompt, logprobs: int | None) -> GenerationRequest:
        values: JsonObject = {}
        for name, key in _KEYS.items():
            if (given := getattr(self, name)) is not None and (
                key not in values or values[key] in (None, [], NEUTRAL.get(key, 0))
            ):
                values[key] = as_sampler_value(key, given)
        if self.max_completion_tokens is not None:
            values["max_tokens"] = as_sampler_value("max_tokens", self.max_completion_tokens)
        try:
            sampling, ending = msgspec.convert(values, Sampling, str_keys=True), msgspec.convert(values, _Ending)
        except msgspec.ValidationError as error:
            raise invalid(error) from None
        return GenerationRequest(
            prompt=prompt,
            model=self.model or "",
            max_tokens=ending.max_tokens,
            stop=tuple(stop for stop in ending.stop if isinstance(stop, str)),
            stop_token_ids=(*(stop for stop in ending.stop if isinstance(stop, int)), *(self.stop_token_ids or ())),
            sampling=sampling,
            constraint=self.constraint(),
            logprobs=logprobs,
        )

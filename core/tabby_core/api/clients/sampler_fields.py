"""Reads a request's sampler settings, token limit and stop strings, under all the names that clients use."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tabby_core.api.clients.extra_fields import ExtraFields
from tabby_core.api.clients.sampler_names import ALIASES, NEUTRAL, UNSUPPORTED, as_sampler_value
from tabby_core.api.errors import read_field, unsupported_field
from tabby_core.api.requests import Conversation, GenerationRequest, JsonObject, RawPrompt
from tabby_core.api.sampling import Sampling

# Maps each field of a request to the setting that it gives. A setting's own name comes before its aliases, so its value
# wins unless that value means "off".
_KEYS = {name: name for name in (*Sampling.__struct_fields__, "max_tokens", "stop")} | ALIASES

if TYPE_CHECKING:  # the fields come from tables, which a type checker cannot follow

    class _Samplers(ExtraFields, kw_only=True):
        max_completion_tokens: Any = None

else:
    _FIELDS = [(name, Any, None) for name in (*_KEYS, *UNSUPPORTED)]
    _Samplers = msgspec.defstruct("Samplers", _FIELDS, bases=(ExtraFields,), kw_only=True)


class _Ending(Struct):
    """The settings that end a generation, which are validated apart from `Sampling`."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: list[str | int] = []


class SamplerFields(_Samplers, kw_only=True):
    """A base class for a route's request struct. It adds every sampler field of TabbyAPI to `ExtraFields`."""

    stop_token_ids: list[int] | None = None

    def generation_request(self, prompt: Conversation | RawPrompt) -> GenerationRequest:
        """Return the request for this prompt, or raise an `ApiError` that names an invalid field."""
        values = self._values()
        if self.max_completion_tokens is not None:
            values["max_tokens"] = as_sampler_value("max_tokens", self.max_completion_tokens)
        sampling = self._sampling_of(values)
        ending = read_field(values, _Ending)
        stop_ids = [stop for stop in ending.stop if isinstance(stop, int)] + (self.stop_token_ids or [])
        return GenerationRequest(
            prompt=prompt,
            max_tokens=ending.max_tokens,
            stop=tuple(stop for stop in ending.stop if isinstance(stop, str)),
            stop_token_ids=tuple(stop_ids),
            sampling=sampling,
            constraint=self.constraint(),
        )

    def sampler_settings(self) -> Sampling:
        """Return only the samplers, for a protocol that has fields of its own for the token limit and stop strings."""
        return self._sampling_of(self._values())

    def _sampling_of(self, values: JsonObject) -> Sampling:
        for name, off_values in UNSUPPORTED.items():
            given = getattr(self, name)
            if given and given not in off_values:
                raise unsupported_field(name, "leave it out")
        return read_field(values, Sampling)

    def _values(self) -> JsonObject:
        values: JsonObject = {}
        for field, setting in _KEYS.items():
            given = getattr(self, field)
            if given is None:
                continue
            if values.get(setting) in (None, [], NEUTRAL.get(setting, 0)):  # it is off so far
                values[setting] = as_sampler_value(setting, given)
        return values

"""The bodies of KoboldAI's requests, and their translation to a `GenerationRequest`."""

from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from tabby_core.api import ApiError, GenerationRequest, RawPrompt, SamplerFields, Sampling, Span

Genkey = Annotated[str, Meta(max_length=256)]  # the name that a client gives to its generation


class GenkeyRequest(Struct):
    """The body of a request to check or to abort a generation."""

    genkey: Genkey | None = None


class TokenCountRequest(Struct):
    """The body of `POST /api/extra/tokencount`."""

    prompt: str
    special: bool | None = None  # false leaves out the BOS token


class GenerateRequest(SamplerFields, kw_only=True):
    """The body of both routes that generate. `SamplerFields` knows most of Kobold's names, such as `rep_pen`."""

    prompt: str
    memory: str | None = None  # text that goes before the prompt
    genkey: Genkey | None = None
    model: str | None = None
    add_bos_token: bool | None = None
    skip_special_tokens: bool | None = None
    images: list[Any] | None = None

    use_default_badwordsids: bool | None = None  # true bans the end-of-sequence token
    dynatemp_range: Annotated[float, Meta(ge=0, le=1e6)] | None = None  # how far the temperature may move either way
    sampler_seed: int | None = None
    mirostat: bool | Annotated[int, Meta(ge=0, le=2)] | None = None

    def translate(self) -> GenerationRequest:
        if self.images:
            raise ApiError("images need a chat template: send them to /v1/chat/completions", param="images")
        # The front end writes the chat's markers into the prompt itself, so the text is trusted.
        text = Span((self.memory or "") + self.prompt, trusted=True)
        prompt = RawPrompt((text,), add_bos=self.add_bos_token, show_special_tokens=self.skip_special_tokens is False)
        request = self._with_banned_phrases().generation_request(prompt)
        return structs.replace(request, model=self.model or "", sampling=self._with_own_samplers(request.sampling))

    def _with_banned_phrases(self) -> "GenerateRequest":
        """Move the texts in `banned_tokens` to `banned_strings`. KoboldCpp has phrases there, and TabbyAPI has ids."""
        banned = getattr(self, "banned_tokens", None)
        if not (isinstance(banned, list) and any(isinstance(item, str) for item in banned)):
            return self
        phrases = [item for item in banned if isinstance(item, str)]
        ids = [item for item in banned if not isinstance(item, str)]
        strings = getattr(self, "banned_strings", None) or []
        strings = strings if isinstance(strings, list) else [strings]
        return structs.replace(self, banned_tokens=ids, banned_strings=[*strings, *phrases])

    def _with_own_samplers(self, sampling: Sampling) -> Sampling:
        """Apply the settings that only Kobold has."""
        if self.use_default_badwordsids:
            sampling = structs.replace(sampling, ban_eos_token=True)
        if spread := self.dynatemp_range:
            middle = 1 if sampling.temperature is None else sampling.temperature
            sampling = structs.replace(sampling, min_temp=max(middle - spread, 0), max_temp=middle + spread)
        if sampling.seed is None and self.sampler_seed not in (None, -1):  # -1 means a random seed
            sampling = structs.replace(sampling, seed=self.sampler_seed)
        if sampling.mirostat_mode is None and self.mirostat:  # the field is Mirostat's version, and true means 2
            sampling = structs.replace(sampling, mirostat_mode=2 if self.mirostat is True else self.mirostat)
        return sampling

"""The events of a stream from /v1/completions, and translations of the engines' own events into that shape."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field


class Token(Struct):
    """A token with its logprob and its alternatives."""

    id: int = -1  # only llama-server gives it
    utf8: list[Annotated[int, Meta(ge=0, le=255)]] | None = field(name="bytes", default=None)
    logprob: float | None = None  # llama-server writes null for minus infinity, which JSON lacks
    top_logprobs: "list[Token]" = []

    def pair(self) -> tuple[bytes, float]:
        return bytes(self.utf8 or ()), -math.inf if self.logprob is None else self.logprob


class Logprobs(Struct):
    """The logprobs of one event, in either of the two layouts."""

    content: list[Token] = []  # llama-server's, and vLLM's for images
    tokens: list[str] = []  # vLLM's and SGLang's
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None


class Choice(Struct, gc=False):
    """The output that an event adds."""

    text: str | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    """The engine's own token counts."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Prefill(Struct):
    cache: int = 0
    total: int | None = None


class Event(Struct, gc=False):
    """One event of a stream."""

    choices: tuple[Choice, ...] | None = None
    usage: Usage | None = None
    prompt_progress: _Prefill | None = None  # llama-server's
    error: Any = None
    message: Any = None  # of an error that is not wrapped


EventDecoder = Callable[[bytes], Event]  # It raises `ValueError` for an event that is not valid.

decode_event: EventDecoder = msgspec.json.Decoder(Event).decode


class _Timings(Struct):
    cache_n: int | None = None


class _LlamaEvent(Struct, gc=False):
    content: str = ""
    stop: bool = False
    stop_type: str = "limit"
    completion_probabilities: list[Token] = []
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None
    timings: _Timings = field(default_factory=_Timings)
    prompt_progress: _Prefill | None = None
    error: Any = None


_decode_llama_event = msgspec.json.Decoder(_LlamaEvent).decode


def decode_llama_server_event(payload: bytes) -> Event:
    """Read an event of llama-server's /completion."""
    given = _decode_llama_event(payload)
    logprobs = Logprobs(given.completion_probabilities) if given.completion_probabilities else None
    if not given.stop:
        return Event((Choice(given.content, None, logprobs),), None, given.prompt_progress, given.error)
    finish_reason = "length" if given.stop_type == "limit" else "stop"
    choice = Choice(given.content, finish_reason, logprobs)
    usage = Usage(given.tokens_evaluated, given.tokens_predicted, _PromptDetails(given.timings.cache_n))
    return Event((choice,), usage)


_SglangToken = tuple[float | None, int, str | None]  # the logprob, the id and the text


class _SglangFinish(Struct):
    type: str
    status_code: int | None = None
    message: str | None = None


class _SglangFacts(Struct):
    finish_reason: _SglangFinish | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    output_token_logprobs: list[_SglangToken] = []
    output_top_logprobs: list[list[_SglangToken] | None] = []


class _SglangEvent(Struct):
    text: str = ""
    meta_info: _SglangFacts = field(default_factory=_SglangFacts)
    error: Any = None


class SglangEventDecoder:
    """Reads the events of one stream from SGLang's /generate. By default, each repeats all the output so far."""

    def __init__(self, *, repeats: bool) -> None:
        self._repeats = repeats
        self._seen_characters = self._seen_tokens = 0

    def __call__(self, payload: bytes) -> Event:
        given = msgspec.json.decode(payload, type=_SglangEvent)
        facts = given.meta_info
        finish = facts.finish_reason
        if given.error:
            return Event(error=given.error)
        if finish and finish.status_code:  # SGLang reports a failed request as a finish reason with a status.
            return Event(error={"message": finish.message, "code": finish.status_code})
        text = given.text[self._seen_characters :]
        tokens = facts.output_token_logprobs[self._seen_tokens :]
        top_tokens = facts.output_top_logprobs[self._seen_tokens :]
        if self._repeats:
            self._seen_characters += len(text)
            self._seen_tokens += len(tokens)
        logprobs = None
        if tokens:
            top_logprobs: list[dict[str, float] | None] = [
                {piece or "": logprob for logprob, _, piece in alternatives or () if logprob is not None}
                for alternatives in top_tokens
            ]
            pieces = [piece or "" for _, _, piece in tokens]
            token_logprobs = [logprob for logprob, _, _ in tokens]
            logprobs = Logprobs(tokens=pieces, token_logprobs=token_logprobs, top_logprobs=top_logprobs or None)
        choice = Choice(text, finish.type if finish else None, logprobs)
        usage = Usage(facts.prompt_tokens, facts.completion_tokens, _PromptDetails(facts.cached_tokens))
        return Event((choice,), usage)

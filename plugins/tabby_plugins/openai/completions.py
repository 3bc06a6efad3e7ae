"""Serves `POST /v1/completions`, which continues raw prompts without a chat template."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated

from msgspec import Meta, structs

from tabby_core.api import (
    ApiError,
    Content,
    Event,
    EventStream,
    Finish,
    HttpRequest,
    JsonObject,
    Logprobs,
    RawPrompt,
    Services,
    Span,
    TokenLogprob,
    sse,
)
from tabby_plugins.openai import choices
from tabby_plugins.openai.options import MAX_LOGPROBS, CompletionOptions


class CompletionRequest(CompletionOptions, kw_only=True):
    """The body of `POST /v1/completions`. `prompt` is one prompt or a list of them, each as text or as token ids."""

    prompt: str | list[str | int | list[int]]
    logprobs: bool | Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None
    add_bos_token: bool | None = None
    skip_special_tokens: bool | None = None

    @property
    def alternatives(self) -> int | None:
        """How many alternatives to report with each token, or None for no logprobs. Unlike false, 0 asks for them."""
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    def prompts(self) -> list[RawPrompt]:
        if self.suffix and self.echo:
            raise ApiError("echo cannot be used with suffix", param="echo")
        if (self.best_of or 0) > (self.n or 1):
            raise ApiError("best_of above n is not supported: use n, and choose among the results", param="best_of")
        if self.echo and self.alternatives is not None:
            message = "echo cannot be used with logprobs, because the server computes none for the prompt"
            raise ApiError(message, param="echo")
        given: Sequence[str | int | list[int]] = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if ids := [item for item in given if isinstance(item, int)]:
            if len(ids) < len(given):
                message = "prompt mixes token ids with whole prompts: put each prompt's ids in a list of their own"
                raise ApiError(message, param="prompt")
            given = [ids]
        if not given:
            raise ApiError("the prompt is empty", param="prompt")
        return [self._raw_prompt(item) for item in given if not isinstance(item, int)]

    def _raw_prompt(self, prompt: str | list[int]) -> RawPrompt:
        show_special = self.skip_special_tokens is False
        suffix = self.suffix or ""
        if not isinstance(prompt, str):
            return RawPrompt(token_ids=tuple(prompt), show_special_tokens=show_special, suffix=suffix)
        # The client writes any special tokens itself, so its text is trusted: they are encoded as those tokens.
        text = Span(prompt, trusted=True)
        return RawPrompt((text,), add_bos=self.add_bos_token, show_special_tokens=show_special, suffix=suffix)


async def complete_text(services: Services, request: HttpRequest) -> object:
    """Answer with `n` choices for each prompt. Those of the first prompt come first."""
    body: CompletionRequest = request.body
    prompts = body.prompts()
    count = body.n or 1
    first_request = body.request(prompts[0], body.alternatives)
    requests = [structs.replace(first_request, prompt=prompt) for prompt in prompts]
    generations = await services.generate_many(requests, count)
    head = choices.envelope("cmpl", "text_completion", generations[0].model)
    writers = [
        _ChoiceWriter(head, index, generation.prompt.text, bool(body.echo))
        for index, generation in enumerate(generations)
    ]
    if body.stream:
        return EventStream(choices.stream(generations, [writer.write for writer in writers], head, body))
    replies = await choices.collect(generations)
    pairs = zip(writers, replies, strict=True)
    written = [writer.choice(reply.content, reply.logprobs, reply.finish) for writer, reply in pairs]
    return head | {"choices": written, "usage": choices.total_usage([reply.finish.usage for reply in replies], count)}


class _ChoiceWriter:
    """Encodes one choice, whole or in chunks."""

    def __init__(self, head: JsonObject, index: int, prompt: str, echo: bool) -> None:
        self._head = head
        self._index = index
        self._echo = prompt if echo else ""  # it goes before the first text only
        self._offset = len(prompt)  # where the next token starts, counted from the start of the prompt

    def write(self, events: list[Event]) -> bytes:
        text = "".join([event.text for event in events if type(event) is Content])
        tokens = [token for event in events if type(event) is Logprobs for token in event.tokens]
        finish = events[-1] if isinstance(events[-1], Finish) else None
        return sse(self._head | {"choices": [self.choice(text, tokens, finish)]})

    def choice(self, text: str, tokens: Sequence[TokenLogprob], finish: Finish | None) -> JsonObject:
        text, self._echo = self._echo + text, ""
        return {
            "index": self._index,
            "text": text,
            "logprobs": self._logprobs(tokens) if tokens else None,
            "finish_reason": finish and finish.reason,
        }

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> JsonObject:
        """Return the logprobs in the shape of text completions, which has one list for each field."""
        texts = [token.token.decode(errors="replace") for token in tokens]
        *offsets, self._offset = accumulate(map(len, texts), initial=self._offset)
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {other.decode(errors="replace"): logprob for other, logprob in token.alternatives} for token in tokens
            ],
            "text_offset": offsets,
        }

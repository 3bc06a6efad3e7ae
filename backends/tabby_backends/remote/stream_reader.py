"""Turns an engine's server-sent events into a job's output. `feed` runs once for each token."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from tabby_backends.remote.client import MAX_BODY_BYTES
from tabby_backends.remote.failures import DisconnectedError
from tabby_backends.remote.stream_events import EventDecoder, Logprobs, Usage
from tabby_core.api import ApiError, Chunk, Done, EngineError, Job, Output, TokenLogprob


@dataclass(slots=True)
class CompletionStreamReader:
    """Reads the stream of one request, on the event loop."""

    job: Job
    stop_texts: frozenset[str]  # the stop tokens that the engine writes as text
    output: Output
    refusal: Callable[[bytes], ApiError]  # turns an error event into an error
    on_first_event: Callable[[], None] | None
    decode: EventDecoder
    tokens: int = 0  # events that held output
    _partial_line: bytes = b""
    _reason: Literal["stop", "length"] | None = None
    _usage: Usage = field(default_factory=Usage)
    _stop_token: str = ""

    def feed(self, data: bytes) -> bool:
        """Take more of the stream, and say whether it is over. An error in it is raised."""
        lines = (self._partial_line + data).split(b"\n")
        self._partial_line = lines.pop()
        for line in lines:
            if line and self._read_line(line):
                return True
        if len(self._partial_line) > MAX_BODY_BYTES:
            raise EngineError("The remote engine sent an event that has no end.", status=502)
        return False

    def done(self) -> Done:
        """Return how the job ended, once the stream is over. The engine's own token counts are preferred."""
        if self._reason is None:
            raise DisconnectedError("The remote engine's stream ended before its answer did.")
        usage, output = self._usage, self.output
        details = usage.prompt_tokens_details
        cached = details.cached_tokens if details else None
        prompt_tokens = usage.prompt_tokens or output.prompt_tokens
        completion_tokens = usage.completion_tokens or self.tokens
        return Done(self._reason, cached or output.cached_tokens, prompt_tokens, completion_tokens, self._stop_token)

    def _read_line(self, line: bytes) -> bool:
        """Pass one line's output on, and return whether the stream is over."""
        if not line.startswith(b"data:"):
            if line.startswith(b"error:"):  # older llama-servers
                raise self.refusal(line.removeprefix(b"error:"))
            return False
        payload = line[5:]  # what follows "data:"
        try:
            event = self.decode(payload)
        except ValueError as error:
            if payload.strip() == b"[DONE]":
                return True
            if not payload.strip():
                return False
            raise EngineError(f"The remote engine sent an event that is not valid: {error}", status=502) from None
        if event.error or event.message:  # An error may also come as a bare object with a message.
            body = msgspec.json.encode({"error": event.error}) if isinstance(event.error, dict) else payload
            raise self.refusal(body)
        if self.on_first_event:
            self.on_first_event()
            self.on_first_event = None
        if event.usage:
            self._usage = event.usage
        if event.prompt_progress:  # llama-server is still reading the prompt.
            self.output.cached_tokens = event.prompt_progress.cache
            self.output.prompt_tokens = event.prompt_progress.total or self.output.prompt_tokens
            self.output.put(Chunk())  # An empty chunk is a sign of life.
        if not event.choices:
            return False
        choice = event.choices[0]
        if self._reason:
            # After a stop token comes the engine's own end, with the usage, or else text that nobody wants.
            return bool(choice.text or choice.logprobs)
        text, logprobs = choice.text or "", choice.logprobs
        # llama-server takes no stop token ids, so a stop token is recognised here, by its text or by its id.
        has_stop_token = logprobs and any(token.id in self.job.stop_token_ids for token in logprobs.content)
        if text in self.stop_texts or has_stop_token:
            self._reason = "stop"
            self._stop_token = text
            return False
        if logprobs:
            self.tokens += 1
            ends_with_stop_token = choice.finish_reason == "stop"
            self.output.put(Chunk((), text, self._logprobs(logprobs, ends_with_stop_token)))
        elif text:
            self.tokens += 1
            self.output.put(Chunk((), text))
        if choice.finish_reason:
            self._finish(choice.finish_reason)
        return False

    def _finish(self, reason: str) -> None:
        if reason in ("abort", "error"):
            raise EngineError(f"The remote engine gave up on the request (finish reason: {reason}).", status=502)
        self._reason = "stop" if reason in ("stop", "eos", "eos_token", "stop_sequence") else "length"

    def _logprobs(self, given: Logprobs, ends_with_stop_token: bool) -> list[TokenLogprob]:
        """Return an event's logprobs, without that of a final stop token. Engines send them in one of two layouts."""
        count = self.job.logprobs
        if count is None:
            return []
        if given.content:
            content = given.content
            # Only llama-server gives ids, by which `_read_line` has caught a stop token already; otherwise an id is -1.
            if ends_with_stop_token and content[-1].id < 0:
                content = content[:-1]
            # A token with no bytes is a special token that the engine leaves out of the text.
            return [
                TokenLogprob(*token.pair(), tuple(other.pair() for other in token.top_logprobs[:count]))
                for token in content
                if token.utf8
            ]
        tokens = given.tokens[:-1] if ends_with_stop_token else given.tokens
        alternatives = given.top_logprobs or [None] * len(tokens)
        rows = zip(tokens, given.token_logprobs, alternatives, strict=False)
        return [
            TokenLogprob(token.encode(), -math.inf if logprob is None else logprob, _best(top or {}, count))
            for token, logprob, top in rows
        ]


def _best(logprobs: dict[str, float], count: int) -> tuple[tuple[bytes, float], ...]:
    """Return the likeliest alternatives. They must be sorted, because vLLM puts the sampled token first."""
    ranked = sorted(logprobs.items(), key=lambda item: item[1], reverse=True)
    return tuple((token.encode(), logprob) for token, logprob in ranked[:count])

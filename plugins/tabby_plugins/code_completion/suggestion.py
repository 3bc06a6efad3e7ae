"""Reads one generation for /infill, ends it early if it takes too long, and writes llama-server's reply for it."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from tabby_core.api import Content, Finish, Generation, JsonObject, ModelInfo, Usage
from tabby_plugins.code_completion.infill_request import InfillRequest


@dataclass
class Suggestion:
    """One suggestion, its counts and its timings. It is used on the event loop."""

    request: InfillRequest
    model: ModelInfo
    is_truncated: bool  # whether some of `input_extra` did not fit
    started: float  # when the prompt was ready; all times are from `time.monotonic`
    index: int = 0
    generation: Generation | None = None  # None if the prompt is empty, so that there is nothing to continue
    _first_token: float | None = None
    _ended: float | None = None
    _finish: Finish | None = None

    async def pieces(self, deadline: float) -> AsyncGenerator[str, None]:
        """Yield the text, which comes in whole lines. Raise `TimeoutError` if it is unfinished at `deadline`.

        Once some code has been yielded, the client's `t_max_predict_ms` is a soft limit: a request that has one ends
        without an error when its time is up, and keeps the lines so far.
        """
        if self.generation is None:
            return
        has_code = False
        batches = aiter(self.generation)
        try:
            while not self._finish:
                soft_limit = self._time_limit() if has_code else None
                if soft_limit is not None and time.monotonic() >= soft_limit:
                    break
                wait_until = min(soft_limit or deadline, deadline)
                try:
                    async with asyncio.timeout(wait_until - time.monotonic()):
                        events = await anext(batches)
                except TimeoutError:
                    if soft_limit is None:
                        raise
                    break
                self._first_token = self._first_token or time.monotonic()
                self._finish = events[-1] if isinstance(events[-1], Finish) else None
                text = "".join(event.text for event in events if type(event) is Content)
                if text and not self.request.only_warms_cache:
                    has_code = has_code or bool(text.strip())
                    yield text
        finally:
            self._ended = time.monotonic()
            self.generation.close()

    async def whole_reply(self, deadline: float) -> JsonObject:
        return self.reply("".join([piece async for piece in self.pieces(deadline)]))

    def reply(self, content: str) -> JsonObject:
        """Return the closing reply, which says why the text ended and what it cost."""
        usage = self.generation.usage if self.generation else Usage()
        predicted = 0 if self.request.only_warms_cache else usage.completion_tokens
        ended = self._ended or self.started
        first_token = self._first_token or ended
        stop_string = self._finish.stop_string if self._finish else None
        if stop_string:
            stop_type = "word"
        elif self._finish and self._finish.reason == "stop":
            stop_type = "eos"
        else:
            stop_type = "limit"
        reply = {
            "index": self.index,
            "content": content,
            "stop": True,
            "model": self.model.name,
            "truncated": self.is_truncated,
            "generation_settings": {"n_ctx": self.model.context_length},
            "stop_type": stop_type,
            "stopping_word": stop_string or "",
            "tokens_predicted": predicted,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "timings": {
                "cache_n": usage.cached_tokens,
                **_timings("prompt", usage.prompt_tokens - usage.cached_tokens, first_token - self.started),
                **_timings("predicted", predicted, ended - first_token),
            },
        }
        return _only(self.request.response_fields, reply) if self.request.response_fields else reply

    def _time_limit(self) -> float | None:
        """Return the time at which `t_max_predict_ms` runs out."""
        milliseconds = self.request.t_max_predict_ms or 0
        return self._first_token + milliseconds / 1000 if self._first_token and milliseconds > 0 else None


def _only(paths: list[str], reply: JsonObject) -> JsonObject:
    """Return those of these fields that the reply has. A nested one comes under one flat key with the slash in it."""
    by_path = dict(reply)
    for name, value in reply.items():
        if isinstance(value, dict):
            by_path |= {f"{name}/{key}": member for key, member in value.items()}
    return {path: by_path[path] for path in paths if path in by_path}


def _timings(phase: str, tokens: int, seconds: float) -> JsonObject:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }

"""Reads one generation for /infill, and ends it early if it takes too long."""

import asyncio
import time
from collections.abc import AsyncGenerator

from tabby_core.api import Content, Finish, Generation, JsonObject, Usage
from tabby_plugins.code_completion.infill_request import InfillRequest


class Suggestion:
    """One suggestion, its counts and its timings. `InfillHandler` makes it, and it runs on the event loop.

    All times are from `time.monotonic`. `started` is when the prompt was ready.
    """

    def __init__(self, generation: Generation | None, request: InfillRequest, started: float) -> None:
        self._generation = generation  # None if the prompt is empty, so that there is nothing to continue
        self._request = request
        self._started = self._ended = started
        self._first_token: float | None = None
        self._finish: Finish | None = None

    async def pieces(self, deadline: float) -> AsyncGenerator[str, None]:
        """Yield the text, which comes in whole lines. Raise `TimeoutError` if it is unfinished at `deadline`.

        Once some code has been yielded, the client's `t_max_predict_ms` is a soft limit: a request that has one ends
        without an error when its time is up, and keeps the lines so far.
        """
        if self._generation is None:
            return
        has_code = False
        batches = aiter(self._generation)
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
                if text and not self._request.only_warms_cache:
                    has_code = has_code or bool(text.strip())
                    yield text
        finally:
            self._ended = time.monotonic()
            self._generation.close()

    def statistics(self) -> JsonObject:
        """Return the fields of llama-server's reply that say why the text ended, and what it cost."""
        usage = self._generation.usage if self._generation else Usage()
        predicted = 0 if self._request.only_warms_cache else usage.completion_tokens
        first_token = self._first_token or self._ended
        stop_string = self._finish.stop_string if self._finish else None
        if stop_string:
            stop_type = "word"
        elif self._finish and self._finish.reason == "stop":
            stop_type = "eos"
        else:
            stop_type = "limit"
        return {
            "stop_type": stop_type,
            "stopping_word": stop_string or "",
            "tokens_predicted": predicted,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "timings": {
                "cache_n": usage.cached_tokens,
                **_timings("prompt", usage.prompt_tokens - usage.cached_tokens, first_token - self._started),
                **_timings("predicted", predicted, self._ended - first_token),
            },
        }

    def _time_limit(self) -> float | None:
        """Return the time at which `t_max_predict_ms` runs out."""
        milliseconds = self._request.t_max_predict_ms or 0
        return self._first_token + milliseconds / 1000 if self._first_token and milliseconds > 0 else None


def _timings(phase: str, tokens: int, seconds: float) -> JsonObject:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }

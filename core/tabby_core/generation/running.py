"""Yields the events of one sequence, from its first try to its last.

An `Attempt` parses each try. Its events pass the `RetryPolicy`, which asks for a further try if a strict or forced call
is invalid, then the stop strings, and then the request's trimmer, which is a plugin's rule for where the answer ends.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import copy_context
from functools import cached_property, partial
from typing import Literal

from msgspec import structs

from tabby_core.api import (
    ApiError,
    CallEnd,
    Chunk,
    Content,
    ContextOverflowError,
    Conversation,
    Done,
    Event,
    Finish,
    FinishedRequest,
    GenerationRequest,
    Logprobs,
    ModelInfo,
    NewTry,
    Reasoning,
    Reply,
    Trimmer,
    Usage,
)
from tabby_core.generation.attempt import Attempt
from tabby_core.generation.calls import ReplyCalls
from tabby_core.generation.ownership import TaskOwnership
from tabby_core.generation.requirements import NextTry
from tabby_core.generation.retries.policy import RetryPolicy
from tabby_core.models.description import describe_loaded
from tabby_core.models.model import Model
from tabby_core.runtime.request_context import current_request, note_error
from tabby_core.runtime.threads import run_in_worker
from tabby_core.syntax.stops import StopScanner

logger = logging.getLogger(__name__)

# Takes a count of sequences, blocks, and returns a try for each. The `NextTry` is None for their first tries.
PrepareTries = Callable[[GenerationRequest, int, NextTry | None], list[Attempt]]


class RunningGeneration:
    """One running generation, as `Services.generate` returns it. `Pipeline` makes it, on the event loop."""

    def __init__(
        self,
        request: GenerationRequest,
        model: Model,
        first_try: Attempt,
        prepare_tries: PrepareTries,
        on_close: Callable[[FinishedRequest], None],
        *,
        keeps_output: bool,
    ) -> None:
        """With `keeps_output`, the raw output is kept even if no tool, stop string or trimmer needs it."""
        conversation = request.prompt if isinstance(request.prompt, Conversation) else None
        needs, stops = first_try.prepared.needs, first_try.prepared.stops
        context = current_request.get()
        self.model = model.name
        self.seconds_loading = context.seconds_loading if context else 0.0
        self.prompt = first_try.prepared.prompt
        self.error: str | None = None  # why it failed
        self.hides_reasoning = bool(conversation and conversation.hide_reasoning)
        self._request = request
        self._model = model
        self._on_close = on_close
        self._prepare_tries = prepare_tries
        self._context = copy_context()  # so that the request's API key applies, whichever task reads the generation
        self._stops = StopScanner(stops) if stops else None
        self._trimmer = request.trimmer() if request.trimmer else None
        # Events go straight out, unless they must be checked, cut or recorded.
        self._watches_events = bool(stops or self._trimmer or needs.tools or keeps_output)
        self._policy = RetryPolicy(conversation, needs) if conversation and needs.promised_tools else None
        self._started = time.monotonic()
        # Only output that reached the client counts towards `max_tokens`.
        self._tokens_sent = 0  # in all tries
        self._tokens_sent_earlier = 0  # in the tries that have ended
        self._calls = ReplyCalls(model.name)
        self._undecided: list[Event] = []  # logprobs that may be those of hidden reasoning
        self._finish: Finish | None = None
        self._closed = False
        self.attempts: list[Attempt] = []
        self._open(first_try)
        self._ownership = TaskOwnership(self.close)  # closes this generation if the task that owns it ends first

    @cached_property
    def model_info(self) -> ModelInfo:
        return describe_loaded(self._model)

    @property
    def usage(self) -> Usage:
        """The sum over all the tries."""
        return Usage(*map(sum, zip(*(structs.astuple(attempt.usage) for attempt in self.attempts), strict=True)))

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Yield one batch of events for all that the engine has put out since the last, until the reply ends."""
        if self._closed:
            raise ApiError("this generation is closed, so it cannot be read", status=500, code="closed")
        events: list[Event] = []
        try:
            events = await self._check_and_record(self.attempts[0].first_events)
            while self._finish is None:  # `_end_attempt` sets it, unless another try follows
                attempt = self.attempts[-1]
                items = await attempt.output.take()
                for index, item in enumerate(items):
                    if type(item) is Chunk:
                        new_events = attempt.read(item)
                        if self._watches_events:
                            new_events = await self._check_and_record(new_events)
                        events += new_events
                    elif isinstance(item, ApiError):
                        raise item
                    # Once the try ends, the rest of the batch is not parsed, but a request for raw output gets it.
                    if isinstance(item, Done):
                        events += attempt.unparsed_events(items[index:])
                        await self._end_attempt(events, item)
                        break
                    if attempt.is_over or self._wants_no_more():
                        events += attempt.unparsed_events(items[index + 1 :])
                        await self._end_attempt(events, Done("stop", attempt.output.cached_tokens))
                        break
                if shown := self._shown(events):
                    yield shown
                events = []
        except Exception as error:
            failure = self._as_api_error(error)
            self.error = failure.message
            note_error(failure)  # a protocol may send it as an event, which the HTTP layer does not see
            self.close(outcome="error")
            if shown := self._shown(events):  # what came before the error still goes out
                yield shown
            if failure is error:
                raise
            raise failure from error
        finally:
            self.close()

    async def collect(self) -> Reply:
        return Reply.of([event async for events in self for event in events])

    def close(self, *, outcome: Literal["stop", "length", "tool_calls", "cancelled", "error"] = "cancelled") -> None:
        """Stop the engine's job, and report the statistics. A second call does nothing."""
        if self._closed:
            return
        self._closed = True
        first_try, last_try = self.attempts[0], self.attempts[-1]
        self._model.open_jobs.close(last_try.output)
        last_try.submission.close()
        self._ownership.release()
        format_ = first_try.prepared.needs.format
        seconds = time.monotonic() - self._started
        to_first_token = None if first_try.first_token is None else first_try.first_token - self._started
        to_start = first_try.submission.start.at - self._started  # infinite if the engine never said that it had begun
        finished = FinishedRequest(
            model=self.model,
            tool_format=format_.name if format_ else None,
            outcome=outcome,
            usage=self.usage,
            seconds=seconds,
            seconds_waiting=min(to_start, to_first_token or seconds),
            seconds_to_first_token=to_first_token,
            calls=self._calls.complete,
            malformed_calls=self._calls.broken,
            tries=len(self.attempts),
            masked_calls=len({value.call_id for value in self._policy.masked}) if self._policy else 0,
        )
        self._on_close(finished)

    def _open(self, attempt: Attempt) -> None:
        attempt.open(self._model.open_jobs.open(), keeps_output=self._watches_events)
        self.attempts.append(attempt)

    def _shown(self, events: list[Event]) -> list[Event]:
        """Leave out hidden reasoning and its logprobs. Those wait for the next event, which shows what they wrote."""
        if not self.hides_reasoning:
            return events
        shown: list[Event] = []
        for event in events:
            self._undecided.append(event)
            if type(event) is not Logprobs:
                shown += () if type(event) is Reasoning else self._undecided
                self._undecided.clear()
        return shown

    def _as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        logger.error("A reply of %s could not be read", self.model, exc_info=error)
        return ApiError(f"the reply could not be read: {type(error).__name__}: {error}", status=500)

    def _wants_no_more(self) -> bool:
        """Return whether a stop string or the trimmer has ended the answer, or the rest of the try would be useless."""
        stops, policy = self._stops, self._policy
        is_cut = (stops is not None and stops.found is not None) or (self._trimmer and self._trimmer.has_ended)
        return is_cut or (policy is not None and policy.holder.is_futile)

    async def _check_and_record(self, events: list[Event]) -> list[Event]:
        """Return the events that may go out now. Strict and forced calls are held back until they prove valid."""
        if self._policy:
            events = await self._policy.holder.sift(events)
            if any(isinstance(event, Content | Reasoning | CallEnd) for event in events):
                self._tokens_sent = self._tokens_sent_earlier + self.attempts[-1].usage.completion_tokens
        return self._apply_stops_and_record(events)

    def _apply_stops_and_record(self, events: list[Event]) -> list[Event]:
        if self._stops:
            events = list(self._stops.apply(events))
        if self._trimmer:
            events = list(_trimmed(events, self._trimmer))
        for event in events:
            self._calls.events.append(event)
            if type(event) is CallEnd:
                self._calls.count(event)
        return events

    async def _end_attempt(self, events: list[Event], done: Done) -> None:
        """Add the try's last events, and then begin another try or finish the reply."""
        attempt, policy = self.attempts[-1], self._policy
        events += await self._check_and_record(attempt.end(done, was_stopped=self._wants_no_more()))
        assert attempt.done
        is_cut_off = attempt.done.reason == "length"
        if policy:
            if not is_cut_off and (plans := policy.plan()):
                if await self._try_again(events, policy, *plans):
                    return
                is_cut_off = True
            events += self._apply_stops_and_record(await policy.last_events())
        self._finish_reply(events, is_cut_off=is_cut_off)

    async def _try_again(self, events: list[Event], policy: RetryPolicy, next_try: NextTry, shorter: NextTry) -> bool:
        """Submit the first of the two tries whose prompt fits. Return False if the reply has used up `max_tokens`."""
        last_try = self.attempts[-1]
        last_try.output.cancel()
        last_try.submission.close()
        self._tokens_sent_earlier = self._tokens_sent
        tokens_left = self._request.max_tokens
        if tokens_left:
            tokens_left -= self._tokens_sent
            if tokens_left <= 0:
                return False
        try:
            attempt = await self._prepare(next_try, tokens_left)
        except ContextOverflowError:
            next_try = shorter
            attempt = await self._prepare(next_try, tokens_left)
        if self._closed:
            raise ApiError("the generation was closed before it was read to its end", status=500, code="closed")
        if self._request.trace:
            problems = tuple(problem for rejection in policy.holder.rejections for problem in rejection.problems)
            events.append(NewTry(problems, next_try.masks_calls, attempt.prepared.prompt))
        policy.begin(next_try, attempt.prepared.needs)
        self._model.open_jobs.close(last_try.output)
        self._open(attempt)
        events += await self._check_and_record(attempt.first_events)
        await attempt.submission.begin(attempt.output)
        return True

    async def _prepare(self, next_try: NextTry, max_tokens: int | None) -> Attempt:
        request = structs.replace(self._request, prompt=next_try.conversation, max_tokens=max_tokens)
        preparing = run_in_worker(partial(self._prepare_tries, request, 1, next_try), compiles_grammars=True)
        (attempt,) = await asyncio.create_task(preparing, context=self._context.copy())
        return attempt

    def _finish_reply(self, events: list[Event], *, is_cut_off: bool) -> None:
        stops, calls, attempt = self._stops, self._calls, self.attempts[-1]
        held_by_stops = stops.flush() if stops else ""
        last_events: list[Event] = [Content(held_by_stops)] if held_by_stops else []
        stop_string = stops.found if stops else None
        is_cut_off = is_cut_off and stop_string is None
        if trimmer := self._trimmer:
            last_events = list(_trimmed(last_events, trimmer))
            if trimmer.has_ended:
                stop_string = None
                is_cut_off = False
            elif held_by_trimmer := trimmer.finish(cut_off=is_cut_off):
                last_events.append(Content(held_by_trimmer))
        events += last_events
        calls.events += last_events
        reason: Literal["stop", "length", "tool_calls"] = "tool_calls" if calls.complete or calls.broken else "stop"
        if attempt.parser and attempt.prepared.chat and not attempt.has_its_call:
            # The next prompt hits the engine's cache if it repeats the raw text of the calls. It may do that only if
            # the client got all of that text and nothing else.
            client_got_all = len(self.attempts) == 1 and attempt.parser.calls == calls.complete
            text = attempt.prepared.enforcer.opening + "".join(attempt.texts) if client_got_all else ""
            calls.remember(attempt.prepared.chat, text)
        retries = self._policy.report() if self._policy else None
        used, limit = attempt.usage, self._model.engine.context_length  # only the last try is in the context
        is_context_full = is_cut_off and limit is not None and used.prompt_tokens + used.completion_tokens >= limit
        self._finish = Finish("length" if is_cut_off else reason, self.usage, stop_string, retries, is_context_full)
        events.append(self._finish)
        self.close(outcome=self._finish.reason)


def _trimmed(events: list[Event], trimmer: Trimmer) -> Iterator[Event]:
    for event in events:
        if type(event) is not Content:
            yield event
        elif not trimmer.has_ended and (text := trimmer.feed(event.text)):
            yield Content(text)

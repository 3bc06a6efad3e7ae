"""Yields the events of one sequence, from its first try to its last.

A try is one prompt and its output, and an `Attempt` parses it. There is a further try only if the `RetryPolicy` finds a
strict or forced tool call invalid. The events pass that check, then the stop strings, and then the request's trimmer,
which is a plugin's own rule for where the answer ends.
"""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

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
    ModelInfo,
    NewTry,
    Output,
    Reasoning,
    Reply,
    Trimmer,
    Usage,
)
from tabby_core.generation.attempt import Attempt, PrimedParser
from tabby_core.generation.calls import ReplyCalls
from tabby_core.generation.enforce import Submit
from tabby_core.generation.preparation import PreparedRequest
from tabby_core.generation.requirements import NextTry
from tabby_core.generation.retries.policy import RetryPolicy
from tabby_core.models.description import describe_loaded
from tabby_core.models.model import Model
from tabby_core.runtime.request_context import current_request, note_error
from tabby_core.syntax.stops import StopScanner, StopStrings

logger = logging.getLogger(__name__)


class ReadyTry(NamedTuple):
    """A further try that is ready to submit."""

    prepared: PreparedRequest
    primed: PrimedParser | None
    submit: Submit


# Prepares a further try, given how many tokens of the earlier ones went out. It gives None if no more are allowed.
PrepareTry = Callable[[NextTry, int], Awaitable[ReadyTry | None]]


class RunningGeneration:
    """One running generation, as `Services.generate` returns it. `Pipeline` makes it, on the event loop."""

    def __init__(
        self,
        request: GenerationRequest,
        prepared: PreparedRequest,
        primed: PrimedParser | None,
        model: Model,
        stops: StopStrings | None,
        on_close: Callable[[FinishedRequest], None],
        prepare_try: PrepareTry,
        keeps_output: bool,
    ) -> None:
        """With `keeps_output`, the raw output is kept for every reply, and not only for one with tools."""
        conversation = request.prompt if isinstance(request.prompt, Conversation) else None
        needs = prepared.needs
        context = current_request.get()
        self.model = model.name
        self.seconds_loading = context.seconds_loading if context else 0.0
        self.prompt = prepared.prompt
        self.error: str | None = None  # why it failed
        self.hides_reasoning = bool(conversation and conversation.hide_reasoning)
        self._request = request
        self._model = model
        self._on_close = on_close
        self._prepare_try = prepare_try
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
        self._finish: Finish | None = None
        self._closed = False
        self.attempts: list[Attempt] = []
        self._open_attempt(prepared, primed)

    @cached_property
    def model_info(self) -> ModelInfo:
        return describe_loaded(self._model)

    @property
    def output(self) -> Output:
        """The queue of the present try."""
        return self.attempts[-1].output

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
            while self._finish is None:
                attempt = self.attempts[-1]
                items = iter(await attempt.output.take())
                for item in items:
                    if type(item) is Chunk:
                        new_events = attempt.read(item)
                        if self._watches_events:
                            new_events = await self._check_and_record(new_events)
                        events += new_events
                    elif isinstance(item, ApiError):
                        raise item
                    # Once the try ends, the rest of the batch is not parsed, but a request for raw output gets it.
                    if isinstance(item, Done):
                        events += attempt.skip([item, *items])
                        await self._end_attempt(events, item)
                        break
                    if attempt.is_over or self._wants_no_more():
                        events += attempt.skip(items)
                        await self._end_attempt(events, Done("stop", attempt.output.cached_tokens))
                        break
                if shown := self._shown(events):
                    yield shown
                events = []
        except Exception as error:
            failure = self._as_api_error(error)
            self.error = failure.message
            note_error(failure)  # a protocol may send it as an event, which the HTTP layer does not see
            self.close(failed=True)
            if shown := self._shown(events):  # what came before the error still goes out
                yield shown
            if failure is error:
                raise
            raise failure from error
        finally:
            self.close()

    async def collect(self) -> Reply:
        return Reply.of([event async for events in self for event in events])

    def close(self, *, failed: bool = False) -> None:
        """Stop the engine's job, and report the statistics. A second call does nothing."""
        if self._closed:
            return
        self._closed = True
        self._model.open_jobs.close(self.output)
        first_attempt, policy = self.attempts[0], self._policy
        format_ = first_attempt.prepared.needs.format
        first_token_at = first_attempt.first_token
        outcome: Literal["stop", "length", "tool_calls", "cancelled", "error"]
        if failed:
            outcome = "error"
        elif self._finish:
            outcome = self._finish.reason
        else:
            outcome = "cancelled"
        self._on_close(
            FinishedRequest(
                model=self.model,
                tool_format=format_.name if format_ else None,
                outcome=outcome,
                usage=self.usage,
                seconds=time.monotonic() - self._started,
                seconds_to_first_token=None if first_token_at is None else first_token_at - self._started,
                calls=self._calls.complete,
                malformed_calls=self._calls.broken,
                tries=len(self.attempts),
                masked_calls=len({value.call_id for value in policy.masked}) if policy else 0,
            )
        )

    def _open_attempt(self, prepared: PreparedRequest, primed: PrimedParser | None) -> Attempt:
        if self.attempts:
            self._model.open_jobs.close(self.output)
        output = self._model.open_jobs.open()
        attempt = Attempt(self._request, prepared, primed, output, keeps_output=self._watches_events)
        self.attempts.append(attempt)
        return attempt

    def _shown(self, events: list[Event]) -> list[Event]:
        return [event for event in events if type(event) is not Reasoning] if self.hides_reasoning else events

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
        plans = policy.plan() if policy and not is_cut_off else []
        if policy and plans:
            if await self._try_again(events, policy, plans):
                return
            is_cut_off = True  # another try was needed, but `max_tokens` is used up
        if policy:
            events += self._apply_stops_and_record(await policy.last_events())
        self._finish_reply(events, is_cut_off=is_cut_off)

    async def _try_again(self, events: list[Event], policy: RetryPolicy, plans: list[NextTry]) -> bool:
        """Submit the first of the two tries whose prompt fits. Return False if the reply has used up its tokens."""
        self.output.cancel()
        next_try, shorter = plans
        tokens_used = self._tokens_sent
        self._tokens_sent_earlier = tokens_used
        try:
            ready = await self._prepare_try(next_try, tokens_used)
        except ContextOverflowError:
            next_try = shorter
            ready = await self._prepare_try(next_try, tokens_used)
        if self._closed:
            raise ApiError("the generation was closed before it was read to its end", status=500, code="closed")
        if ready is None:
            return False
        problems = tuple(problem for rejection in policy.holder.rejections for problem in rejection.problems)
        if self._request.trace:
            events.append(NewTry(problems, next_try.masks_calls, ready.prepared.prompt))
        policy.begin(next_try, ready.prepared.needs)
        attempt = self._open_attempt(ready.prepared, ready.primed)
        events += await self._check_and_record(attempt.first_events)
        await ready.submit(attempt.output)
        return True

    def _finish_reply(self, events: list[Event], *, is_cut_off: bool) -> None:
        """Add the text that was held back and the `Finish` to `events`, and close the generation."""
        stops, calls, attempt = self._stops, self._calls, self.attempts[-1]
        held_by_stops = stops.flush() if stops else ""
        last_events: list[Event] = [Content(held_by_stops)] if held_by_stops else []
        stop_string = stops.found if stops else None
        if stop_string is not None:
            is_cut_off = False
        if trimmer := self._trimmer:
            last_events = list(_trimmed(last_events, trimmer))
            if trimmer.has_ended:
                stop_string = None
                is_cut_off = False
            elif held_by_trimmer := trimmer.finish(cut_off=is_cut_off):
                last_events.append(Content(held_by_trimmer))
        events += last_events
        calls.events += last_events
        reason: Literal["stop", "length", "tool_calls"]
        if is_cut_off:
            reason = "length"
        elif calls.complete or calls.broken:
            reason = "tool_calls"
        else:
            reason = "stop"
        if attempt.parser and attempt.prepared.chat and not attempt.has_its_call:
            # The next prompt hits the engine's cache if it repeats the raw text of the calls. It may do that only if
            # the client got all of that text and nothing else.
            client_got_all = len(self.attempts) == 1 and attempt.parser.calls == calls.complete
            text = attempt.prepared.enforcer.opening + "".join(attempt.texts) if client_got_all else ""
            calls.remember(attempt.prepared.chat, text)
        retries = self._policy.report() if self._policy else None
        self._finish = Finish(reason, self.usage, stop_string, retries)
        events.append(self._finish)
        self.close()


def _trimmed(events: list[Event], trimmer: Trimmer) -> Iterator[Event]:
    for event in events:
        if type(event) is not Content:
            yield event
        elif not trimmer.has_ended and (text := trimmer.feed(event.text)):
            yield Content(text)

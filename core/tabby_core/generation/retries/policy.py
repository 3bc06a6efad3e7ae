"""Decides, after each try of a reply with strict or forced calls, whether the reply is done, goes on or fails."""

import json
from functools import partial

from msgspec import structs

from tabby_core.api import ApiError, Content, Conversation, Event, MaskedValue, Retries, ToolCall
from tabby_core.generation.requirements import NextTry, ReplyRequirements
from tabby_core.generation.retries.distortions import distorted, insisted_on, masked_values
from tabby_core.generation.retries.feedback import with_feedback
from tabby_core.generation.retries.holding import CallHolder
from tabby_core.generation.retries.judging import Rejection
from tabby_core.runtime.threads import run_in_worker
from tabby_core.syntax.schema.violations import Violation, path_text

OWN_TRIES = 2  # the tries without the schema's mask, which come before the one with it

_LONGEST_SHOWN = 1000  # characters of an invalid value that an error quotes


class RetryPolicy:
    """The tries of one reply. A `RunningGeneration` makes it, and it runs on the event loop."""

    def __init__(self, conversation: Conversation, needs: ReplyRequirements) -> None:
        self.holder = CallHolder(needs, earlier=None)  # of the present try
        self.masked: list[MaskedValue] = []
        self._conversation = conversation  # of the present try
        self._needs = needs
        self._earlier: list[CallHolder] = []

    @property
    def tries(self) -> int:
        return len(self._earlier) + 1

    def report(self) -> Retries | None:
        """Return what the client is told of the tries, or None if no call was rejected and there was just one."""
        rejected = tuple(rejection.report() for rejection in self._rejections())
        return Retries(self.tries, rejected, tuple(self.masked)) if rejected or self._earlier else None

    def plan(self) -> tuple[NextTry, NextTry] | None:
        """Return the next try and a fallback with a shorter prompt, or None if this try is good. Raise to give up."""
        holder, needs, earlier = self.holder, self._needs, self._earlier
        lacks_call = needs.call_required and not holder.calls
        if not (holder.rejections or lacks_call):
            return None
        if needs.masks_calls and lacks_call:  # a masked try is the last
            raise _error("tool_choice requires a call, and the model did not make a valid one")
        if needs.masks_calls:
            rejection = holder.rejections[0]
            raise _failure(rejection, rejection.violations[0], "the engine did not enforce it")
        if earlier and (repeated := insisted_on(earlier[-1].rejections, holder.rejections)):
            raise _failure(*repeated, "the model wrote it again when it was told so")
        # An engine that let text stand in place of a forced call may ignore its grammar, so the server begins the call.
        next_try = partial(NextTry, writes_opening=lacks_call or needs.writes_opening)
        with_errors = self._conversation
        if holder.calls:
            with_errors = with_feedback(self._conversation, "".join(holder.text), holder.calls, holder.rejections)
        shorter = next_try(self._forcing(self._conversation), masks_calls=True)  # it lacks this try's calls and errors
        if self.tries < OWN_TRIES:
            return next_try(with_errors), shorter
        return next_try(self._forcing(with_errors), masks_calls=True), shorter

    def begin(self, next_try: NextTry, needs: ReplyRequirements) -> None:
        self._earlier.append(self.holder)
        self._conversation, self._needs = next_try.conversation, needs
        self.holder = CallHolder(needs, [call for holder in self._earlier for call in holder.accepted])

    async def last_events(self) -> list[Event]:
        """Return what has been held back, once no try follows. Raise `ApiError` if the mask has distorted a call."""
        holder, earlier = self.holder, self._earlier
        if self._needs.masks_calls:
            for call in holder.accepted:
                await self._check_masked(call)
        events: list[Event] = []
        # A later try's text was held back. If that try made no call, the text is the model's answer.
        text = "".join(holder.text)
        if earlier and not holder.calls and text:
            gap = "\n\n" if earlier[0].text else ""
            events.append(Content(gap + text))
        # A corrected call goes before the calls that followed the invalid one.
        for one_try in (holder, *reversed(earlier)):
            events += one_try.waiting
        return events

    async def _check_masked(self, call: ToolCall) -> None:
        """Raise if the mask only cut short or padded an invalid value. Otherwise record the values that it chose."""
        tool = self._needs.tool_named(call.name)
        assert tool
        work = partial(distorted, call, tool, self._rejections())
        if distortion := await run_in_worker(work, compiles_grammars=True):
            raise _failure(*distortion, "holding the model to the schema would only cut that value short or pad it")
        self.masked += masked_values(call, self._earlier[-1].rejections)

    def _rejections(self) -> list[Rejection]:
        return [rejection for holder in (*self._earlier, self.holder) for rejection in holder.rejections]

    def _forcing(self, conversation: Conversation) -> Conversation:
        """Return the conversation with a demand for the calls that were rejected."""
        # The model has reasoned in its own tries, and a call inside its reasoning would escape the mask.
        forced = structs.replace(conversation, tool_choice="required", reasoning_budget=0, reasoning_budget_message="")
        names = [rejection.call.name for rejection in self.holder.rejections]
        # With no call, or one to an unknown tool, any tool will do.
        if not (names and all(map(self._needs.tool_named, names))):
            return forced
        is_parallel = conversation.parallel_calls and len(names) > 1
        return structs.replace(forced, allowed_tools=tuple(dict.fromkeys(names)), parallel_calls=is_parallel)


def _failure(rejection: Rejection, violation: Violation, why_final: str) -> ApiError:
    subject = f"The argument '{path_text(violation.path)}'" if violation.path else "The call"
    if violation.path and violation.value is not None:
        value = json.dumps(violation.value, ensure_ascii=False)
        if len(value) > _LONGEST_SHOWN:
            value = value[:_LONGEST_SHOWN] + "…"
        subject += f", which is {value},"
    message = f"the model made no valid call to '{rejection.call.name}'. {subject} is wrong, and {why_final}."
    return _error(f"{message} {violation.message}")


def _error(message: str) -> ApiError:
    return ApiError(message, status=502, code="invalid_tool_call")

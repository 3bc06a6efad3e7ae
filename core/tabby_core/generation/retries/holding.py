"""Holds each strict or forced call of one try back until it has been judged. Other calls stream as they come."""

import json
from collections.abc import Callable
from functools import partial

from msgspec import structs

from tabby_core.api import Arguments, CallEnd, CallStart, Content, Event, ToolCall
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.generation.retries.judging import Rejection, judge, judge_unfinished
from tabby_core.runtime.threads import run_in_worker
from tabby_core.syntax.schema.types import is_same_value

_FIRST_LOOK = 256  # characters of arguments. An unfinished call is judged at this length, and at each double of it.
_MOST_STRAY_TEXT = 200  # characters that a reply may have in place of a forced call, before it is stopped


class CallHolder:
    """Sifts the events of one try. A `RetryPolicy` makes it, and it runs on the event loop.

    Once a call is rejected, no later call goes out yet, so that the corrected call can take its place in the order.
    """

    def __init__(self, needs: ReplyRequirements, earlier: list[ToolCall] | None) -> None:
        """`earlier` has the accepted calls of earlier tries. It is None in the first try."""
        self.text: list[str] = []  # the content before the first rejected call
        self.calls: list[ToolCall] = []  # all that have ended, in order
        self.rejections: list[Rejection] = []
        self.waiting: list[Event] = []  # the events of the accepted calls that have not gone out
        self.is_futile = False  # the rest of the try would be of no use
        self._needs = needs
        self._is_first_try = earlier is None
        self._earlier_calls = earlier or []
        self._start: CallStart | None = None  # of the open call
        self._arguments: list[str] = []
        self._length = 0  # of its arguments so far
        self._next_look = _FIRST_LOOK
        self._is_held = False
        self._stray_text = 0

    @property
    def accepted(self) -> list[ToolCall]:
        rejected = {rejection.call.id for rejection in self.rejections}
        return [call for call in self.calls if call.id not in rejected]

    async def sift(self, events: list[Event]) -> list[Event]:
        """Return those of the events, and of earlier ones, that may go out now."""
        sent: list[Event] = []
        for event in events:
            if not isinstance(event, Content | CallStart | Arguments | CallEnd):
                sent.append(event)
            elif self.is_futile:
                continue
            elif isinstance(event, Content):
                sent += self._add_content(event)
            else:
                sent += await self._add_to_call(event)
        return sent

    def _add_content(self, event: Content) -> list[Event]:
        """Return the text if it may go out now. Text in place of a forced call, or after a rejected one, never does."""
        if self._needs.call_required:
            self._stray_text += len(event.text)
            self.is_futile = self._stray_text > _MOST_STRAY_TEXT
        elif not self.rejections:
            self.text.append(event.text)
            # In a later try, text before a call is an apology for a mistake that the client never saw.
            if self._is_first_try:
                return [event]
        return []

    async def _add_to_call(self, event: CallStart | Arguments | CallEnd) -> list[Event]:
        if isinstance(event, CallStart):
            self._start = event
            self._arguments = []
            self._length = 0
            self._next_look = _FIRST_LOOK
            # A call in a later try is held because it may be a repeat.
            self._is_held = self._needs.promises(event.name) or bool(self.rejections) or not self._is_first_try
        elif isinstance(event, Arguments):
            self._arguments.append(event.text)
            self._length += len(event.text)
            if self._length >= self._next_look:
                self._next_look = 2 * self._length
                self.is_futile = await self._rejects(judge_unfinished)
        elif event.status != "abandoned":  # an abandoned call was cut off from outside, as by the token limit
            if await self._rejects(partial(judge, is_broken=event.status == "broken")):
                return []
            return self._accept(event)
        return [] if self._is_held else [event]

    async def _rejects(self, judge_: Callable[[ToolCall, ReplyRequirements], Rejection | None]) -> bool:
        """Judge the open call if it is strict or forced. If it is invalid, record that and return True."""
        call = self._call()
        if not self._needs.promises(call.name):
            return False
        rejection = await run_in_worker(partial(judge_, call, self._needs), compiles_grammars=True)
        if rejection:
            self.calls.append(call)
            self.rejections.append(rejection)
        return rejection is not None

    def _accept(self, end: CallEnd) -> list[Event]:
        call = self._call()
        self.calls.append(call)
        if not self._is_held:
            return [end]
        if any(_is_repeat(call, earlier) for earlier in self._earlier_calls):
            return []
        events: list[Event] = [CallStart(call.id, call.name), Arguments(call.arguments), end]
        # A masked call waits too, because `RetryPolicy` must first check that the mask has not distorted it.
        if self.rejections or self._needs.masks_calls:
            self.waiting += events
            return []
        return events

    def _call(self) -> ToolCall:
        assert self._start
        return ToolCall(self._start.id, self._start.name, "".join(self._arguments))


def _is_repeat(call: ToolCall, earlier: ToolCall) -> bool:
    """A model that corrects one call often writes the others again, and those must not run twice."""
    if structs.replace(call, id=earlier.id) == earlier:
        return True
    try:
        return call.name == earlier.name and is_same_value(json.loads(call.arguments), json.loads(earlier.arguments))
    except ValueError:  # an ordinary call is accepted even if it is broken
        return False

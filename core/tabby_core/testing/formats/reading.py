"""Runs the parser on a text, and returns the result in a form that tests can compare."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from msgspec import Struct

from tabby_core.api import Arguments, CallEnd, CallStart, Content, Event, Reasoning, Tool, ToolFormat, Trace
from tabby_core.syntax.parser.reply import ParseOptions, Parser
from tabby_core.syntax.tags import THINK, TagPair


class ReadCall(Struct):
    """One call that the parser reported. Its status is "open" until its `CallEnd` arrives."""

    name: str
    arguments: str = ""
    status: str = "open"

    def decoded(self) -> Any:
        """Return the arguments as a strict JSON client would decode them, or None if it would refuse them."""
        try:
            self.arguments.encode()
            return json.loads(self.arguments, parse_constant=int)  # `int` raises for NaN and Infinity
        except ValueError:
            return None


class Reading(Struct):
    """Everything that the parser found in one text. Neighbouring traces of one kind are joined."""

    reasoning: str
    content: str
    calls: list[ReadCall]
    traces: list[tuple[str, str]]  # the whole raw text as (kind, text), where a kind is such as "markup"

    @property
    def whole_calls(self) -> list[tuple[str, str]]:
        return [comparable(call.name, call.decoded()) for call in self.calls if call.status == "complete"]


def comparable(name: str, arguments: Any) -> tuple[str, str]:
    """Return the call with its arguments as JSON text, because as Python values True would equal 1."""
    return name, json.dumps(arguments, ensure_ascii=False)


def new_parser(format_: ToolFormat, tools: Sequence[Tool] | None, *, trace: bool = False) -> Parser:
    tags = format_.reasoning or THINK
    splitter = None if format_.messages else TagPair(*tags).splitter("undecided")
    return Parser(format_, ParseOptions(tools=tools, trace=trace), splitter)


def read(
    format_: ToolFormat, chunks: str | Iterable[str], tools: Sequence[Tool] | None, *, cut_off: bool = False
) -> Reading:
    """Parse the chunks, and assert the guarantees that the parser gives for any text, such as the order of events."""
    chunks = [chunks] if isinstance(chunks, str) else list(chunks)
    text = "".join(chunks)
    parser = new_parser(format_, tools, trace=True)
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(cut_off=cut_off)
    traces = [event for event in events if isinstance(event, Trace)]
    assert "".join(trace.text for trace in traces) == text, f"the traces do not join to {text!r}"
    calls = _calls_in(events, text)
    for call in calls:
        is_valid = isinstance(call.decoded(), dict)
        assert is_valid == (call.status == "complete"), f"{text!r} gives {call}"
    runs_of_one_kind = groupby(traces, lambda trace: trace.kind)
    return Reading(
        reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
        content="".join(event.text for event in events if isinstance(event, Content)),
        calls=calls,
        traces=[(kind, "".join(trace.text for trace in run)) for kind, run in runs_of_one_kind],
    )


def _calls_in(events: Iterable[Event], text: str) -> list[ReadCall]:
    """Return the calls, and assert that each is a `CallStart`, its `Arguments` and a `CallEnd`, in that order."""
    calls: list[ReadCall] = []
    for event in events:
        in_call = bool(calls) and calls[-1].status == "open"
        belongs_in_call = isinstance(event, Arguments | CallEnd)
        assert isinstance(event, Trace) or in_call == belongs_in_call, f"{text!r} gives {event} out of order"
        assert getattr(event, "text", None) != "", f"{text!r} gives an empty {event}"
        match event:
            case CallStart():
                calls.append(ReadCall(event.name))
            case Arguments():
                calls[-1].arguments += event.text
            case CallEnd():
                calls[-1].status = event.status
    assert not calls or calls[-1].status != "open", f"{text!r} gives a call that never ends"
    return calls

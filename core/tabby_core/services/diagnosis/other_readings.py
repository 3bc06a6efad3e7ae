"""Reads a raw output in other ways than its request does: in every installed format, and without the tools."""

import re
from collections.abc import Iterable, Sequence

from tabby_core.api import CallEnd, CallStart, Event, Reply, Tool, ToolFormat, Trace
from tabby_core.runtime.worker_task import checkpoint
from tabby_core.syntax.markers import any_of
from tabby_core.syntax.parser.logged import parse_events


def better_formats(
    output: str, events: list[Event], current: ToolFormat | None, tools: Sequence[Tool], formats: Iterable[ToolFormat]
) -> list[str]:
    """Return the formats that find more calls than `current` did in `events`. In a tie, less leftover text wins."""
    to_beat = _score(events, tools)
    if current and _score(_read(output, current, tools), tools) > to_beat:
        return []  # the model's own format reads the calls, so it is the request that rules them out
    # Some formats have calls only at the start of the answer, so the text without its reasoning is tried too.
    answer = "".join(event.text for event in events if isinstance(event, Trace) and event.kind in ("content", "call"))
    ranked = []
    for format_ in formats:
        for text in {output, answer}:
            checkpoint()
            reading = _read(text, format_, tools)
            score = _score(reading, tools)
            if score > to_beat:
                ranked.append((-score, len(Reply.of(reading).content), format_.name))
    best_first = [name for _, _, name in sorted(ranked)]
    return list(dict.fromkeys(best_first))  # a format may have read both texts


def undeclared_calls(events: list[Event], format_: ToolFormat, tools: Sequence[Tool]) -> list[str]:
    """Return the names in the calls that were read as content only because the request has no such tool."""
    content = Reply.of(events).content
    declared = {tool.name for tool in tools}
    of_any_name = parse_events(content, format_, extractor=None, tools=None)
    return [name for name in _whole_calls(of_any_name) if name not in declared]


def like_a_call(tools: Sequence[Tool]) -> re.Pattern[str]:
    """Return a pattern for a call in any format: a tool's name, which it captures, and the start of the arguments."""
    name = rf"""(?<!\w)({any_of(tool.name for tool in tools)})["']?"""
    number = r"""(?::\d+| \w+="\d+")?"""  # as in `get_tide:0` or `"get_tide" index="1"`
    arguments = r"""[(<{\[>]|```json|,\s*["']\w+["']\s*:"""  # the last is as in `"get_tide", "arguments":`
    return re.compile(rf"{name}{number}\s*(?:{arguments})")


def _read(text: str, format_: ToolFormat, tools: Sequence[Tool]) -> list[Event]:
    # Where no marker opens a call, only a declared name proves one. Other formats can do without the tools.
    return parse_events(text, format_, extractor=None, tools=tools if tools or format_.at_start else None)


def _score(events: list[Event], tools: Sequence[Tool]) -> int:
    """Count the whole calls. One of a declared tool counts twice, because a wrong format may misread a name."""
    declared = {tool.name for tool in tools}
    return sum(2 if name in declared else 1 for name in _whole_calls(events))


def _whole_calls(events: list[Event]) -> list[str]:
    names = [event.name for event in events if isinstance(event, CallStart)]
    ends = [event for event in events if isinstance(event, CallEnd)]
    return [name for name, end in zip(names, ends, strict=False) if end.status == "complete"]

"""Parses a logged generation again, without its model, as `RunningGeneration` did while it streamed."""

import dataclasses
from collections.abc import Sequence

import msgspec

from tabby_core.api import (
    CallEnd,
    CallStart,
    Content,
    Event,
    JsonObject,
    ModelText,
    Reasoning,
    Reply,
    SetupError,
    Splitter,
    Tool,
    ToolFormat,
)
from tabby_core.generation.log.entries import LoggedGeneration, Parsing, format_from_data
from tabby_core.plugins.loading import Plugins
from tabby_core.syntax.literals import without_frame
from tabby_core.syntax.parser.reply import ParseOptions, Parser
from tabby_core.syntax.stops import StopScanner, StopStrings


def replay(
    entry: LoggedGeneration, plugins: Plugins, format_: ToolFormat | None, tools: Sequence[Tool] | None
) -> Reply:
    """Return the reply that the output gives. `format_` and `tools` replace the logged ones."""
    parsing = entry.parsing
    if parsing and tools is not None:
        parsing = msgspec.structs.replace(parsing, tools=tuple(tools))
    events = _parse(entry, parsing, plugins, format_) if parsing else [Content(entry.output)]
    if entry.stop:
        scanner = StopScanner(StopStrings(entry.stop))
        events = [*scanner.apply(events), Content(scanner.flush())]
    return Reply.of(events)


def _parse(entry: LoggedGeneration, parsing: Parsing, plugins: Plugins, format_: ToolFormat | None) -> list[Event]:
    """Return the events that the client got, with the ids that its calls had."""
    try:
        tuples: JsonObject = {name: tuple(value) for name, value in parsing.options.items() if isinstance(value, list)}
        options = ParseOptions(**(parsing.options | tuples))
        format_ = format_ or _format_of(parsing, plugins)
    except (ValueError, TypeError, KeyError) as error:
        raise SetupError(f"the entry's `parsing` cannot be read: {error}") from None
    parser = Parser(format_, msgspec.structs.replace(options, tools=parsing.tools), _splitter_of(parsing, plugins))
    events = parser.prime(parsing.reply_prefix) if parsing.reply_prefix else []  # the start that was in the prompt
    events += parser.feed(entry.output)
    last = parser.finish(cut_off=entry.cut_off)
    if parsing.call_required and entry.cut_off:
        last = [event for event in last if type(event) is not Content]  # it is the start of a call, and no answer
    kept: list[Event] = []
    ids = iter(parsing.call_ids)
    for event in (*events, *last):
        if type(event) is CallStart:
            event.id = next(ids, event.id)
        if not (parsing.hide_reasoning and type(event) is Reasoning):
            kept.append(event)
        if parsing.stop_after_call and type(event) is CallEnd:
            break
    return kept


def _format_of(parsing: Parsing, plugins: Plugins) -> ToolFormat | None:
    if parsing.derived_format:
        return format_from_data(parsing.derived_format)
    if parsing.format is None:
        return None
    format_ = dataclasses.replace(plugins.format(parsing.format), answer=parsing.format_answer)
    return without_frame(format_) if parsing.lacks_frame else format_


def _splitter_of(parsing: Parsing, plugins: Plugins) -> Splitter | None:
    if (logged := parsing.reasoning) is None:
        return None
    tags = logged.opener, logged.closer
    extractor = plugins.extractor(logged.extractor)
    if (extractor.opener, extractor.closer) != tags:  # it chose its tags by model, so it gets one with just these
        extractor = extractor.for_model(ModelText(template="".join(tags), added_tokens=tags, likely_tags=(tags,)))
    return extractor.splitter(parsing.start)

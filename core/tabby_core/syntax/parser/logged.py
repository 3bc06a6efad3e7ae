"""Parses a model's complete output without its prompt, such as a generation from a log."""

from collections.abc import Sequence

from tabby_core.api import CallEnd, Event, Finish, ReasoningExtractor, Tool, ToolFormat
from tabby_core.syntax.parser.reply import ParseOptions, Parser


def parse_events(
    text: str,
    format_: ToolFormat | None,
    extractor: ReasoningExtractor | None,
    tools: Sequence[Tool] | None,
    *,
    cut_off: bool = False,
    trace: bool = False,
) -> list[Event]:
    """Return all the events of the output, ending with a `Finish`. Set `cut_off` if a token limit ended it."""
    splitter = None
    if extractor:
        # A closer with no opener before it shows that the prompt had opened the reasoning.
        before, closer, _ = text.partition(extractor.closer)
        splitter = extractor.splitter("open" if closer and extractor.opener not in before else "undecided")
    ends = (*format_.stop_strings, *format_.stop_tokens) if format_ else ()
    parser = Parser(format_, ParseOptions(tools=tools, end_markers=ends, trace=trace), splitter)
    events = parser.feed(text) + parser.finish(cut_off=cut_off)
    if cut_off:
        return [*events, Finish("length")]
    has_calls = any(isinstance(event, CallEnd) for event in events)
    return [*events, Finish("tool_calls" if has_calls else "stop")]

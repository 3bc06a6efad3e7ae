"""Parses a model's raw output outside the server, such as a generation from a log. It needs no model and no torch."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tabby_core.api import Reply, Tool, ToolFormat
from tabby_core.plugins.loading import Plugins
from tabby_core.syntax.parser.logged import parse_events
from tabby_core.syntax.tags import THINK, TagPair


def parse(
    text: str,
    format: str | ToolFormat,
    tools: Sequence[Tool | Mapping[str, Any]] | None = None,
    *,
    cut_off: bool = False,
) -> Reply:
    """Split a model's raw output into reasoning, content and calls.

    `format` is a `ToolFormat`, or the name of an installed one. `tools` holds `Tool` objects or dicts in OpenAI's
    shape. Some formats write `3` and `"3"` alike; the tools' schemas then decide each value's type, which is otherwise
    guessed. Set `cut_off` if the output was ended from outside, such as by a token limit.
    """
    format_ = _installed().format(format) if isinstance(format, str) else format
    tags = format_.reasoning if format_.reasoning and any(tag in text for tag in format_.reasoning) else THINK
    declared = None if tools is None else list(map(_as_tool, tools))
    extractor = None if format_.messages else TagPair(*tags)  # a series of messages marks reasoning in its headers
    return Reply.of(parse_events(text, format_, extractor, declared, cut_off=cut_off))


@cache
def _installed() -> Plugins:
    return Plugins()


def _as_tool(tool: Tool | Mapping[str, Any]) -> Tool:
    if isinstance(tool, Tool):
        return tool
    function = tool.get("function", tool)
    return Tool(function["name"], parameters=function.get("parameters"))

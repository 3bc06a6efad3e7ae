"""Judges a reply to a check, and says whether the model or the tool format is to blame for a wrong one."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from tabby_core.api import Event, Reply, ToolFormat
from tabby_core.cli.verify.checks import TOOLS, Scenario
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.services.diagnosis.other_readings import better_formats, like_a_call
from tabby_core.syntax.schema.types import is_same_value

MIN_SHARE = 0.5  # the share of checks that a model must pass to count as usable by an agent

_LIKE_A_CALL = like_a_call(TOOLS)


class Result(Struct, frozen=True):
    """The outcome of one check."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    is_essential: bool = False
    fault: Literal["model", "format", "server"] | None = None
    reason: str = ""
    output: str = ""  # exactly what the model wrote
    seconds: float = 0


def is_usable(results: list[Result]) -> bool:
    ran = [result for result in results if result.status != "skipped"]
    failures = [result for result in ran if result.status == "failed"]
    is_fatal = any(result.is_essential or result.fault != "model" for result in failures)
    return not is_fatal and len(ran) - len(failures) >= MIN_SHARE * len(ran)


def format_mistake(events: list[Event], output: str, chat: ChatSetup, formats: Iterable[ToolFormat]) -> str:
    """Return how the tool format misread the raw `output` as `events`, or the empty string if it read it correctly."""
    style = chat.style
    reply = Reply.of(events)
    if style.format is None:
        return "no format reads this model's calls" if _LIKE_A_CALL.search(output) else ""
    if style.detected is None:
        return ""  # the format is the fallback that the prompt teaches, so a mismatch is the model's mistake
    if not reply.calls and _LIKE_A_CALL.search(reply.content):
        better = better_formats(output, events, style.format, TOOLS, formats)
        advice = f"set tool_format: {better[0]}" if better else "write a plugin with: tabby-core new-plugin format NAME"
        return f"the model wrote a call that {style.format.name} does not read; {advice}"
    leaked = sorted(token for token in chat.control_tokens if token in reply.content)
    return f"the markup {leaked[0]} is left in the answer" if leaked else ""


def model_mistake(check: Scenario, reply: Reply) -> str:
    """Return what is wrong with a correctly parsed reply, or the empty string if it passes the check."""
    try:
        calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
    except ValueError:
        return "it broke the syntax of its call"
    if check.reasons and not reply.reasoning.strip():
        return "it did not reason, with thinking on"
    if check.answer:
        if calls:
            return f"it called {reply.calls[0].name} when it should have answered in text"
        return "" if check.answer(reply.content.strip()) else "its answer lacks what was asked for"
    if not calls:
        return "it ran out of tokens before any call" if reply.finish.reason == "length" else "it made no call"
    if check.copied:
        _, first_arguments = calls[0]
        text = first_arguments.get("text")
        if isinstance(text, str) and text.removesuffix("\n") != check.copied:
            return f"it did not copy the text exactly: a client would get {text!r} in place of {check.copied!r}"
    has_all = all(any(_matches(wanted, call) for call in calls) for wanted in check.calls)
    if has_all and len(calls) == len(check.calls):
        return ""
    wanted_text = ", ".join(f"{name}({json.dumps(arguments)})" for name, arguments in check.calls)
    return f"the right call is {wanted_text}"


def _matches(wanted: Any, got: Any) -> bool:
    """Return whether a value is as wanted. A string may have more text and another case, and an object more keys."""
    if isinstance(wanted, str):
        return isinstance(got, str) and wanted.lower() in got.lower()
    if isinstance(wanted, dict):
        return isinstance(got, dict) and all(_matches(value, got.get(key)) for key, value in wanted.items())
    if isinstance(wanted, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(wanted) and all(map(_matches, wanted, got))
    return is_same_value(wanted, got)

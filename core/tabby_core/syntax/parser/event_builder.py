"""Turns what the parser's readers find into events.

It separates reasoning from content with a `Splitter`, trims the whitespace that only separates text from markup, gives
each call an id, and drops every call after the first if the request forbids parallel calls.
"""

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from tabby_core.api import Arguments, CallEnd, CallStart, Content, Event, Piece, Reasoning, Splitter, Tool, Trace
from tabby_core.syntax.ids import IdIssuer
from tabby_core.syntax.schema.types import ParameterTypes

_FRAMING = re.compile(r"\s*\n| \Z")  # leading blank lines or a lone space, which are dropped; an indent is kept

# What a mismatch is in. A "mention" is one marker in reasoning, with which the model may not have meant to call.
Subject = Literal["call", "mention", "header"]


class ParseOptions(Struct, frozen=True, kw_only=True):
    """The settings of one `Parser`, which come from the request and from the model's chat template."""

    # With None, calls are read and their types are guessed. With an empty list, no text is read as a call.
    tools: Sequence[Tool] | None = None
    allowed_tools: Collection[str] | None = None  # a call to another tool stays text
    parallel_calls: bool = True
    calls_in_reasoning: bool = True
    end_markers: tuple[str, ...] = ()  # outside a call, one of these ends the reply
    hidden_markers: tuple[str, ...] = ()  # outside a call, these are removed from the text
    # These keep the whitespace at the ends of the text. A template that adds none of its own needs that, in order to
    # repeat the reply exactly in the next prompt.
    exact_reasoning: bool = False
    exact_content: bool = False
    recover: bool = True  # accept a model's common mistakes, such as a missing wrapper
    trace: bool = False  # also emit `Trace` events, which label each part of the raw output

    @property
    def reads_calls(self) -> bool:
        return self.tools is None or bool(self.tools)


class Mismatch(Struct, frozen=True):
    """A place where a call or a header leaves its format. A parser records these only when it traces."""

    cause: str
    unread: int  # how many characters of the text fed so far come after the place
    call: int | None  # the call's index, or None if it never began and its text counts as prose
    subject: Subject = "call"


@dataclass
class _Text:
    """The reasoning or the content. Whitespace waits for other text, so that a reply of calls has no blank content."""

    event: type[Reasoning] | type[Content]
    exact: bool  # keep the whitespace at both ends
    started: bool = False  # some text has been sent
    space: list[str] = field(default_factory=list)  # the whitespace that is held back

    def add(self, text: str) -> str:
        """Add text, and return the part that can be sent."""
        keeps_whitespace = self.exact and (self.started or not text.isspace())
        visible = text if keeps_whitespace else text.rstrip()
        if not visible:
            self.space.append(text)
            return ""
        trailing_space = text[len(visible) :]
        if self.space:
            visible = "".join(self.space) + visible
            self.space.clear()
        if trailing_space:
            self.space.append(trailing_space)
        if not (self.started or self.exact):
            leading_space = visible[: len(visible) - len(visible.lstrip())]
            if framing := _FRAMING.match(leading_space):
                visible = visible[framing.end() :]
        self.started = True
        return visible


class EventBuilder:
    """Collects the events of one reply until `take` is called."""

    def __init__(self, options: ParseOptions, splitter: Splitter, ids: IdIssuer) -> None:
        self.splitter = splitter
        self.in_call = False
        self.follows_text = False  # visible text has come since the last markup or call
        self.answer_was_opened = False  # an opener in plain words has begun the answer
        self.held_by_splitter = 0  # how many characters the splitter is holding back
        self.calls = 0  # the number of calls that have started, including dropped ones
        self.untraced = ""  # raw output that no `Trace` event covers yet; kept only when tracing
        self.mismatches: list[Mismatch] = []
        self._options = options
        self._ids = ids
        self._events: list[Event] = []
        self._texts = {
            "reasoning": _Text(Reasoning, options.exact_reasoning),
            "content": _Text(Content, options.exact_content),
        }
        self._arguments: list[str] = []
        self.add_arguments = self._arguments.append
        self._drops_call = False
        self._characters_to_drop = 0  # how much of the coming reasoning and content must not be sent

    @property
    def answer_has_begun(self) -> bool:
        return self.answer_was_opened or self._texts["content"].started or self.calls > 0

    def declares(self, name: str) -> bool:
        """Return whether the request declares this tool. Every name counts if the tools are unknown."""
        return self._options.tools is None or any(tool.name == name for tool in self._options.tools)

    def accepts(self, name: str) -> bool:
        return self._options.allowed_tools is None or name in self._options.allowed_tools

    def types_of(self, name: str) -> ParameterTypes:
        return ParameterTypes(next((tool.parameters for tool in self._options.tools or () if tool.name == name), None))

    def take(self) -> list[Event]:
        if self._arguments:
            self._flush_arguments()
        events, self._events = self._events, []
        return events

    def add_prose(self, text: str) -> None:
        """Add text from outside any call. The splitter decides whether it is reasoning or content."""
        self.held_by_splitter += len(text)
        self.follows_text = self.follows_text or not text.isspace()
        self._add_pieces(self.splitter.feed(text))

    def start_call(self, name: str, proposed_id: str = "") -> None:
        """Report a call's start, and open its arguments. `proposed_id` is the id that the model wrote, if any."""
        self.flush()
        self._characters_to_drop = 0
        self._drops_call = self.calls > 0 and not self._options.parallel_calls
        self.in_call = True
        self.calls += 1
        if not self._drops_call:
            self._events.append(CallStart(self._ids.issue(name, proposed_id), name))
        self.add_arguments("{")

    def end_call(self, status: Literal["complete", "broken", "abandoned"]) -> None:
        if status == "complete":
            self.add_arguments("}")
        self.add_event(CallEnd(status))

    def add_event(self, event: Content | CallStart | Arguments | CallEnd) -> None:
        """Add a ready-made event, such as one from a format's custom parser."""
        match event:
            case Content():
                self.add_prose(event.text)
            case CallStart():
                self.start_call(event.name, event.id)
                self._arguments.clear()  # drops the brace that `start_call` adds, as these events bring their own
            case Arguments():
                self.add_arguments(event.text)
            case CallEnd():
                self._flush_arguments()
                self.in_call = False
                if not self._drops_call:
                    self._events.append(event)
                elif event.status == "broken":
                    # The end of a broken call is unknown, so drop the text after it.
                    self._characters_to_drop = sys.maxsize

    def add_mismatch(self, cause: str, unread: int, subject: Subject = "call") -> None:
        if self._options.trace:
            self.mismatches.append(Mismatch(cause, unread, self.calls - 1 if self.in_call else None, subject))

    def trace_up_to(self, unread: int, kind: Literal["call", "markup"]) -> None:
        """Emit a `Trace` for the raw output that has none yet, except for its last `unread` characters."""
        self._trace(kind, self.untraced[: len(self.untraced) - unread])

    def flush(self) -> None:
        """Emit the text that the splitter is holding back, because a call or markup follows."""
        self.follows_text = False
        self._add_pieces(self.splitter.flush())

    def forget_text(self, and_next: int) -> None:
        """Drop the text so far and this many further characters, because they are the client's own reply prefix."""
        self._events = [event for event in self._events if not isinstance(event, Reasoning | Content)]
        for text in self._texts.values():
            text.space.clear()
        self._characters_to_drop = self.held_by_splitter + and_next
        # If some of the prefix is still to come, content counts as begun, so that the model's leading whitespace stays.
        if self._characters_to_drop:
            self._texts["content"].started = True

    def finish(self) -> None:
        self.flush()
        content = self._texts["content"]
        only_follows_reasoning = self._texts["reasoning"].started and not content.started
        # Whitespace that is still held back is content, unless it only follows reasoning or stands beside calls.
        if content.space and not self.calls and not only_follows_reasoning:
            self._events.append(Content("".join(content.space)))

    def _add_pieces(self, pieces: list[Piece]) -> None:
        """Turn the splitter's pieces into events, except for markup and for the characters that are to be dropped."""
        for kind, piece in pieces:
            self.held_by_splitter -= len(piece)
            wanted = piece
            if self._characters_to_drop:
                wanted = piece[self._characters_to_drop :]
                self._characters_to_drop = max(self._characters_to_drop - len(piece), 0)
            if kind != "markup":
                text = self._texts[kind]
                if visible := text.add(wanted):
                    self._events.append(text.event(visible))
            if self._options.trace:
                self._trace(kind, piece)

    def _trace(self, kind: Literal["reasoning", "content", "call", "markup"], text: str) -> None:
        if text:
            self._events.append(Trace(kind, text))
            self.untraced = self.untraced[len(text) :]

    def _flush_arguments(self) -> None:
        text = "".join(self._arguments)
        self._arguments.clear()
        if text and not self._drops_call:
            self._events.append(Arguments(text))

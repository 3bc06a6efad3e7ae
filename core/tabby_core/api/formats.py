"""A tool format is data. From it the core derives a parser, a grammar, a writer and detection."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Protocol

from tabby_core.api.events import Arguments, CallEnd, CallStart, Content
from tabby_core.api.requests import Message, Tool
from tabby_core.api.vocabulary import (
    Call,
    Elements,
    Envelope,
    Id,
    Index,
    Maybe,
    Messages,
    Name,
    Parameters,
    Part,
    Wrapper,
)


@dataclass(frozen=True)
class CallIds:
    """The shape of ids, for a family that is particular about them."""

    fits: Callable[[str, str], object]  # given a tool's name and an id
    spell: Callable[[str, int], str]  # given a tool's name and a number
    counted: bool = False  # the numbers count up through a conversation; otherwise they are random


class CustomParser(Protocol):
    """Reads what the vocabulary cannot say. Reasoning is split from its `Content` afterwards."""

    def feed(self, text: str) -> Iterable[Content | CallStart | Arguments | CallEnd]: ...

    def finish(self, cut_off: bool) -> Iterable[Content | CallStart | Arguments | CallEnd]: ...


@dataclass(frozen=True, eq=False)
class ToolFormat:
    name: str
    _: KW_ONLY
    call: Call
    wrapper: Wrapper | None = None
    messages: Messages | None = None
    separator: str = ""  # between two calls
    lead: str = ""  # between text and the first call: whitespace, or with `at_start` a marker that calls may follow
    parallel: bool = True  # false if the model stops after each call

    aliases: tuple[str, ...] = ()
    reasoning: tuple[str, str] | None = None  # the family's usual tags
    stop_tokens: tuple[str, ...] = ()  # end the turn, where the tokenizer has them
    stop_strings: tuple[str, ...] = ()  # end the turn outside a call, even when spelled out in ordinary tokens
    ids: CallIds | None = None
    effort_variable: str = "reasoning_effort"  # what the family's templates call it
    history: Callable[[list[Message]], list[Message]] | None = None  # a fix-up that probing cannot find
    templates: Mapping[str, Path] = field(default_factory=dict)  # offered to `prompt_template`, by name
    parser: Callable[[Sequence[Tool]], CustomParser] | None = None

    architectures: tuple[str, ...] = ()  # prefixes, which only break a tie in detection
    switch: str = ""  # a config key that turns it on or off; a format with one outranks `tool_format` once detected
    fallback: bool = False  # taught to models whose template knows no tools

    at_start: bool = False  # calls have no marker, so they count only where the answer begins and with a declared name
    answer: tuple[str, str] | None = None  # tags around the answer's own text; the second may be empty
    markup: tuple[str, ...] = ()  # further markers that the model writes around its answer or calls, and are dropped

    def __post_init__(self) -> None:
        mistake = next(self._mistakes(), None)
        if mistake:
            raise ValueError(f"format {self.name!r}: {mistake}")

    @property
    def named_by_header(self) -> bool:
        """Whether only a message's header names the tool."""
        return not isinstance(self.call.body, Envelope) and not any(isinstance(part, Name) for part in self.call.head)

    def _mistakes(self) -> Iterator[str]:
        call, wrapper = self.call, self.wrapper
        if not isinstance(call, Call):
            yield "call must be a Call"
        for key in ("aliases", "stop_tokens", "stop_strings", "architectures", "markup"):
            if isinstance(getattr(self, key), str):
                yield f"{key} must be a tuple of strings, not a string"
        if wrapper and (isinstance(wrapper.open, str) or isinstance(wrapper.close, str)):
            yield "a Wrapper's open and close must be tuples of literals, not strings"
        closing = (*call.tail, *(wrapper.close if wrapper else ()))
        opening = (*(wrapper.open if wrapper else ()), *call.head)
        for part in (*opening, *closing):
            if not isinstance(part, str | Name | Id | Index | Maybe):
                yield f"{part!r} is not a word of the vocabulary"
            if isinstance(part, Maybe) and not (part.parts and isinstance(part.parts[0], str)):
                yield "a Maybe must begin with a literal"
        if any(isinstance(part, Name | Id | Index) for part in closing):
            yield "only literals may follow the arguments"
        if self.named_by_header and not self.messages:
            yield "a call needs a Name or an Envelope"
        if not (self.named_by_header or self.at_start or (opening and _is_marker(opening[0]))):
            yield "a call or its wrapper must begin with a marker, unless at_start is set"
        if self.messages and (self.at_start or self.answer or self.markup):
            yield "at_start, answer and markup do not go with Messages, whose headers say what each text is"
        if self.answer and (isinstance(self.answer, str) or len(self.answer) != 2 or not _is_marker(self.answer[0])):
            yield "answer must be an opening tag, and a closing tag that may be empty"
        if isinstance(call.body, Elements):
            if not all(map(_is_marker, (*call.body.open, *call.body.close))):
                yield "Elements need text before and after the key, in both tags"
            if not any(map(_is_marker, call.tail)):
                yield "a literal must close the call after its Elements"
        if isinstance(call.body, Parameters):
            if any(isinstance(tags, str) or len(tags) != 2 for tags in (call.body.key, call.body.value)):
                yield "the key and the value of Parameters must each be an opening and a closing tag"
            if not all(map(_is_marker, (*call.body.key, call.body.value[1]))):
                yield "Parameters need both key tags and a closing value tag"
            if not any(map(_is_marker, call.tail)):
                yield "a literal must close the call after its Parameters"
        if self.reasoning and (len(self.reasoning) != 2 or not all(map(_is_marker, self.reasoning))):
            yield "reasoning must be an opening and a closing tag"


def _is_marker(part: Part) -> bool:
    return isinstance(part, str) and bool(part.strip())

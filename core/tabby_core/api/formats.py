"""`ToolFormat`, which describes how one family of models writes tool calls.

A format is data, built from the classes in `vocabulary`. The core derives four things from it: a parser for the model's
output, a grammar that keeps calls valid, a writer of calls, and the detection of models that use the format.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Protocol

from tabby_core.api.events import Arguments, CallEnd, CallStart, Content
from tabby_core.api.requests import Message, Tool
from tabby_core.api.vocabulary import Call, Elements, Envelope, Id, Index, Maybe, Messages, Name, Parameters, Wrapper


@dataclass(frozen=True)
class CallIds:
    """The rules for call ids, for a family of models whose templates accept only ids of a certain shape."""

    fits: Callable[[str, str], object]  # fits(tool_name, id) is true if the id has that shape
    spell: Callable[[str, int], str]  # spell(tool_name, number) returns an id of that shape
    counted: bool = False  # if true, the numbers count up through a conversation; if false, they are random


class CustomParser(Protocol):
    """A hand-written parser, for a syntax that the vocabulary cannot describe.

    The core makes a new one with `ToolFormat.parser` each time it reads an output, and afterwards separates the
    reasoning from its `Content` events. It may run on the event loop, a worker or the engine's thread, so it must not
    block.
    """

    def feed(self, text: str) -> Iterable[Content | CallStart | Arguments | CallEnd]:
        """Read the next piece of output, and return the events that it completes."""

    def finish(self, cut_off: bool) -> Iterable[Content | CallStart | Arguments | CallEnd]:
        """Return the remaining events. `cut_off` is true if the output ended before the model chose to stop."""


@dataclass(frozen=True, eq=False)
class ToolFormat:
    """A description of how one family of models writes tool calls.

    A plugin makes it at import and returns it from `tabby_tool_formats`. It is immutable, and all threads share it. A
    description that breaks a rule raises `ValueError`. This one describes `<call>{"name": "f", "arguments":
    {}}</call>`:

        ToolFormat("mine", call=Call("<call>", Envelope(), "</call>"))
    """

    name: str  # the value of `tool_format` that selects it
    _: KW_ONLY
    call: Call
    wrapper: Wrapper | None = None  # the text around the calls
    messages: Messages | None = None  # set if the whole reply is a series of messages with headers
    separator: str = ""  # the text between two calls
    # The whitespace between the answer's text and the first call. With `at_start` it may be a marker instead, and calls
    # may then follow that marker anywhere.
    lead: str = ""
    parallel: bool = True  # false if the model stops after each call

    aliases: tuple[str, ...] = ()  # other names that select it
    reasoning: tuple[str, str] | None = None  # the tags that usually open and close the family's reasoning
    stop_tokens: tuple[str, ...] = ()  # tokens that end the turn, if the model's tokenizer has them
    stop_strings: tuple[str, ...] = ()  # texts that end the turn outside a call, even if made of ordinary tokens
    ids: CallIds | None = None
    effort_variable: str = "reasoning_effort"  # the name of the reasoning effort in the family's chat templates
    # Rewrites the messages before the template renders them. It is for needs of a template that the core cannot
    # discover by rendering sample conversations.
    history: Callable[[list[Message]], list[Message]] | None = None
    # chat templates that `prompt_template` can select by name
    templates: Mapping[str, Path] = field(default_factory=dict)
    # Makes a hand-written parser from the request's tools. The grammar and the writer still come from `call`.
    parser: Callable[[Sequence[Tool]], CustomParser] | None = None

    # prefixes of the architecture in config.json; they only break ties in detection
    architectures: tuple[str, ...] = ()
    # The name of a config key that turns this format on or off. If a format with such a key is detected, it is used
    # even where `tool_format` names a format without one.
    switch: str = ""
    fallback: bool = False  # if true, models whose template has no tools are prompted to use this format

    # If true, calls have no opening marker. Text then counts as a call only at the start of the answer, and only if it
    # names a declared tool.
    at_start: bool = False
    answer: tuple[str, str] | None = None  # tags around the answer's text, which are dropped; the second may be empty
    markup: tuple[str, ...] = ()  # other markers that the model writes around its answer or calls; they are dropped

    def __post_init__(self) -> None:
        if mistake := next(self._mistakes(), None):
            raise ValueError(f"format {self.name!r}: {mistake}")

    @property
    def named_by_header(self) -> bool:
        """Whether the tool's name appears only in a message's header, and not in the call itself."""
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
        closing = (*call.tail, *wrapper.close) if wrapper else call.tail
        opening = (*wrapper.open, *call.head) if wrapper else call.head
        for part in (*opening, *closing):
            if not isinstance(part, str | Name | Id | Index | Maybe):
                yield f"{part!r} is not a word of the vocabulary: use a string, Name, Id, Index or Maybe"
            if isinstance(part, Maybe) and not (part.parts and isinstance(part.parts[0], str)):
                yield "a Maybe must begin with a literal"
        if any(isinstance(part, Name | Id | Index) for part in closing):
            yield "only literals may follow the arguments"
        if self.named_by_header and not self.messages:
            yield "a call needs a Name or an Envelope"
        begins_with_marker = opening and _is_marker(opening[0])
        if not (self.named_by_header or self.at_start or begins_with_marker):
            yield "a call or its wrapper must begin with a marker, unless at_start is set"
        if self.messages and (self.at_start or self.answer or self.markup):
            yield "at_start, answer and markup do not go with Messages, whose headers say what each text is"
        if self.answer and not (_is_pair(self.answer) and _is_marker(self.answer[0])):
            yield "answer must be an opening tag, and a closing tag that may be empty"
        yield from _body_mistakes(call)
        if self.reasoning and (len(self.reasoning) != 2 or not all(map(_is_marker, self.reasoning))):
            yield "reasoning must be an opening and a closing tag"


def _body_mistakes(call: Call) -> Iterator[str]:
    body = call.body
    if isinstance(body, Elements) and not all(map(_is_marker, (*body.open, *body.close))):
        yield "Elements need text before and after the key, in both tags"
    if isinstance(body, Parameters):
        if not (_is_pair(body.key) and _is_pair(body.value)):
            yield "the key and the value of Parameters must each be an opening and a closing tag"
        _, value_closer = body.value
        if not all(map(_is_marker, (*body.key, value_closer))):
            yield "Parameters need both key tags and a closing value tag"
    if isinstance(body, Elements | Parameters) and not any(map(_is_marker, call.tail)):
        yield f"a literal must close the call after its {type(body).__name__}"


def _is_pair(tags: Sequence[str]) -> bool:
    return not isinstance(tags, str) and len(tags) == 2


def _is_marker(part: object) -> bool:
    return isinstance(part, str) and bool(part.strip())

"""The grammar of a whole reply: reasoning, text and calls, in the model's own syntax.

Text is free up to a trigger, which is the point where it can only be the start of a call. A marker that the model
merely mentions is no trigger. llguidance's lexer is greedy and never goes back, so the text and its trigger are one
lexeme, and the call's grammar continues after the trigger.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tabby_core.api import Constraint, Envelope, Messages, Name, Start, Tool, ToolFormat
from tabby_core.syntax.grammar import answers, calls, free_calls
from tabby_core.syntax.grammar.export.expressions import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Expression,
    Rule,
    choice,
    intersection,
    lexeme,
    literal,
    optional,
    sequence,
)
from tabby_core.syntax.grammar.export.lark_reader import read_lark
from tabby_core.syntax.grammar.export.regexes import regex
from tabby_core.syntax.literals import arguments_opener, around_name, markers_in, wrapper_of

_BLANK = regex(r"[ \t\r\n]*")
_LEAD = optional(lexeme(regex(r"[ \n]{1,4}")))
_BEFORE_NAME = regex(r"(\n[ \t\r\n]*)?")  # not a lone space, which follows a marker that is only mentioned
_NAME_LETTER = regex("[A-Za-z0-9_]")


class _Exit(NamedTuple):
    """A way out of free text."""

    marker: Expression  # the text that ends the free text
    then: Expression  # what follows it
    decisive: Expression = EMPTY  # the marker counts only if this follows it


@dataclass(frozen=True, kw_only=True)
class ReplyGrammar:
    """Describes one reply. Its grammar is built on first use, which blocks and may raise `GrammarError`."""

    format: ToolFormat | None = None
    names: Sequence[str] = ()  # of the tools
    only_name: str | None = None  # the tool that a forced call must go to
    masked: Sequence[Tool] = ()  # forced calls are held to these tools' schemas, and are free if there are none
    call_required: bool = False
    parallel: bool = True
    answer: Constraint | None = None  # a JSON schema or a regular expression
    start: Start = "closed"  # whether the prompt leaves the reasoning "open", "closed" or "undecided"
    reasoning_tags: tuple[str, str] = ("", "")
    calls_in_reasoning: bool = True
    stop_tokens: Sequence[str] = ()  # an engine allows only its EOS token, unless the grammar names the others

    @cached_property
    def whole(self) -> Expression:
        """The reply from its first token."""
        messages = self.format.messages if self.format else None
        return self._stopping(self._messages(messages) if messages else self._reasoning_and_answer())

    @cached_property
    def after_reasoning(self) -> Expression:
        """The calls or the answer that the reply must have, with nothing before them."""
        return self._stopping(self._required)

    def _stopping(self, reply: Expression) -> Expression:
        return sequence(reply, optional(choice(*(lexeme(literal(token)) for token in self.stop_tokens))))

    @cached_property
    def _required(self) -> Expression:
        """The calls or the constrained answer that the reply must have, or `NOTHING` if it may be free text."""
        options = [self._forced_calls] if self.names and (self.call_required or self.answer) else []
        if self.answer and not self.call_required:
            options.append(read_lark(answers.answer(self.answer, self.format)))
        return choice(*options)

    @cached_property
    def _forced_calls(self) -> Expression:
        assert self.format
        if self.masked:
            return read_lark(calls.masked_calls(self.format, self.masked, parallel=self.parallel, portable=True))
        return read_lark(free_calls.forced_calls(self.format, self.only_name, parallel=self.parallel))

    @cached_property
    def _begun_call(self) -> Expression:
        assert self.format
        return read_lark(free_calls.begun_call(self.format, parallel=self.parallel))

    def _reasoning_and_answer(self) -> Expression:
        """Return a reply that may begin with reasoning between tags, and then has its answer or its calls."""
        opener, closer = (literal(tag.strip()) for tag in self.reasoning_tags)
        is_free = self._required is NOTHING
        cannot_reason = self.start == "closed" or closer is EMPTY or (self.start == "undecided" and opener is EMPTY)
        if cannot_reason:
            return self._free_answer() if is_free else self._required
        free_reasoning = Rule()  # reasoning after which nothing is required, as also when a call was made within it
        inner_calls = self._calls_in_text(free_reasoning) if self.calls_in_reasoning else []
        reasoning: Expression = free_reasoning
        if is_free or inner_calls:
            free_reasoning.body = _text([_Exit(closer, self._free_answer()), *inner_calls], may_end=True)
        if not is_free:
            reasoning = _text([_Exit(closer, self._required), *inner_calls], may_end=False)
        if self.start == "open":
            return reasoning
        if not is_free:
            # The prompt has not opened the reasoning, so the model may open it or go straight on.
            return choice(sequence(_LEAD, lexeme(opener), reasoning), self._required)
        opening = sequence(_BLANK, opener)
        return choice(sequence(lexeme(opening), reasoning), self._free_answer(unless=opening))

    def _free_answer(self, unless: Expression = NOTHING) -> Expression:
        """Return free text with calls in it, which does not begin with `unless`."""
        if self.format and self.format.at_start:  # calls have no marker, so the answer is either all text or calls
            starts = self._calls_at_start(self.format)
            text = _text([], may_end=True, unless=choice(unless, *(start.marker for start in starts)))
            text = sequence(text, *(optional(lexeme(literal(marker))) for marker in markers_in(self.format.markup)))
            return choice(text, *(sequence(lexeme(start.marker), start.then) for start in starts))
        later = Rule()  # text and calls in turn
        exits = self._calls_in_text(later)
        later.body = _text(exits, may_end=True)
        return later if unless is NOTHING else _text(exits, may_end=True, unless=unless)

    def _calls_in_text(self, then: Expression) -> list[_Exit]:
        """Return the exit into a block of calls, which `then` follows if the model may make more."""
        format_ = self.format
        if not (format_ and self.names) or format_.at_start:
            return []
        markers, name_follows = _opening_markers(format_)
        long_marker_indexes = [index for index, marker in enumerate(markers) if len(marker) > 1]
        if len(long_marker_indexes) > 1:  # two markers in a row are no mere mention, so the second ends the trigger
            markers = markers[: long_marker_indexes[1] + 1]
            name_follows = False
        after_calls = then if self.parallel and format_.parallel else EMPTY
        # The call's grammar goes on from behind the markers, which the free text's lexeme has taken.
        rest = sequence(self._begun_call.after("".join(markers)), after_calls)
        if name_follows:  # one marker is a trigger only if a name follows it
            return [_Exit(sequence(_spaced(markers), _BEFORE_NAME), rest, _NAME_LETTER)]
        return [_Exit(_spaced(markers), rest)]

    def _calls_at_start(self, format_: ToolFormat) -> list[_Exit]:
        """Return an exit for each tool, in a format whose calls have no marker and only a name shows them."""
        markers, name_follows = _opening_markers(format_)
        body = format_.call.body
        exits = []
        markup = optional(sequence(choice(*map(literal, markers_in(format_.markup))), _BLANK))
        for name in self.names:
            if isinstance(body, Envelope) and not name_follows:
                opening = [*markers, f'"{body.name}"', ":", f'"{name}"']  # as in {"name": "get_tide"
            else:
                _, markers_after = around_name(format_)
                after_name = markers_after[0] if markers_after else arguments_opener(format_)
                opening = [*markers, name, after_name]  # as in [get_tide(
            rest = self._begun_call.after("".join(opening))
            if rest is not NOTHING:
                exits.append(_Exit(sequence(_BLANK, markup, _spaced(opening)), rest))
        return exits

    def _messages(self, words: Messages) -> Expression:
        """Return a reply that is a series of `Messages`, from the first one's header."""

        def message(header: str, *, may_end: bool) -> Expression:
            # The header is cut into the same lexemes as a call's, or the greedy lexer would rule out some tools.
            layout = header[: len(header) - len(header.lstrip())]
            pieces = (layout, *header.lstrip().partition(words.recipient), words.body)
            next_message = sequence(lexeme(literal(words.start)), series)
            after_end = optional(next_message) if may_end else next_message
            body = _text([_Exit(literal(words.end), after_end)], may_end)
            return sequence(*(lexeme(literal(piece)) for piece in pieces), body)

        series = Rule()
        is_free = self._required is NOTHING
        options = [message(words.reasoning, may_end=is_free)] if self.start != "closed" else []
        if is_free:
            options += [message(header, may_end=True) for header in (words.content, words.preamble)]
        # A free reply may also go on with calls, and they then have the same grammar as forced ones.
        series.body = choice(*options, self._forced_calls if is_free else self._required)
        return series


def _text(exits: list[_Exit], may_end: bool, unless: Expression = NOTHING) -> Expression:
    """Return free text that does not begin with `unless`, and then its first exit, which `may_end` makes optional."""
    triggers = choice(*(sequence(way.marker, way.decisive) for way in exits))
    text = intersection(ANY_TEXT, excluded=choice(sequence(unless, ANY_TEXT), sequence(ANY_TEXT, triggers, ANY_TEXT)))
    to_exits = (sequence(lexeme(text, way.marker), way.then) for way in exits)
    return choice(lexeme(text) if may_end else NOTHING, *to_exits)


def _opening_markers(format_: ToolFormat) -> tuple[list[str], bool]:
    """Return the markers with which every block of calls begins, and whether a tool's name follows them."""
    before_name, _ = around_name(format_)
    markers = markers_in(wrapper_of(format_).open) + before_name
    has_name = any(isinstance(part, Name) for part in format_.call.head)
    return (markers, True) if has_name else ([*markers, "{"], False)


def _spaced(markers: Sequence[str]) -> Expression:
    """Return these markers, with any whitespace between them."""
    each_after_blank = [part for marker in markers for part in (_BLANK, literal(marker))]
    return sequence(*each_after_blank[1:])

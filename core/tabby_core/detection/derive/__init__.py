"""Derives a tool format from a chat template, for a model whose calls no installed format reads.

The template is made to print sample calls whose names, keys and values are known words. The text around those words
gives the format's markers. A format is accepted only if it parses every sample back to its arguments and its grammars
compile, because a wrong format is worse than none. If the template prints no usable calls, an example in its system
text or in `tokenizer_config.json` may still show the syntax. Such a syntax is "stated", not "printed".
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from tabby_core.api import Call, JsonObject, Tool, ToolFormat
from tabby_core.detection.derive.atoms import TAG, literals
from tabby_core.detection.derive.specimens import NESTED, PLAIN, Specimens, reads
from tabby_core.detection.derive.stated import Syntax, stated_syntaxes
from tabby_core.detection.derive.structure import printed_syntax
from tabby_core.prompt.probe import ARGUMENTS, NAME, PARAMETERS, QUESTION
from tabby_core.syntax.grammar.calls import masked_calls
from tabby_core.syntax.grammar.free_calls import begun_call, forced_calls
from tabby_core.syntax.grammar.matcher import BYTES, Grammar
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.literals import name_comes_first
from tabby_core.syntax.writer import WrittenCall, write_calls, write_opening, write_parts

_SHORTEST_PLAIN_MARKER = 5  # letters in a marker that is not a tag; a shorter one is too likely to occur in prose


@dataclass(frozen=True)
class Derivation:
    """A derived format, and the evidence for it."""

    format: ToolFormat
    is_printed: bool  # it comes from calls that the template prints, and not from an example


class DerivationError(Exception):
    """No format could be derived. The message names what is missing, and `probe` is any call that could not be read."""

    def __init__(self, missing: str, probe: str = "") -> None:
        super().__init__(missing)
        self.probe = probe


def derive_format(specimens: Specimens, name: str = "derived") -> Derivation:
    """Return a format for the calls that the template prints or describes, or raise `DerivationError`."""
    printed = specimens.calls(PLAIN) if specimens.prints_calls else ""
    if specimens.prints_messages_as_data:
        raise DerivationError("a reply as the model writes it: the template prints whole messages as data", printed)
    failure = DerivationError("a sample call: the template neither prints past calls nor gives an example")
    stated = list(_stated_formats(specimens, name))
    if printed:
        try:
            format_ = _printed_format(specimens, name)
        except DerivationError as error:
            failure = error
        else:
            # A template may tell the model to write a marker, and yet leave it out of past calls. The model follows the
            # instruction, so the stated format wins.
            with_marker = next((other for other in stated if not other.at_start), None)
            if format_.at_start and with_marker:
                return Derivation(with_marker, is_printed=False)
            return Derivation(format_, is_printed=True)
    for format_ in stated:
        # If the template prints calls that could not be read, trust the example only if they begin as it does.
        opening = write_opening(format_, Tool(NAME), past_calls=0)
        if not printed or _squeezed(printed).startswith(_squeezed(opening)):
            return Derivation(format_, is_printed=False)
    raise failure


def _stated_formats(specimens: Specimens, name: str) -> Iterator[ToolFormat]:
    for syntax in stated_syntaxes(specimens.probe.render(QUESTION), specimens.facts.response_template):
        with suppress(ValueError, DerivationError):
            yield _checked(_format_of(syntax, specimens, name, parallel=True))


def reads_what_it_writes(reader: ToolFormat, writer: ToolFormat) -> bool:
    """Return whether the format `reader` correctly parses sample calls that are written in the format `writer`."""
    replies: list[list[JsonObject]] = [[PLAIN], [NESTED], [{}], [PLAIN, PLAIN] if writer.parallel else [PLAIN]]
    texts = (write_calls(writer, [WrittenCall(NAME, arguments) for arguments in calls]) for calls in replies)
    return all(reads(reader, text, calls) for text, calls in zip(texts, replies, strict=True))


def _printed_format(specimens: Specimens, name: str) -> ToolFormat:
    try:
        format_ = _format_of(printed_syntax(specimens), specimens, name, parallel=specimens.prints_two_calls)
    except ValueError as error:
        raise DerivationError(str(error).removeprefix(f"format {name!r}: "), specimens.calls(PLAIN)) from None
    unread_probe = next(specimens.unread_probes(format_), None)
    if unread_probe is not None:
        raise DerivationError("a description that reads back every call that the template prints", unread_probe)
    return _checked(format_)


def _format_of(syntax: Syntax, specimens: Specimens, name: str, *, parallel: bool) -> ToolFormat:
    """Complete a call's syntax to a format, with what the template shows of the rest of a reply."""
    call, wrapper, separator = syntax
    framing, lead = specimens.framing, specimens.lead
    stop_tokens = framing.stop_tokens
    lone_closer = write_parts(wrapper.close).strip() if wrapper and not wrapper.open else ""
    if TAG.fullmatch(lone_closer):  # a closing tag with no opener is a stop token
        stop_tokens = (*stop_tokens, lone_closer)
        wrapper = None
    # The opening is all the fixed text before the first part that varies, which is usually the tool's name.
    first_varying = next((index for index, part in enumerate(call.head) if not isinstance(part, str)), len(call.head))
    wrapper_parts = wrapper.open if wrapper else ()
    opening = write_parts((*wrapper_parts, *call.head[:first_varying]))
    # A call that is a message with a role of its own begins with the token that otherwise ends the turn. Its whole
    # header is then one marker, and the token alone ends the reply only where the rest does not follow.
    stop_strings = tuple(token for token in stop_tokens if opening.lstrip().startswith(token))
    if stop_strings and wrapper:
        wrapper = replace(wrapper, open=(write_parts(wrapper.open),))
    elif stop_strings:
        call = Call(opening, *call.head[first_varying:], call.body, *call.tail)
    # Without a tag or a long word to open them, calls count only at the start of the answer, or after `lead`.
    letters = len(re.findall(r"\w", re.sub(r"```\w*", "", opening)))  # a fence such as ```json is no word
    at_start = not TAG.search(opening) and (letters < _SHORTEST_PLAIN_MARKER or bool(lead.strip()))
    if at_start and not lead.strip() and len(separator.strip()) > 2:  # a longer one is more than punctuation
        lead = separator  # a marker between two calls may also stand between text and a call
    lead_pieces = [lead] if at_start else literals(lead)
    markup = [*framing.markup, *specimens.preamble_markup, *filter(TAG.search, lead_pieces)]
    # Plain words before an answer are markup only in a format where a tool's name can stand in that place.
    is_recipient = at_start and not opening and name_comes_first(call)
    answer_opener, _ = framing.answer or ("", "")
    has_answer_tags = TAG.search(answer_opener) or is_recipient
    architecture = specimens.facts.architecture
    model_family = re.sub("For[A-Z].*", "", architecture)  # LlamaForCausalLM gives Llama
    return ToolFormat(
        name,
        call=call,
        wrapper=wrapper,
        separator=separator,
        lead=lead if at_start or not lead.strip() else "",
        parallel=parallel,
        reasoning=framing.reasoning,
        stop_tokens=tuple(dict.fromkeys(token for token in stop_tokens if token not in stop_strings)),
        stop_strings=stop_strings[:1],
        architectures=(model_family,) if architecture else (),
        at_start=at_start,
        answer=framing.answer if has_answer_tags else None,
        markup=tuple(dict.fromkeys(marker.strip() for marker in markup)),
    )


def _checked(format_: ToolFormat) -> ToolFormat:
    """Return the format if its writer, parser and grammars agree with each other, or raise `DerivationError`."""
    tool = Tool(NAME, parameters=PARAMETERS)
    text = write_calls(format_, [WrittenCall(NAME, ARGUMENTS)])
    with suppress(GrammarError):
        sources = (
            forced_calls(format_, name=None, parallel=True),
            begun_call(format_, parallel=True),
            masked_calls(format_, [tool], parallel=True),
        )
        if all(Grammar(BYTES, source).accepts(text) for source in sources) and reads_what_it_writes(format_, format_):
            return format_
    raise DerivationError("a description whose grammar and parser accept the calls that it writes", text)


def _squeezed(text: str) -> str:
    return "".join(text.split())

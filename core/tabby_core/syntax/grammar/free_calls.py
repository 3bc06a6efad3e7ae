"""The grammar of free calls, whose names, keys and values are the model's own. It knows no schema.

It holds the syntax: the markers around a call, and that the reply does not end inside one. But a grammar that forbids a
token makes the model write another, and next to a value that would change the value. `3 + 4` would become 3, and a
quote that the model forgot to escape would end a file. So there the grammar gives way: the rest of the reply is free,
and the parser mends the call or breaks it, just as it does where no grammar applies.

Each part therefore has two forms: whole, and up to a place where the grammar gives way. The way out always begins with
a letter that no other lexeme at that place begins with, because the lexer is greedy and would follow it for ever.
"""

from typing import NamedTuple

from tabby_core.api import Elements, Envelope, Keywords, Name, Object, Parameters, ToolFormat
from tabby_core.syntax.grammar.frame import LEAD, Frame, calls_end_the_reply
from tabby_core.syntax.grammar.rules import ANY_TEXT, SOME_SPACE, SPACE, Rules, either, in_class, literal, without
from tabby_core.syntax.literals import (
    CDATA,
    after_name,
    arguments_opener,
    closers,
    first_marker,
    name_comes_first,
    wrapper_of,
)
from tabby_core.syntax.writer import colon_and_comma

_BLANKS = " \t\r\n"
_CLOSING_BRACKETS = ")]}"
_NO_VALUE = ",:=<" + _CLOSING_BRACKETS
_PUNCTUATION = "([{" + _NO_VALUE  # no bare key and no bare value begins with one of these
_KEY_ENDS = ":=,{}()<>\"'"
_VALUE_ENDS = ",[]{}()<\"'"
_STRING_RUNS_ON = "\"'\\,;.|&/"  # after a bracket, one of these suggests that it stood inside a string


class _Forms(NamedTuple):
    whole: str
    given_way: str  # the part's start, and then a way out, after which any text may follow


def forced_calls(format_: ToolFormat, name: str | None, *, parallel: bool) -> str:
    """Return the grammar of a reply that must begin with a call, to the tool `name` or to any."""
    grammar = _FreeCalls(format_, name, parallel=parallel, text_follows=False)
    rules, messages = grammar.rules, format_.messages
    exact = Frame(rules, format_, lenient=False)
    # The first opening has exact whitespace, so that the engine can write it without sampling.
    blocks = grammar.block(exact, with_header=True)
    one_block_holds_all = not messages and wrapper_of(format_).shared
    if grammar.parallel and not one_block_holds_all:
        separator = literal(messages.end + messages.start) if messages else grammar.lenient.separator()
        blocks = grammar.series(blocks, separator, grammar.block(grammar.lenient, with_header=True))
    reply = rules.rule([blocks.whole, grammar.lenient.markup(), LEAD], [blocks.given_way])
    return rules.text(reply) if messages else rules.text(LEAD, exact.prelude(), reply)


def begun_call(format_: ToolFormat, *, parallel: bool) -> str:
    """Return the grammar of one block of calls, from its first marker, or its header if only that names the tool."""
    holds_all = calls_end_the_reply(format_)  # nothing marks where calls begin or end, so this grammar holds them all
    text_follows = parallel and format_.parallel and not holds_all
    grammar = _FreeCalls(format_, name=None, parallel=parallel, text_follows=text_follows)
    rules, frame = grammar.rules, grammar.lenient
    blocks = grammar.block(frame, with_header=format_.named_by_header)
    if holds_all and grammar.parallel:
        blocks = grammar.series(blocks, frame.separator(), blocks)
    markup = frame.markup() if holds_all else ""
    return rules.text(rules.rule([blocks.whole, markup, LEAD], [blocks.given_way]))


class _FreeCalls:
    def __init__(self, format_: ToolFormat, name: str | None, *, parallel: bool, text_follows: bool) -> None:
        """`name` is the only tool that may be called, or None. `text_follows` if free text follows the grammar."""
        self.rules = Rules(portable=True)
        self.lenient = Frame(self.rules, format_, lenient=True)
        self.parallel = parallel and format_.parallel
        self._format = format_
        self._name = name
        self._text_follows = text_follows
        body = format_.call.body
        self._raw_quote = "" if isinstance(body, Elements) else body.values.raw_quote
        self._arguments = self._tagged(body) if isinstance(body, Parameters | Elements) else self._bracketed(body)

    def block(self, frame: Frame, *, with_header: bool) -> _Forms:
        """Return one block of calls. `frame` writes it up to its first name, and all that follows is lenient."""
        wrapper = wrapper_of(self._format)
        header = frame.header(self._name) if with_header and self._format.messages else ""
        opener, closer = frame.parts(wrapper.open), self.lenient.parts(wrapper.close)
        calls = self._call(frame)
        if self.parallel and wrapper.shared and not header:  # a message with a header holds only one call
            calls = self.series(calls, self.lenient.separator(), self._call(self.lenient))
        rule = self.rules.rule
        return _Forms(rule([header, opener, calls.whole, closer]), rule([header, opener, calls.given_way]))

    def series(self, first: _Forms, separator: str, later: _Forms) -> _Forms:
        """Return `first` and any number of `later`, where the grammar may give way in the last of them."""
        whole = self.rules.rule([first.whole, f"({separator} {later.whole})*"])
        return _Forms(whole, self.rules.rule([first.given_way], [whole, separator, later.given_way]))

    def _call(self, frame: Frame) -> _Forms:
        """Return one call. The grammar may give way after a free name, within the arguments, or after them."""
        call, name = self._format.call, self._name
        rule = self.rules.rule
        name_index = next((index for index, part in enumerate(call.head) if isinstance(part, Name)), None)
        ways_out = []
        if name_index is not None and name is None:
            up_to_name = frame.parts(call.head[: name_index + 1])
            head = rule([up_to_name, self.lenient.parts(call.head[name_index + 1 :])])
            ways_out.append([up_to_name, self._unless("".join(after_name(self._format)), lead=SOME_SPACE)])
        else:
            head = rule([frame.parts(call.head, name)])
        body = self._envelope(frame, call.body) if isinstance(call.body, Envelope) else self._arguments
        ways_out.append([head, body.given_way])
        if after_body := self._after_body():
            ways_out.append([head, body.whole, after_body])
        return _Forms(rule([head, body.whole, self.lenient.parts(call.tail)]), rule(*ways_out))

    def _after_body(self) -> str:
        """Return the way out after a call's last bracket, or the empty string if it needs none.

        That bracket may really have stood inside a string, which seemed to end at an unescaped quote. Arguments between
        tags have no such bracket, and where free text follows the bracket at once, nothing is forbidden anyway.
        """
        format_, body = self._format, self._format.call.body
        if isinstance(body, Parameters | Elements) or (self._text_follows and not any(closers(format_))):
            return ""
        if isinstance(body, Envelope) and wrapper_of(format_).shared and not self.parallel:
            return ""  # a model that is kept from a second call must close the list, and not take a way out
        marker_initials = "".join(marker[:1] for marker in self._markers_after_body())  # these are no way out
        next_name_may_follow = name_comes_first(format_.call) and not format_.separator.strip()
        # Few strings hold the two braces that end an envelope, and any letter may begin the next call's name. So here
        # the only way out is a quote or punctuation, with which a string would run on.
        if isinstance(body, Envelope) or next_name_may_follow:
            return self._at("".join(set(_STRING_RUNS_ON) - set(marker_initials)))
        # A closing bracket is no way out either, so the grammar keeps the model from writing one too many.
        return self._unless(marker_initials + _CLOSING_BRACKETS)

    def _markers_after_body(self) -> list[str]:
        """Return the markers that may follow a call's last bracket, to end the call or to begin the next."""
        format_ = self._format
        openers = [first_marker(wrapper_of(format_).open), first_marker(format_.call.head)]
        markers = [*closers(format_), format_.separator.strip(), *format_.markup, *openers]
        if format_.messages:
            markers.append(format_.messages.end)
        if calls_end_the_reply(format_):
            markers += [",", ";"]  # a lenient frame takes either one between calls that have no markers
        return markers

    def _envelope(self, frame: Frame, envelope: Envelope) -> _Forms:
        """Return a call that is a JSON object with a name and arguments. `frame` writes all that is known of it."""
        rules, lenient = self.rules, self.lenient
        colon, comma = colon_and_comma(envelope.values)
        brace = frame.marker("{")
        id_before, _ = frame.envelope_id(envelope)
        opening = rules.rule([brace, id_before])
        name_key = frame.markers(f'"{envelope.name}"', colon)
        argument_keys = dict.fromkeys(f'"{key}"' for key in (envelope.arguments, "arguments", "parameters"))
        if self._name is None:  # the model writes the name, so what follows is its own too, and is taken leniently
            space = SPACE if frame is lenient else ""
            name = rules.rule([opening, name_key, rules.terminal(space, r'/"[^"\x00-\x1f]{1,256}"/')])
            before_arguments = [lenient.marker(","), either(map(lenient.marker, argument_keys)), lenient.marker(":")]
        else:  # all is known up to the arguments, whose rule takes the space after the colon
            name = rules.rule([opening, name_key, frame.marker(f'"{self._name}"')])
            before_arguments = [frame.markers(comma, f'"{envelope.arguments}"', colon.strip())]
        head = rules.rule([name, *before_arguments])
        encoded = rules.rule([self._string()], [lenient.marker("null")])  # arguments as JSON in a string, or none
        body = rules.rule([head, either((self._arguments.whole, encoded))])
        _, id_after = lenient.envelope_id(envelope)
        whole = [[body, id_after, lenient.marker("}")]]
        ways_out = [
            [head, either((self._arguments.given_way, self._open_string()))],
            [body, self._unless("}," if id_after else "}")],  # a comma may lead to the id
        ]
        if frame is lenient:
            # The parser also takes a call without arguments, the keys in another order, and single quotes.
            whole.append([name, lenient.marker("}")])
            # A first key other than the name's is a way out, unless it is the id that the format puts there.
            other_starts = ["'", *argument_keys, '"type"']
            if not (envelope.id == "id" and envelope.id_first):
                other_starts.append('"id"')
            ways_out.append([lenient.marker("{"), rules.terminal(SPACE, either(map(literal, other_starts)), ANY_TEXT)])
        return _Forms(rules.rule(*whole), rules.rule(*ways_out))

    def _bracketed(self, body: Object | Keywords | Envelope) -> _Forms:
        """Return the arguments as `{...}` or `(...)`, with any value that the parser reads."""
        rules, mark = self.rules, self.lenient.marker
        value = rules.reserve()
        closed_value = rules.reserve()  # a whole value in quotes or brackets
        begun_value = rules.reserve()  # one inside which the grammar has given way
        first_letter = "[^" + in_class(_BLANKS + "\"'" + _PUNCTUATION + self._raw_quote[:1]) + "]"
        bare_key = rules.terminal(SPACE, rf"/{first_letter}[^\n{in_class(_KEY_ENDS)}]*/")
        bare_value = rules.terminal(SPACE, rf"/{first_letter}[^\n{in_class(_VALUE_ENDS)}]*/")
        keyed = rules.rule([either((self._string(), bare_key)), rules.terminal(SPACE, "/[:=]/")])

        # The grammar gives way inside a value, or where anything but a comma or the closer follows it.
        def value_given_way(closer: str) -> str:
            runs_on = [bare_value, self._after_word(_VALUE_ENDS, "," + closer)]
            return rules.rule([begun_value], [closed_value, self._unless("," + closer)], runs_on)

        # An object or an array. After a comma, the letters in `no_entry` cannot begin an entry, so are a way out.
        def container(opener: str, closer: str, entry: str, entry_given_way: str, no_entry: str) -> _Forms:
            start = rules.rule([mark(opener), f"({entry} {mark(',')})*"])
            given_way = rules.rule([start, entry_given_way], [start, entry, mark(","), self._at(no_entry)])
            return _Forms(rules.rule([start, f"{entry}?", mark(closer)]), given_way)

        # An object also gives way at a key without its : or =, and where a value is missing.
        def members(opener: str, closer: str) -> _Forms:
            given_way = rules.rule(
                [self._string(), self._unless(":=")],
                [bare_key, self._after_word(_KEY_ENDS, ":=")],
                [keyed, either((value_given_way(closer), self._at(_NO_VALUE)))],
            )
            return container(opener, closer, rules.rule([keyed, value]), given_way, _PUNCTUATION.replace(closer, ""))

        def items(opener: str, closer: str) -> _Forms:
            return container(opener, closer, value, value_given_way(closer), _NO_VALUE.replace(closer, ""))

        object_forms = members("{", "}")
        nested = (object_forms, items("[", "]"), items("(", ")"))
        rules.rule([self._string()], *([forms.whole] for forms in nested), name=closed_value)
        rules.rule([closed_value], [bare_value], name=value)
        rules.rule([self._open_string()], *([forms.given_way] for forms in nested), name=begun_value)
        return members("(", ")") if isinstance(body, Keywords) else object_forms

    def _string(self) -> str:
        strings = [rf"/{quote}([^{quote}\\]|\\(?s:.))*{quote}/" for quote in "\"'"]
        if self._raw_quote:
            raw = literal(self._raw_quote)
            strings.append(f"{raw} {without(ANY_TEXT, [raw])} {raw}")
        return self.rules.terminal(SPACE, either(strings))

    def _open_string(self) -> str:
        """Return an unclosed string with a closing bracket in it, where the model may have meant the call to end."""
        brackets = in_class(_CLOSING_BRACKETS)
        strings = [
            rf"/{quote}([^{quote}\\{brackets}]|\\(?s:.))*[{brackets}]([^{quote}\\]|\\(?s:.))*/" for quote in "\"'"
        ]
        if self._raw_quote:
            raw = literal(self._raw_quote)
            strings.append(f"{raw} {without(f'/[^{brackets}]*/', [raw])} /[{brackets}]/ {without(ANY_TEXT, [raw])}")
        return self.rules.terminal(SPACE, either(strings))

    def _tagged(self, body: Parameters | Elements) -> _Forms:
        """Return arguments between tags. Any text may be a value, so only their end matters."""
        rules = self.rules
        opener = literal(arguments_opener(self._format))
        if isinstance(body, Elements):  # no grammar can match a free key's two tags
            return _Forms(whole="", given_way=rules.terminal(SPACE, opener, ANY_TEXT))
        _, value_closer = (tag.strip() for tag in body.value)
        call_closer, wrapper_closer = closers(self._format)
        cdata_opener = CDATA[0] if body.cdata else ""
        # The parser may take one of these for the end of a value that lacks its closer. In CDATA, no closer counts.
        early = [literal(marker) for marker in (call_closer, wrapper_closer, cdata_opener) if marker]
        text = without(ANY_TEXT, [literal(value_closer), *early])
        first_argument = rules.terminal(SPACE, opener, text, literal(value_closer))
        # A later argument is any text up to the next value's closer.
        closed = rules.rule([first_argument, f"{rules.terminal(text, literal(value_closer))}*"])
        unclosed = rules.terminal(SPACE, opener, text, either(early), ANY_TEXT)
        # Any text but the call's closer may follow a value's closer, since a value may merely mention that tag.
        other_letter = f"/[^{in_class(_BLANKS + call_closer[0])}]/"
        after_mention = rules.terminal(SPACE, other_letter, text, either(early), ANY_TEXT)
        # After whole arguments, the reply may also end, or go on with any early marker but the call's own closer.
        ends = [unclosed, after_mention, rules.terminal(SOME_SPACE)]
        other_early = filter(None, (wrapper_closer, cdata_opener))
        ends += [rules.terminal(SPACE, literal(marker), ANY_TEXT) for marker in other_early]
        return _Forms(f"{closed}?", rules.rule([unclosed], [closed, f"{either(ends)}?"]))

    def _at(self, letters: str) -> str:
        """Return the way out that begins with one of these letters."""
        return self.rules.terminal(SPACE, f"/[{in_class(letters.replace(self._raw_quote[:1], ''))}]/", ANY_TEXT)

    def _after_word(self, ends: str, expected: str) -> str:
        """Return the way out after a bare word, which only a newline or one of `ends` can end.

        Some engines have no greedy lexer, and would otherwise find a way out in the middle of every word.
        """
        same_line = self.rules.terminal(SPACE, f"/[{in_class(set(ends) - set(expected))}]/", ANY_TEXT)
        return either((same_line, self._unless(expected, lead=f'"\\n" {SPACE}')))

    def _unless(self, expected: str, *, lead: str = SPACE) -> str:
        """Return the way out that begins with any other letter than these."""
        return self.rules.terminal(lead, f"/[^{in_class(_BLANKS + expected)}]/", ANY_TEXT)

"""Detects that the model has begun a call in free text, and starts the call's grammar there.

A call has begun at its second marker, at the first character after the tool's name (such as `{`), or when a message's
header begins to name a tool. In a format without markers, the name must be a declared tool's. One marker alone may be a
mention in a sentence, so it stays text.

An opening is a call's text from its start up to the present. The grammar starts at the call's first marker, so it must
read the opening first.
"""

from tabby_core.api import CallStart, Elements, Envelope, Event, Name, Parameters, Tool
from tabby_core.generation.requirements import ReplyRequirements
from tabby_core.syntax.grammar.compiler import GrammarCompiler
from tabby_core.syntax.grammar.matcher import Grammar, Matcher
from tabby_core.syntax.literals import arguments_opener
from tabby_core.syntax.parser.call_state import TentativeCall
from tabby_core.syntax.parser.reply import Parser
from tabby_core.syntax.writer import write_opening


class CallStartDetector:
    """Feeds free text to a parser and watches it. A `MaskController` makes it, and uses it on the engine's thread."""

    def __init__(self, needs: ReplyRequirements, parser: Parser, grammar: Grammar, compiler: GrammarCompiler) -> None:
        assert needs.format
        self._format = needs.format
        head_has_name = any(isinstance(part, Name) for part in needs.format.call.head)
        self._is_envelope = isinstance(needs.format.call.body, Envelope) and not head_has_name
        self._names = {tool.name for tool in needs.tools}
        self._parser = parser
        self._grammar = grammar
        self._compiler = compiler
        self._tried: TentativeCall | None = None  # the last one whose opening was returned
        self._tried_header = False

    def feed(self, text: str) -> Matcher | None:
        """Give the parser this text. If a call is open at its end, return a matcher that has read that call so far."""
        parser = self._parser
        position = 0
        openings: list[tuple[str, int]] = []  # each way to spell the call's start, and where in the text it ends
        for piece in parser.pieces(text):
            events = parser.feed(piece)
            position += len(piece)
            opening = self._header_opening() if self._format.named_by_header else self._opening()
            if opening:
                openings.clear()  # the grammar covers one block of calls, and a new block has begun
            if events and parser.in_call:
                opening = self._corrected_opening(events, piece) or opening
            if opening:
                # Only the block's own opening, its first call and its last call are tried, to keep the cost linear.
                openings[2:] = [(opening, position)]
        for opening, end in openings:
            if matcher := self._compiler.after(self._grammar, opening + text[end:]):
                return matcher
        return None

    def _opening(self) -> str:
        """Return the opening of the tentative call as soon as it is surely a call. Return "" before and after that."""
        tentative_call, unread = self._parser.tentative_call, self._parser.unread
        if tentative_call is None or tentative_call is self._tried:
            return ""
        if self._format.at_start:  # the format's calls need no marker
            return self._opening_at_name(tentative_call)
        if tentative_call.markers >= 2 or (tentative_call.name and unread.strip() and not self._is_envelope):
            self._tried = tentative_call
            return tentative_call.text + unread
        return ""

    def _opening_at_name(self, tentative_call: TentativeCall) -> str:
        """Do as `_opening` where calls have no marker, so that only a declared tool's name shows that text is one."""
        unread = self._parser.unread
        if tentative_call.name not in self._names or not (self._is_envelope or unread.strip()):
            return ""
        self._tried = tentative_call
        if not self._is_envelope:
            return tentative_call.text + unread
        # The grammar gets the usual spelling up to the name, such as `{"name": "f"`, whatever the model wrote.
        opening = write_opening(self._format, Tool(tentative_call.name), past_calls=0)
        before, name, _ = opening.rpartition(f'"{tentative_call.name}"')
        return before + name + unread

    def _header_opening(self) -> str:
        """Do as `_opening` for a format that names the tool in a message's header. The opening is the header so far."""
        messages, header = self._format.messages, self._parser.header
        assert messages
        usual_header = messages.calls[0]  # the form of a call's header that the server itself writes
        prefix = next((part.prefix for part in usual_header if isinstance(part, Name)), "")
        names_tool = header is not None and messages.recipient + prefix in header  # such as "to=functions."
        is_new = names_tool and not self._tried_header
        self._tried_header = names_tool
        return f"{header}{self._parser.unread}" if is_new else ""

    def _corrected_opening(self, events: list[Event], character: str) -> str:
        """Respell the opening of a call that has just started, as the parser accepts mistakes and grammars do not."""
        names = [event.name for event in events if isinstance(event, CallStart)]
        if not names:
            return ""
        format_, body = self._format, self._format.call.body
        opening = write_opening(format_, Tool(names[-1]), past_calls=0)
        if format_.messages and not format_.named_by_header:
            # The grammar includes a message's header only if the header names the tool.
            _, _, opening = opening.partition(format_.messages.body)
        # The parser reports a call once it has seen the start of the arguments, so the opening must include that start.
        if isinstance(body, Parameters | Elements):  # each argument stands between tags
            return opening + arguments_opener(format_)
        return opening + (character if character in ("{", "(") else "")

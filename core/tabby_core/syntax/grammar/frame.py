"""Rules for the frame of a call: the markers around its name and its arguments, and between two calls."""

from collections.abc import Iterable

from tabby_core.api import Envelope, Id, Index, Maybe, Name, ToolFormat
from tabby_core.api.vocabulary import Part
from tabby_core.syntax.grammar.rules import SOME_SPACE, SPACE, Rules, either, in_class, literal
from tabby_core.syntax.literals import TOOL_NAME, after_name, lead_marker
from tabby_core.syntax.writer import colon_and_comma

ANY_ID = "[A-Za-z0-9_-]{1,40}"  # a model copies the shape of the ids in its prompt
LEAD = r"/[ \n]{1,4}/?"  # the whitespace between reasoning and what follows it


def calls_end_the_reply(format_: ToolFormat) -> bool:
    """Return whether nothing marks the end of the calls or the start of another, so that one grammar must hold all."""
    return format_.at_start and not (format_.wrapper or lead_marker(format_))


class Frame:
    """Writes a format's markers into one grammar. In each method, a `name` of None stands for any name.

    A lenient frame takes any whitespace. An exact one has the format's layout, so long runs of it need no sampling.
    """

    def __init__(self, rules: Rules, format_: ToolFormat, *, lenient: bool) -> None:
        self._rules = rules
        self._format = format_
        self._lenient = lenient

    def marker(self, text: str) -> str:
        """Return the symbols for a marker. Exact whitespace is a lexeme of its own, as the lexer never goes back."""
        core = text.strip()
        if self._lenient:
            return self._rules.terminal(SPACE, literal(core)) if core else ""
        pieces = text.partition(core) if core else [text]
        return " ".join(literal(piece) for piece in pieces if piece)

    def markers(self, *texts: str) -> str:
        return " ".join(map(self.marker, texts))

    def parts(self, parts: Iterable[Part], name: str | None = None) -> str:
        symbols = []
        follows_name = False  # whether only whitespace has come since the tool's name
        for part in parts:
            if self._lenient and follows_name and isinstance(part, str) and TOOL_NAME.match(part.strip()):
                symbols.append(self._rules.terminal(SOME_SPACE, literal(part.strip())))  # or it would join the name
            elif isinstance(part, str):
                symbols.append(self.marker(part))
            elif isinstance(part, Maybe) and (inner := self.parts(part.parts, name)):
                symbols.append(f"({inner})?")
            elif isinstance(part, Id):
                symbols.append(f"/{part.pattern}/")
            elif isinstance(part, Index):
                symbols.append("/[0-9]{1,4}/")
            elif isinstance(part, Name):
                symbols.append(self._name(part, name))
            if not isinstance(part, str) or part.strip():
                follows_name = isinstance(part, Name)
        return " ".join(filter(None, symbols))

    def header(self, name: str | None) -> str:
        """Return the header of a message that holds a call, with the marker after it."""
        messages = self._format.messages
        assert messages
        variants = (variant for form in messages.calls for variant in _variants(form))
        any_header = either(self.parts(variant, name) for variant in variants)
        return f"{any_header} {self.marker(messages.body)}"

    def envelope_id(self, envelope: Envelope) -> tuple[str, str]:
        """Return the optional id before an envelope's name, and the one after its arguments. At most one is there."""
        if not envelope.id:
            return "", ""
        colon, comma = colon_and_comma(envelope.values)
        pattern = Id().pattern if self._format.ids else ANY_ID  # a format with `ids` has a fixed shape for them
        value = self._rules.terminal(SPACE if self._lenient else "", f'/"{pattern}"/')
        id_ = self.markers(f'"{envelope.id}"', colon) + f" {value}"
        if envelope.id_first:
            return f"({id_} {self.marker(comma)})?", ""
        return "", f"({self.marker(comma)} {id_})?"

    def separator(self) -> str:
        """Return the symbols between two calls. A lenient frame needs none for whitespace, which its markers take."""
        text = self._format.separator
        if text.strip():
            return self.marker(text)
        if self._lenient and calls_end_the_reply(self._format):  # models put a comma or ; between unmarked calls
            return f"{self._rules.terminal(SPACE, '/[,;]/')}?"
        return f"{literal(text)}?" if text and not self._lenient else ""

    def prelude(self) -> str:
        """Return what a model may write before its calls: markup, an empty answer, and the lead marker."""
        opener, closer = self._format.answer or ("", "")
        empty_answer = f"({self.markers(opener, closer)})?" if closer else ""
        lead = f"({self.marker(self._format.lead)})?" if lead_marker(self._format) else ""
        return " ".join(filter(None, (self.markup(), empty_answer, lead)))

    def markup(self) -> str:
        """Return the symbols for the format's markup, in which each marker may come once, in the format's order."""
        return " ".join(f"({self.marker(text)})?" for text in self._format.markup)

    def _name(self, form: Name, name: str | None) -> str:
        """Return the lexeme for a tool's name, with the prefix and counter of a form like `functions.get_tide:0`."""
        space = SPACE if self._lenient else ""
        prefix = literal(form.prefix) if form.prefix else ""
        if prefix and self._lenient:
            prefix += "?"
        if name is None:
            # The parser decides what is a name, so that the grammar cuts none short. It also takes the call's number.
            ends = after_name(self._format)
            if self._format.messages:
                ends.add(self._format.messages.body[0])  # the marker that ends a header
            return self._rules.terminal(space, prefix, rf"/[^\x00-\x20{in_class(ends)}]{{1,256}}/")
        counter = f"{literal(form.counter)} /(0|[1-9][0-9]{{0,4}})/" if form.counter else ""
        return self._rules.terminal(space, prefix, literal(name), counter)


def _variants(parts: Iterable[Part]) -> list[list[Part]]:
    """Return each way to write the parts, with every `Maybe` either written or left out."""
    variants: list[list[Part]] = [[]]
    for part in parts:
        endings = [[], *_variants(part.parts)] if isinstance(part, Maybe) else [[part]]
        variants = [variant + ending for variant in variants for ending in endings]
    return variants

"""The grammar of calls.

A forced call is held to its family's own layout, which leaves long runs that need no sampling. A call that the model
began by itself gets a lenient grammar, which takes any whitespace and covers just one block.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache

from tabby_core.api import (
    JSON,
    PYTHON,
    Elements,
    Envelope,
    Id,
    Index,
    JsonObject,
    Keywords,
    Maybe,
    Name,
    Object,
    Parameters,
    Spelling,
    Tool,
    ToolFormat,
)
from tabby_core.api.vocabulary import Part
from tabby_core.syntax.grammar.branches import OPEN, SIBLINGS, Flattener
from tabby_core.syntax.grammar.elements import ElementRules
from tabby_core.syntax.grammar.parameters import ParameterRules
from tabby_core.syntax.grammar.rules import (
    SOME_SPACE,
    SPACE,
    GrammarError,
    GrammarTooLargeError,
    Rules,
    either,
    literal,
)
from tabby_core.syntax.grammar.values import BRACES, ValueRules
from tabby_core.syntax.literals import TOOL_NAME, lead_marker

logger = logging.getLogger(__name__)

ANY_ID = "[A-Za-z0-9_-]{1,40}"  # a model copies the shape of the ids in its prompt
LEAD = r"/[ \n]{1,4}/?"  # between reasoning and what follows it


def forced_calls(format_: ToolFormat, tools: Sequence[Tool], *, parallel: bool, portable: bool = False) -> str:
    """Return the grammar of a reply that has calls and nothing else."""
    builder = _CallRules(format_, tools, lenient=False, portable=portable)
    parallel = parallel and format_.parallel
    block = builder.block(parallel, headers=True)
    if messages := format_.messages:
        return builder.rules.text(block, f"({literal(messages.end + messages.start)} {block})*" if parallel else "")
    repeats = parallel and not (format_.wrapper and format_.wrapper.shared)
    more = f"({builder.separator()} {block})*" if repeats else ""
    return builder.rules.text(LEAD, builder.prelude(), block, more, builder.markup())


def begun_call(format_: ToolFormat, tools: Sequence[Tool], *, parallel: bool, portable: bool = False) -> str:
    """Return the grammar of one block of calls, from its first marker, or its header if only that names the tool."""
    builder = _CallRules(format_, tools, lenient=True, portable=portable)
    block = builder.block(parallel, headers=format_.named_by_header)
    if not calls_end_the_reply(format_):
        return builder.rules.text(block, LEAD)
    more = f"({builder.separator()} {block})*" if parallel and format_.parallel else ""
    return builder.rules.text(block, more, builder.markup(), LEAD)


def calls_end_the_reply(format_: ToolFormat) -> bool:
    """Return whether nothing marks the end of the calls or the start of another, so that one grammar must hold all."""
    return format_.at_start and not (format_.wrapper or lead_marker(format_))


def has_slips(format_: ToolFormat, tool: Tool) -> bool:
    """Return whether the tool's schema has a mistake that the grammar would have to loosen."""
    builder = _CallRules(format_, [tool], lenient=True)
    builder.block(parallel=False, headers=False)
    return builder.has_loosened


@lru_cache(maxsize=4096)
def _report_once(tool_name: str, slip: str) -> None:
    logger.warning("The schema of tool '%s' has a mistake, so a value is not held to it: %s", tool_name, slip)


class _CallRules:
    def __init__(self, format_: ToolFormat, tools: Sequence[Tool], *, lenient: bool, portable: bool = False) -> None:
        self.rules = Rules(portable=portable)
        self.has_loosened = False
        self._format = format_
        self._tools = tools
        self._lenient = lenient
        body = format_.call.body
        spelling = JSON if isinstance(body, Elements) else body.values
        if lenient and spelling in (JSON, Spelling(compact=True)):
            spelling = PYTHON
        self._quoted = None
        if spelling.quotes_all:
            self._quoted = ValueRules(self.rules, PYTHON, lenient=False)
            self._quoted.forbidden, self._quoted.closing_tags = [literal(spelling.raw_quote)], [spelling.raw_quote]
        self._values = ValueRules(self.rules, spelling, lenient=lenient)
        if isinstance(body, Parameters):
            self._parameters = ParameterRules(self._values, format_, self._marker)
        self._elements = ElementRules(self._values, body) if isinstance(body, Elements) else None

    def block(self, parallel: bool, *, headers: bool) -> str:
        wrapper, messages = self._format.wrapper, self._format.messages
        opener, closer = (self._parts(wrapper.open), self._parts(wrapper.close)) if wrapper else ("", "")
        if messages and headers:
            options = []
            for tool in self._tools:
                header = either(self._parts(form, tool) for forms in messages.calls for form in _variants(forms))
                options.append([header, self._marker(messages.body), opener, self._call(tool), closer])
            return self.rules.rule(*options)
        call = self.rules.rule(*([self._call(tool)] for tool in self._tools))
        more = f"({self.separator()} {call})*" if parallel and wrapper and wrapper.shared else ""
        return self.rules.rule([opener, call, more, closer])

    def separator(self) -> str:
        text = self._format.separator
        if text.strip():
            return self._marker(text)
        if self._lenient and calls_end_the_reply(self._format):
            return f"{self.rules.terminal(SPACE, '/[,;]/')}?"
        return f"{literal(text)}?" if text and not self._lenient else ""

    def prelude(self) -> str:
        """Return what a model may write before its calls: markup, an empty answer, and the lead marker."""
        opener, closer = self._format.answer or ("", "")
        empty_answer = f"({self._marker(opener)} {self._marker(closer)})?" if closer else ""
        lead = f"({self._marker(self._format.lead)})?" if lead_marker(self._format) else ""
        return " ".join(filter(None, (self.markup(), empty_answer, lead)))

    def markup(self) -> str:
        """Return the symbols for the format's markup, in which each marker may come once, in the format's order."""
        return " ".join(f"({self._marker(text)})?" for text in self._format.markup)

    def _call(self, tool: Tool) -> str:
        call = self._format.call
        arguments = self._arguments(tool)
        if isinstance(call.body, Envelope):
            arguments = self._envelope(call.body, tool, arguments)
        return self.rules.rule([self._parts(call.head, tool), arguments, self._parts(call.tail)])

    def _arguments(self, tool: Tool) -> str:
        """Return the rule for a tool's arguments. Unless the tool is strict, a schema that fails is loosened."""
        schema = tool.parameters or {"properties": {}}
        slips: list[str] = []
        for attempted, rescues in ((schema, False), (schema, True), ({"type": "object"}, False)):
            flattener = Flattener(attempted, tool.strict, forgiving=not tool.strict)
            self._values.flattener, self._values.rescues = flattener, rescues
            if self._quoted:
                self._quoted.flattener = flattener
            try:
                with self.rules.attempt():
                    arguments = self._objects(flattener)
                break
            except (GrammarError, RecursionError) as error:
                cause = "it nests too deeply" if isinstance(error, RecursionError) else str(error)
                if tool.strict or isinstance(error, GrammarTooLargeError):
                    raise GrammarError(f"the schema of tool '{tool.name}' cannot be used: {cause}") from None
                slips = slips or [cause]
                for rules in (self._values, self._quoted, self._elements):
                    if rules:
                        rules.forget()
        for slip in (*slips, *flattener.slips):
            self.has_loosened = True
            _report_once(tool.name, slip)
        return arguments

    def _objects(self, flattener: Flattener) -> str:
        options = []
        for branch in flattener.branches(flattener.root):
            # At the top, empty properties mean that there are no arguments. Further in, they allow any object.
            says_no_more = branch.keys().isdisjoint(("additionalProperties", OPEN, SIBLINGS))
            takes_none = branch.get("properties") == {} and says_no_more and not branch.get("required")
            closed = {"additionalProperties": False} if takes_none else {}
            if branch["type"] == "object" and (symbol := self._object(branch | closed)):
                options.append([symbol])
        if not options:
            raise GrammarError(flattener.why_unsatisfiable("object"))
        return self.rules.rule(*options)

    def _object(self, branch: JsonObject) -> str | None:
        match self._format.call.body:
            case Parameters():
                return self._parameters.object(branch)
            case Elements():
                assert self._elements
                return self._elements.object(branch)
            case Keywords():
                return self._values.object(branch, ("(", "=", ")"), bare_keys=True, quoted=self._quoted)
            case Object() | Envelope():
                return self._values.object(
                    branch, BRACES, bare_keys=self._values.spelling.bare_keys, quoted=self._quoted
                )

    def _envelope(self, envelope: Envelope, tool: Tool, arguments: str) -> str:
        def markers(*texts: str) -> str:
            return " ".join(map(self._marker, texts))

        colon, comma = (":", ",") if envelope.values.compact else (": ", ", ")
        name = markers(f'"{envelope.name}"', colon, f'"{tool.name}"', comma, f'"{envelope.arguments}"', colon)
        id_before = id_after = ""
        if envelope.id:
            pattern = Id().pattern if self._format.ids else ANY_ID
            value = self.rules.terminal(SPACE if self._lenient else "", f'/"{pattern}"/')
            id_ = markers(f'"{envelope.id}"', colon) + f" {value}"
            id_before, id_after = (
                (f"({id_} {markers(comma)})?", "") if envelope.id_first else ("", f"({markers(comma)} {id_})?")
            )
        return self.rules.rule([markers("{"), id_before, name, arguments, id_after, markers("}")])

    def _parts(self, parts: Iterable[Part], tool: Tool | None = None) -> str:
        symbols, after_name = [], False
        for part in parts:
            if self._lenient and after_name and isinstance(part, str) and TOOL_NAME.match(part.strip()):
                symbols.append(self.rules.terminal(SOME_SPACE, literal(part.strip())))  # or it would join the name
            elif isinstance(part, str):
                symbols.append(self._marker(part))
            elif isinstance(part, Maybe) and (inner := self._parts(part.parts, tool)):
                symbols.append(f"({inner})?")
            elif isinstance(part, Id):
                symbols.append(f"/{part.pattern}/")
            elif isinstance(part, Index):
                symbols.append("/[0-9]{1,4}/")
            elif isinstance(part, Name) and tool:
                prefix = literal(part.prefix) + "?" * self._lenient if part.prefix else ""
                counter = f"{literal(part.counter)} /(0|[1-9][0-9]{{0,4}})/" if part.counter else ""
                symbols.append(self.rules.terminal(SPACE if self._lenient else "", prefix, literal(tool.name), counter))
            after_name = isinstance(part, Name) or (after_name and isinstance(part, str) and not part.strip())
        return " ".join(filter(None, symbols))

    def _marker(self, text: str) -> str:
        """Return the symbols for a literal. Its whitespace is a lexeme of its own, as the lexer never goes back."""
        core = text.strip()
        if self._lenient:
            return core and self.rules.terminal(SPACE, literal(core))
        before, _, after = text.partition(core) if core else (text, "", "")
        return " ".join(literal(piece) for piece in (before, core, after) if piece)


def _variants(parts: Iterable[Part]) -> list[list[Part]]:
    """Return each way to write the parts, with every `Maybe` either written or left out."""
    variants: list[list[Part]] = [[]]
    for part in parts:
        endings = [[], *_variants(part.parts)] if isinstance(part, Maybe) else [[part]]
        variants = [variant + ending for variant in variants for ending in endings]
    return variants

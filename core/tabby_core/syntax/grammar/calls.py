"""The grammar of masked calls, which are held to their tools' schemas. It is the last resort for an invalid call.

A call is held to the exact whitespace of its format, which leaves long runs of text that need no sampling.
"""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from tabby_core.api import JSON, PYTHON, Elements, Envelope, JsonObject, Keywords, Parameters, Tool, ToolFormat
from tabby_core.syntax.grammar.branches import OPEN, SIBLINGS, Flattener
from tabby_core.syntax.grammar.elements import ElementRules
from tabby_core.syntax.grammar.frame import LEAD, Frame
from tabby_core.syntax.grammar.parameters import ParameterRules
from tabby_core.syntax.grammar.rules import GrammarError, GrammarTooLargeError, Rules, literal
from tabby_core.syntax.grammar.values import BRACES, ValueRules
from tabby_core.syntax.literals import wrapper_of
from tabby_core.syntax.writer import colon_and_comma

logger = logging.getLogger(__name__)


def masked_calls(format_: ToolFormat, tools: Sequence[Tool], *, parallel: bool, portable: bool = False) -> str:
    """Return the grammar of a reply that has calls and nothing else. `portable` avoids llguidance's own features."""
    builder = _CallRules(format_, tools, portable=portable)
    parallel = parallel and format_.parallel
    block = builder.block(parallel)
    if messages := format_.messages:  # each call is a message of its own
        more = f"({literal(messages.end + messages.start)} {block})*" if parallel else ""
        return builder.rules.text(block, more)
    repeats = parallel and not wrapper_of(format_).shared
    more = f"({builder.frame.separator()} {block})*" if repeats else ""
    return builder.rules.text(LEAD, builder.frame.prelude(), block, more, builder.frame.markup())


def has_slips(format_: ToolFormat, tool: Tool) -> bool:
    """Return whether the tool's schema has a mistake that the grammar would have to loosen."""
    builder = _CallRules(format_, [tool])
    builder.block(parallel=False)
    return builder.has_loosened


@lru_cache(maxsize=4096)
def _report_once(tool_name: str, slip: str) -> None:
    logger.warning("The schema of tool '%s' has a mistake, so a value is not held to it: %s", tool_name, slip)


class _CallRules:
    def __init__(self, format_: ToolFormat, tools: Sequence[Tool], *, portable: bool = False) -> None:
        self.rules = Rules(portable=portable)
        self.frame = Frame(self.rules, format_, lenient=False)
        self.has_loosened = False
        self._format = format_
        self._tools = tools
        body = format_.call.body
        spelling = JSON if isinstance(body, Elements) else body.values
        self._quoted = None  # the rules for a value of any type in the format's quote markers: <escape>2<escape>
        if spelling.quotes_all:
            self._quoted = ValueRules(self.rules, PYTHON)
            self._quoted.forbidden = [literal(spelling.raw_quote)]
            self._quoted.closing_tags = [spelling.raw_quote]
        self._values = ValueRules(self.rules, spelling)
        # This gives the rule for one branch's arguments in the format's syntax, or None if no arguments can fit it.
        self._object: Callable[[JsonObject], str | None]
        if isinstance(body, Parameters):
            self._object = ParameterRules(self._values, format_, self.frame.marker).object
        elif isinstance(body, Elements):
            self._object = ElementRules(self._values, body).object
        elif isinstance(body, Keywords):
            self._object = partial(self._values.object, marks=("(", "=", ")"), bare_keys=True, quoted=self._quoted)
        else:
            self._object = partial(self._values.object, marks=BRACES, bare_keys=spelling.bare_keys, quoted=self._quoted)

    def block(self, parallel: bool) -> str:
        """Return the rule for one wrapper with its calls, or for one call. In a series of messages, it has a header."""
        wrapper = wrapper_of(self._format)
        opener, closer = self.frame.parts(wrapper.open), self.frame.parts(wrapper.close)
        if self._format.messages:
            options = ([self.frame.header(tool.name), opener, self._call(tool), closer] for tool in self._tools)
            return self.rules.rule(*options)
        call = self.rules.rule(*([self._call(tool)] for tool in self._tools))
        more = f"({self.frame.separator()} {call})*" if parallel and wrapper.shared else ""
        return self.rules.rule([opener, call, more, closer])

    def _call(self, tool: Tool) -> str:
        call = self._format.call
        arguments = self._arguments(tool)
        if isinstance(call.body, Envelope):
            arguments = self._envelope(call.body, tool, arguments)
        return self.rules.rule([self.frame.parts(call.head, tool.name), arguments, self.frame.parts(call.tail)])

    def _arguments(self, tool: Tool) -> str:
        """Return the rule for a tool's arguments. Unless the tool is strict, a schema that fails is loosened."""
        schema = tool.parameters or {"properties": {}}
        slips: list[str] = []
        # First the schema as it is, then with any value in place of an impossible one, and last any object.
        for attempted, loosens_impossible in ((schema, False), (schema, True), ({"type": "object"}, False)):
            flattener = Flattener(attempted, tool.strict, forgiving=not tool.strict)
            self._values.flattener = flattener
            self._values.loosens_impossible = loosens_impossible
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
                if not slips:  # only the first failure is reported
                    slips.append(cause)
        for slip in (*slips, *flattener.slips):
            self.has_loosened = True
            _report_once(tool.name, slip)
        return arguments

    def _objects(self, flattener: Flattener) -> str:
        """Return the rule for arguments that fit any of the schema's object branches, or raise `GrammarError`."""
        options = []
        for branch in flattener.branches(flattener.root):
            if branch["type"] != "object":
                continue
            # At the top, empty properties mean that there are no arguments. Further in, they allow any object.
            says_no_more = branch.keys().isdisjoint(("additionalProperties", OPEN, SIBLINGS))
            takes_none = branch.get("properties") == {} and says_no_more and not branch.get("required")
            closed = {"additionalProperties": False} if takes_none else {}
            if symbol := self._object(branch | closed):
                options.append([symbol])
        if not options:
            raise GrammarError(flattener.why_unsatisfiable("object"))
        return self.rules.rule(*options)

    def _envelope(self, envelope: Envelope, tool: Tool, arguments: str) -> str:
        frame = self.frame
        colon, comma = colon_and_comma(envelope.values)
        id_before, id_after = frame.envelope_id(envelope)
        name = frame.markers(f'"{envelope.name}"', colon, f'"{tool.name}"', comma, f'"{envelope.arguments}"', colon)
        return self.rules.rule([frame.marker("{"), id_before, name, arguments, id_after, frame.marker("}")])

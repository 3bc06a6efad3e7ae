"""Compares a format's masked grammar, and the server's validator, with `jsonschema`."""

from collections import Counter
from dataclasses import replace

from msgspec import structs

from tabby_core.api import Call, Object
from tabby_core.syntax.grammar.calls import masked_calls
from tabby_core.syntax.grammar.rules import GrammarError
from tabby_core.syntax.schema.violations import violations
from tabby_core.syntax.writer import WrittenCall, write_calls
from tabby_core.testing.formats.reading import read
from tabby_core.testing.formats.walks import Walker
from tests.support.schemas.values import ValueDrawer


class Comparison:
    """Collects each call on which one format's grammar disagrees with `jsonschema`."""

    def __init__(self, format_):
        self.format = format_
        self.counts = Counter()
        self.faults = []
        self._writer, body = format_, format_.call.body
        if isinstance(body, Object) and body.values.quotes_all:
            # In a union with a string, a value of another type is offered only without the quotes.
            unquoted = Object(replace(body.values, quotes_all=False))
            self._writer = replace(format_, call=Call(*format_.call.head, unquoted, *format_.call.tail))
        self._walker = Walker(format_)

    def add(self, tool, random, count):
        """No valid call may be refused. No invalid one may pass, if the schema is one that `strict` takes."""
        drawer = ValueDrawer(tool.parameters, random)
        grammar = self._walker.compile(masked_calls(self.format, [tool], parallel=False))
        is_exact = self._is_exact(tool)
        for arguments in drawer.valid_values(count):
            text, read_back = self._written(tool, arguments)
            self.counts["valid"] += 1
            if not (drawer.validator.is_valid(read_back) and not violations(arguments, tool.parameters)):
                self.faults.append(f"{tool.name}: {text!r} is valid, but was read as {read_back} or failed validation")
            if (rest := self._walker.refused(grammar, text)) is not None:
                self.faults.append(f"{tool.name}: {text!r} is valid, but was refused at {rest!r:.60}")

            text, read_back = self._written(tool, drawer.spoiled(arguments))
            if is_exact and not drawer.validator.is_valid(read_back):
                self.counts["invalid"] += 1
                if not violations(read_back, tool.parameters) or self._walker.refused(grammar, text) is None:
                    self.faults.append(f"{tool.name}: {text!r} is invalid, but passed")

    def _is_exact(self, tool):
        try:
            masked_calls(self.format, [structs.replace(tool, strict=True)], parallel=False)
        except GrammarError:
            return False
        return True

    def _written(self, tool, arguments):
        """Where values carry no types, a call may be read back as another, such as 3 for "3"."""
        text = write_calls(self._writer, [WrittenCall(tool.name, arguments, "a1b2c3d4e")])
        return text, read(self.format, text, [tool]).calls[0].decoded()

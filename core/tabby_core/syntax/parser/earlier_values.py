"""Tells whether a text such as 3 or [1] is a string, in a format that writes no types.

The options of a tool's `anyOf` may give one key different types. The call's earlier values then show which applies.
"""

import json
from typing import Any

from tabby_core.syntax.parser.cursor import Sink
from tabby_core.syntax.schema.types import ParameterTypes
from tabby_core.syntax.schema.validation import fits_so_far


class EarlierValues:
    """Passes one call's members to a sink through `emit`, and keeps them if the tool's schema has options."""

    def __init__(self, sink: Sink, types: ParameterTypes) -> None:
        self._sink = sink
        self._root = types.root
        self._written: list[str] = []
        self.emit: Sink = self._emit_and_keep if types.has_options else sink

    def demand_string(self, key: str, text: str, literal: Any) -> bool:
        """Return whether only the text fits, and not the `literal` that it looks like. Its key was emitted last."""
        before = json.loads(f"{{{''.join(self._written[:-1])}}}")
        return not fits_so_far(before | {key: literal}, self._root) and fits_so_far(before | {key: text}, self._root)

    def _emit_and_keep(self, text: str) -> None:
        self._written.append(text)
        self._sink(text)

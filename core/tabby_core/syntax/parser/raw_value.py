"""Turns a value that is written as raw text, with no quotes or escapes, into JSON.

The text is held back while it could still be a number, keyword, array or object. Once it can only be a string, it is
streamed.
"""

import json
import re
from json.encoder import encode_basestring as quoted
from typing import Literal

from tabby_core.syntax.parser.earlier_values import EarlierValues
from tabby_core.syntax.parser.scalars import KEYWORDS, as_one_of, escaped, is_exact, scalar
from tabby_core.syntax.parser.values import MAX_WORD, transcode
from tabby_core.syntax.schema.types import ANY, ParameterTypes

_NUMBER_BEGINNING = re.compile(r"[-+0-9.][-+0-9.eE_]*\s*")
_CONTAINERS = {"[": "array", "(": "array", "{": "object"}
_MARKED_TYPES = {"string": frozenset({"string"}), "json": ANY}


class RawValue:
    """Turns the text of one parameter's value into JSON. Call `add` with each piece, and then `close`."""

    def __init__(
        self, earlier: EarlierValues, types: ParameterTypes, key: str, marked: Literal["string", "json", ""] = ""
    ) -> None:
        """The JSON goes to `earlier.emit`. `marked` is the type that the value's opener names."""
        self._emit = earlier.emit
        self._types = types
        self._key = key
        self._earlier = earlier
        self._marked = marked
        self._allowed = _MARKED_TYPES[marked] if marked else types.of(key)
        self._held: list[str] | None = []  # None once the value is known to be a string
        self._waits_for_end = marked == "json"  # it looks like JSON, so it is held back until `close`
        if self._allowed == {"string"}:
            self.settle_as_string()

    def add(self, text: str) -> None:
        held = self._held
        if held is None:
            self._emit(escaped(text))
            return
        held.append(text)
        if self._waits_for_end:
            return
        so_far = "".join(held)
        if self._opens_container(so_far):
            self._waits_for_end = True
        elif len(so_far) > MAX_WORD or not self._begins_scalar(so_far.lstrip()):
            self.settle_as_string()

    def settle_as_string(self) -> None:
        if self._held is not None:
            self._emit(quoted("".join(self._held))[:-1])  # `close` writes the closing quote
            self._held = None

    def close(self) -> None:
        """Emit the rest of the value: a string's closing quote, or the whole of any other value."""
        text = "".join(self._held or ())
        literal = None if self._held is None else self._literal(text.strip())
        if literal and not self._is_better_as_string(text, literal):
            self._emit(literal)
        else:
            self.settle_as_string()
            self._emit('"')

    def _is_better_as_string(self, text: str, literal: str) -> bool:
        """Return whether text such as [1] fits the schema as a string, and does not fit it as what it looks like."""
        if self._marked or "string" not in self._allowed:
            return False
        return self._earlier.demand_string(self._key, text, json.loads(literal))

    def _opens_container(self, text: str) -> bool:
        """Return whether the text begins an allowed array or object, or a quoted value that is to be converted."""
        opener = text[:MAX_WORD].lstrip()[:1]
        if opener == '"':
            return "string" not in self._allowed  # it may be a value in quotes, such as "12"
        # A parenthesis opens a Python tuple only where the value cannot be a string.
        return _CONTAINERS.get(opener) in self._allowed and not (opener == "(" and "string" in self._allowed)

    def _begins_scalar(self, text: str) -> bool:
        word = text.rstrip().lower()
        return any(keyword.startswith(word) for keyword in KEYWORDS) or bool(_NUMBER_BEGINNING.fullmatch(text))

    def _literal(self, text: str) -> str | None:
        """Return the JSON of the whole text as a number, keyword, array or object, or None to keep it a string."""
        if self._waits_for_end:
            literal = transcode(text, self._types, (self._key,))
            return as_one_of(literal, self._allowed) if literal and text.startswith('"') else literal
        literal = scalar(text)
        if literal is None or ("string" in self._allowed and not is_exact(text)):
            return None
        return as_one_of(literal, self._allowed)

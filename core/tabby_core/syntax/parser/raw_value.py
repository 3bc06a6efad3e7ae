"""Turns a value that is written as raw text, with no quotes or escapes, into JSON.

The text is held back while it could still be a number, keyword, array or object. Once it can only be a string, it is
streamed.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from json.encoder import encode_basestring as quoted

from tabby_core.syntax.parser.cursor import Sink
from tabby_core.syntax.parser.scalars import KEYWORDS, as_one_of, escaped, is_exact, scalar
from tabby_core.syntax.parser.values import MAX_WORD, transcode
from tabby_core.syntax.schema.types import ParameterTypes
from tabby_core.syntax.schema.validation import fits_so_far

_NUMBER_BEGINNING = re.compile(r"[-+0-9.][-+0-9.eE_]*\s*")
_CONTAINERS = {"[": "array", "(": "array", "{": "object"}


def raw_value_for(emit: Sink, types: ParameterTypes, key: str, earlier: str) -> "RawValue":
    """Return the `RawValue` for one parameter. `earlier` is the JSON of those before it, which may decide a union."""

    def is_better_as_string(text: str, literal: str) -> bool:
        before = json.loads(f"{{{earlier}}}")
        fits_as_literal = fits_so_far(before | {key: json.loads(literal)}, types.root)
        return not fits_as_literal and fits_so_far(before | {key: text}, types.root)

    allowed = types.of(key)
    to_json = partial(transcode, types=types, path=(key,))
    return RawValue(emit, allowed, to_json, is_better_as_string=is_better_as_string if "string" in allowed else None)


class RawValue:
    """Turns the text of one value into JSON of one of the given types. Call `add` with each piece, and then `close`."""

    def __init__(
        self,
        emit: Sink,
        types: frozenset[str],
        to_json: Callable[[str], str | None] = transcode,
        *,
        is_json: bool = False,
        is_better_as_string: Callable[[str, str], bool] | None = None,
    ) -> None:
        self._emit = emit
        self._types = types
        self._to_json = to_json  # gives the JSON of a JSON or Python literal, or None for other text
        self._is_better_as_string = is_better_as_string  # unless it says so, text such as [1] is read as an array
        self._held: list[str] | None = []  # None once the value is known to be a string
        self._waits_for_end = is_json  # it looks like JSON, so it is held back until `close`
        if types == {"string"}:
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
        if literal and self._is_better_as_string and self._is_better_as_string(text, literal):
            literal = None
        if literal is None:
            self.settle_as_string()
        self._emit(literal or '"')

    def _opens_container(self, text: str) -> bool:
        """Return whether the text begins an allowed array or object, or a quoted value that is to be converted."""
        opener = text[:MAX_WORD].lstrip()[:1]
        if opener == '"':
            return "string" not in self._types  # it may be a value in quotes, such as "12"
        # A parenthesis opens a Python tuple only where the value cannot be a string.
        return _CONTAINERS.get(opener) in self._types and not (opener == "(" and "string" in self._types)

    def _begins_scalar(self, text: str) -> bool:
        word = text.rstrip().lower()
        return any(keyword.startswith(word) for keyword in KEYWORDS) or bool(_NUMBER_BEGINNING.fullmatch(text))

    def _literal(self, text: str) -> str | None:
        """Return the JSON of the whole text as a number, keyword, array or object, or None to keep it a string."""
        if self._waits_for_end:
            literal = self._to_json(text)
            return as_one_of(literal, self._types) if literal and text.startswith('"') else literal
        literal = scalar(text)
        if literal is None or ("string" in self._types and not is_exact(text)):
            return None
        return as_one_of(literal, self._types)

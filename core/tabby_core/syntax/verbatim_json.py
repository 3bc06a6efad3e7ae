"""JSON values that keep their original text, and the `tojson` filter that prints it.

A past call must appear in the next prompt exactly as the model wrote it, or the prompt misses the engine's cache.
Ordinary decoding and encoding would change its whitespace and numbers.
"""

import json
import re
import secrets
from decimal import Decimal
from typing import Any

from tabby_core.api import JsonObject

_PLACEHOLDER = secrets.token_hex(12)
_PLACED_NUMBER = re.compile(f'"{_PLACEHOLDER}([^"]*)"')


class VerbatimNumber(Decimal):
    """A number that keeps its text, such as 1.50, which a float would print as 1.5."""

    text: str

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


class Joinable(dict[str, Any]):
    """A call's arguments, as a dict that turns into JSON text for the templates that write `'...' + arguments`."""

    def __add__(self, text: str) -> str:
        return to_json(self) + text

    def __radd__(self, text: str) -> str:
        return text + to_json(self)


class VerbatimObject(Joinable):
    """A JSON object that keeps its original text, which `to_json` prints in place of encoding it again."""

    text: str


def read_number(text: str) -> float | VerbatimNumber:
    number = float(text)
    if repr(number) == text:
        return number
    verbatim = VerbatimNumber(number)
    verbatim.text = text
    return verbatim


def joinable(arguments: JsonObject) -> Joinable:
    return arguments if isinstance(arguments, Joinable) else Joinable(arguments)


def verbatim_object(members: JsonObject, text: str) -> VerbatimObject:
    verbatim = VerbatimObject(members)
    verbatim.text = text
    return verbatim


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Encode a value like the `tojson` filter of transformers: keys keep their order, and HTML is not escaped."""
    if ensure_ascii or indent is not None or separators or sort_keys:
        options = {"ensure_ascii": ensure_ascii, "indent": indent, "separators": separators, "sort_keys": sort_keys}
        text = json.dumps(value, default=_place_number, **options)
    elif type(value) is VerbatimObject:  # its original text serves only if the template asks for no special layout
        return value.text
    else:
        text = _encode(value)
    return _PLACED_NUMBER.sub(r"\1", text) if _PLACEHOLDER in text else text


def _place_number(value: object) -> str:
    """Encode a `VerbatimNumber` as a marked string, which `to_json` then replaces with the number's text."""
    if not isinstance(value, VerbatimNumber):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return _PLACEHOLDER + value.text


_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_place_number).encode

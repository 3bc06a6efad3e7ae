"""Turns the words that models write for numbers, booleans and null into JSON, of the type that a schema asks for."""

import math
import re
from decimal import Decimal
from json.encoder import encode_basestring as quoted

KEYWORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
# If the schema also allows a string, only these exact words are read as a boolean or as null.
EXACT_KEYWORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}

_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LOOSE_INTEGER = re.compile(r"[+-]?[0-9]+(_[0-9]+)*")
_LOOSE_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_TYPES_BY_FIRST_LETTER = {'"': "string", "[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null"}
_NUMBERS = frozenset({"integer", "number"})


def escaped(text: str) -> str:
    """Return the text escaped for a JSON string, without the quotes."""
    return quoted(text)[1:-1]


def scalar(word: str) -> str | None:
    """Return the JSON for a keyword or a finite number, or else None. A valid JSON number is kept as written."""
    if keyword := KEYWORDS.get(word.lower()):
        return keyword
    if _LOOSE_INTEGER.fullmatch(word):
        return word if _JSON_NUMBER.fullmatch(word) else str(int(word))
    if _LOOSE_FLOAT.fullmatch(word) and math.isfinite(float(word)):
        return word if _JSON_NUMBER.fullmatch(word) else repr(float(word))
    return None


def is_exact(word: str) -> bool:
    """Return whether this is a keyword or a number as JSON or Python prints it, and not as in TRUE or 007."""
    return any(word in words for words in EXACT_KEYWORDS.values()) or bool(_JSON_NUMBER.fullmatch(word))


def is_beyond_json(word: str) -> bool:
    """Return whether a word that is no `scalar` still stands for a number, such as NaN or 1e999."""
    return word.lstrip("+-").lower() in ("nan", "inf", "infinity") or bool(_LOOSE_FLOAT.fullmatch(word))


def as_one_of(json_text: str, types: frozenset[str]) -> str | None:
    """Return this JSON value as one of these types, or None if it has another. For an integer, 40.0 becomes 40."""
    type_ = _TYPES_BY_FIRST_LETTER.get(json_text[0], "number")
    if type_ in types:
        return json_text
    if type_ != "number" or "integer" not in types:
        return None
    if json_text.lstrip("-").isdigit():
        return json_text
    _, _, exponent = json_text.lower().partition("e")
    if not float(json_text).is_integer() or len(exponent) >= 5:  # `Decimal` raises an error for a huge exponent
        return None
    number = Decimal(json_text)
    return str(int(number)) if number == int(number) else None


def typed_word(word: str, json_text: str, types: frozenset[str]) -> str:
    """Return the JSON for a word without quotes, such as 7. It is a string if nothing else is allowed."""
    if fitting := as_one_of(json_text, types):
        return fitting
    is_string = "string" in types and json_text != "null" and types.isdisjoint(_NUMBERS)
    return quoted(word) if is_string else json_text

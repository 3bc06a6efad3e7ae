"""Reads the arguments of a call that has not ended, as the parser has emitted them so far."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tabby_core.api import JsonObject
from tabby_core.syntax.schema.types import Path

# A string, which may lack its closing quote; a number or a keyword; or one mark.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+(?P<closed>")?|[^\s"\[\]{},:]+|\S')
_CLOSERS = {"{": "}", "[": "]"}


@dataclass(frozen=True)
class Unfinished:
    """The start of a JSON object."""

    members: JsonObject  # with an open string closed, and without a key that has no value yet
    last_path: Path  # of the value that was written last
    last_value: Any
    ends_in_string: bool
    repeated_key: str | None  # a key that one object has three times or more, as a loop would write it


def read_unfinished(text: str) -> Unfinished:
    """Cut the text after its last value, close what is open and decode it: `{"a": [1, "x` gives `{"a": [1, "x"]}`."""
    closed_text, ends_in_string = _cut_and_close(text)
    repeated: list[str] = []

    def as_object(pairs: list[tuple[str, Any]]) -> JsonObject:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 2)
        return dict(pairs)

    try:
        members = json.loads(closed_text, object_pairs_hook=as_object)
    except ValueError:  # a format's own parser may emit any text
        members = {}
    path: Path = ()
    value = members
    while value and isinstance(value, dict | list):  # go down to the value that was written last
        step: Any = next(reversed(value)) if isinstance(value, dict) else len(value) - 1
        path = (*path, step)
        value = value[step]
    return Unfinished(members, path, value, ends_in_string, repeated_key=repeated[0] if repeated else None)


def _cut_and_close(text: str) -> tuple[str, bool]:
    """Return the text up to its last value with all that is open closed, and whether that value is an open string."""
    owed_brackets = ""  # innermost first
    previous_letter = ""
    end = 0  # the last place where the text can be closed
    ending = "{}"  # what closes it there
    ends_in_string = False
    for token in _TOKEN.finditer(text):
        first_letter = text[token.start()]
        is_key = owed_brackets[:1] == "}" and previous_letter in "{,"
        if first_letter in _CLOSERS:
            owed_brackets = _CLOSERS[first_letter] + owed_brackets
        elif first_letter in "]}":
            owed_brackets = owed_brackets[1:]
        if first_letter in "[]{}" or not (is_key or first_letter in ",:"):  # a bracket or a value
            ends_in_string = first_letter == '"' and not token["closed"]
            end = token.end()
            ending = '"' + owed_brackets if ends_in_string else owed_brackets
        previous_letter = first_letter
    return text[:end] + ending, ends_in_string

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
    closers, previous = "", ""  # the brackets that are owed, innermost first, and the previous token's first letter
    end, ending, ends_in_string = 0, "{}", False  # the last place where the text can be closed, and what closes it
    for token in _TOKEN.finditer(text):
        first = token[0][0]
        is_key = closers[:1] == "}" and previous in "{,"
        closers = _CLOSERS[first] + closers if first in _CLOSERS else closers[1:] if first in "]}" else closers
        if first in "[]{}" or not (is_key or first in ",:"):  # a bracket or a value
            ends_in_string = first == '"' and not token["closed"]
            end, ending = token.end(), '"' * ends_in_string + closers
        previous = first
    repeated: list[str] = []

    def as_object(pairs: list[tuple[str, Any]]) -> JsonObject:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 2)
        return dict(pairs)

    try:
        members = json.loads(text[:end] + ending, object_pairs_hook=as_object)
    except ValueError:  # a format's own parser may emit any text
        members = {}
    path: Path = ()
    value = members
    while value and isinstance(value, dict | list):  # go down to the value that was written last
        step: Any = next(reversed(value)) if isinstance(value, dict) else len(value) - 1
        path, value = (*path, step), value[step]
    return Unfinished(members, path, value, ends_in_string, next(iter(repeated), None))

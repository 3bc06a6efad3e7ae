"""Keeps users' text from becoming control tokens.

A prompt is one string, in which each control token that came from a user is broken by `ESCAPE_MARK`. The guard is plain
letters, so it survives whatever a template does to the text, and the template itself no longer sees a marker there.
The encoder removes it, and encodes the text around it with no added tokens.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

import msgspec

from tabby_core.syntax.markers import any_of

ESCAPE_MARK = "g" + secrets.token_hex(12)  # unknown to users, and never part of a finished prompt

_SCAN_WINDOW = 1 << 18  # a regular expression holds the interpreter for as long as it runs


def unescaped(text: str) -> str:
    return text.replace(ESCAPE_MARK, "")


class ControlTokenEscaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = [token for token in tokens if len(token) > 1 and token.strip()]
        self._first_letters = sorted({token[0] for token in tokens})
        self._longest = max(map(len, tokens), default=0)
        self._token = re.compile(any_of(tokens))
        self._in_json = re.compile(any_of(msgspec.json.encode(token).decode()[1:-1] for token in tokens))

    def text(self, text: str) -> str:
        if not any(map(text.__contains__, self._first_letters)):
            return text
        pieces, done = [], 0
        for start in range(0, len(text), _SCAN_WINDOW):
            end, position = start + _SCAN_WINDOW, start
            while (match := self._token.search(text, position, end + self._longest)) and match.start() < end:
                position = match.start() + 1  # one token may hold the start of another
                pieces.append(text[done:position])
                done = position
        return ESCAPE_MARK.join([*pieces, text[done:]]) if pieces else text

    def suspects(self, json_text: str) -> bool:
        """Whether the values in this JSON may hold a control token."""
        return "\\u" in json_text or self._in_json.search(json_text) is not None

    def value(self, value: Any) -> Any:
        """Guard every string in JSON data."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        return list(map(self.value, value)) if isinstance(value, list) else value

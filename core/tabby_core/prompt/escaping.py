"""Keeps text from a client from becoming control tokens.

If a user types a control token such as `</s>`, the escaper puts the random string `ESCAPE_MARK` inside it. The mark has
only letters and digits, so it survives whatever the template does to the text, and the template no longer sees a token
there. The encoder later removes the mark, and encodes the text around it as ordinary text. Without a tokenizer, the
prompt stays text, and the mark becomes a zero-width space.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

import msgspec

from tabby_core.syntax.markers import any_of

ESCAPE_MARK = "g" + secrets.token_hex(12)  # secret, and removed before a prompt reaches the model

_SCAN_WINDOW = 1 << 18  # text is searched in windows, because a search holds Python's global lock


def unescaped(text: str) -> str:
    return text.replace(ESCAPE_MARK, "")


def with_broken_tokens(text: str) -> str:
    """Return the text for an engine that encodes it itself, and would take any whole control token for one."""
    return text.replace(ESCAPE_MARK, "\N{ZERO WIDTH SPACE}")


class ControlTokenEscaper:
    """Puts `ESCAPE_MARK` inside each occurrence of the given tokens. It never changes, so threads may share it."""

    def __init__(self, tokens: Iterable[str]) -> None:
        tokens = [token for token in tokens if len(token) > 1 and token.strip()]
        self._first_letters = sorted({token[0] for token in tokens})
        self._longest = max(map(len, tokens), default=0)
        self._token = re.compile(any_of(tokens))
        self._in_json = re.compile(any_of(msgspec.json.encode(token).decode()[1:-1] for token in tokens))

    def text(self, text: str) -> str:
        if not any(map(text.__contains__, self._first_letters)):
            return text
        pieces = []
        piece_start = 0
        for start in range(0, len(text), _SCAN_WINDOW):
            end = start + _SCAN_WINDOW
            position = start
            while match := self._token.search(text, position, end + self._longest):
                if match.start() >= end:  # it belongs to the next window
                    break
                position = match.start() + 1  # the mark goes after one character, and another token may start there
                pieces.append(text[piece_start:position])
                piece_start = position
        return ESCAPE_MARK.join([*pieces, text[piece_start:]]) if pieces else text

    def suspects(self, json_text: str) -> bool:
        """Return whether this JSON may contain a control token. It is a quick test for whether `value` is needed."""
        return "\\u" in json_text or self._in_json.search(json_text) is not None

    def value(self, value: Any) -> Any:
        """Return a copy of decoded JSON with every string and key escaped."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        return list(map(self.value, value)) if isinstance(value, list) else value

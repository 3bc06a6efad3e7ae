r"""Reads the text of a quoted string, and writes it as JSON.

A model either escapes the backslashes of a string or does not, and one string is never read in both ways:
- An unknown escape such as `\w` shows that it does not, so every backslash is text.
- A common escape such as `\n` shows that it does.
- A rare escape such as `\b` shows neither, so the text is held back until another decides or the string ends.
A string with both an unknown escape and a common one has two readings, and breaks its call.
"""

import re
import sys
from typing import Literal

from tabby_core.syntax.parser.cursor import Cursor, Reading, Sink
from tabby_core.syntax.parser.errors import AmbiguousTextError, BrokenSyntaxError
from tabby_core.syntax.parser.scalars import escaped

_HEX_LENGTH = {"x": 2, "u": 4, "U": 8}
_HEX_DIGITS = {letter: re.compile(f"[0-9a-fA-F]{{1,{length}}}") for letter, length in _HEX_LENGTH.items()}
# The first four characters of each escape for a low surrogate, from \udc00 to \udfff.
_LOW_HALVES = [f"\\u{first}{second}" for first in "dD" for second in "cdefCDEF"]
_OCTAL_DIGITS = re.compile("[0-7]{1,2}")
_RARE_IN_JSON = {"b": r"\b", "f": r"\f", "/": r"\/"}
_RARE_IN_PYTHON = _RARE_IN_JSON | {"a": escaped("\a"), "v": escaped("\v"), "/": escaped("\\/")}


class StringText:
    """The text of one string. Add its text and its escapes, and then call `close`."""

    def __init__(self, cursor: Cursor, emit: Sink, *, python: bool) -> None:
        self._cursor = cursor
        self._emit = emit
        self._python = python
        self._backslashes: Literal["undecided", "escapes", "text"] = "undecided"
        self._held: list[tuple[str, str]] = []  # each piece's JSON twice: with backslashes as escapes, and as text

    def add(self, text: str) -> None:
        piece = escaped(text)
        if self._held:
            self._held.append((piece, piece))
        else:
            self._emit(piece)

    def read_escape(self) -> Reading[None]:
        """Read what follows a backslash."""
        cursor, python = self._cursor, self._python
        letter = yield from cursor.peek_letter()
        if not letter:
            raise BrokenSyntaxError("the text ends after a backslash")
        cursor.position += 1
        rare_escapes = _RARE_IN_PYTHON if python else _RARE_IN_JSON
        if letter in rare_escapes:
            self._held.append((rare_escapes[letter], escaped("\\" + letter)))
            if self._backslashes != "undecided":  # an earlier escape has decided, so nothing need be held
                self.close()
        elif letter in '"\\nrt':
            self._add_escape("\\" + letter)
        elif letter == "'":
            self._add_escape("'")  # JSON does not escape an apostrophe
        elif python and letter == "\n":
            self._add_escape("")  # Python drops an escaped newline
        elif letter == "u" or (python and letter in _HEX_LENGTH):
            yield from self._read_code_point(letter)
        elif python and letter in "01":  # after a backslash, other digits are usually regex back-references
            digits = letter + (yield from cursor.run(_OCTAL_DIGITS))
            if letter == "0" or len(digits) == 3:  # \1 and \12 are back-references too, but \101 is octal
                self._add_escape(escaped(chr(int(digits, 8))))
            else:
                self._add_unknown(digits)
        else:
            self._add_unknown(letter)

    def close(self) -> None:
        """Emit the text that is held back."""
        if self._held:
            are_text = self._backslashes == "text"
            self._emit("".join(as_text if are_text else as_escape for as_escape, as_text in self._held))
            self._held = []

    def _add_escape(self, json_text: str) -> None:
        self._decide("escapes")
        self._emit(json_text)

    def _add_unknown(self, letters: str) -> None:
        self._decide("text")
        self._emit(escaped("\\" + letters))

    def _decide(self, backslashes: Literal["escapes", "text"]) -> None:
        if self._backslashes not in ("undecided", backslashes):
            raise AmbiguousTextError(r"a string escapes only some of its backslashes: write each as \\")
        self._backslashes = backslashes
        self.close()

    def _read_code_point(self, letter: str) -> Reading[None]:
        """Read a hexadecimal escape. A surrogate pair stays whole, and half of one is U+FFFD."""
        cursor = self._cursor
        digits = yield from cursor.run(_HEX_DIGITS[letter])
        if len(digits) < _HEX_LENGTH[letter] or int(digits, 16) > sys.maxunicode:
            self._add_unknown(letter + digits)
            return
        code = int(digits, 16)
        is_high_half = letter == "u" and 0xD800 <= code < 0xDC00
        if is_high_half and (low_half := (yield from cursor.take(*_LOW_HALVES))):
            low_half += yield from cursor.run(_HEX_DIGITS["x"])  # its last two digits
            is_whole_pair = len(low_half) == len("\\udc00")
            self._add_escape(f"\\u{digits}{low_half}" if is_whole_pair else "\ufffd" + escaped(low_half))
        elif 0xD800 <= code < 0xE000:  # a surrogate on its own
            self._add_escape("\ufffd")
        else:
            self._add_escape(f"\\u{digits}" if letter == "u" else escaped(chr(code)))

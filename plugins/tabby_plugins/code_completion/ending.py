"""Ends a suggestion where a person would stop typing.

In the middle of a line, that is the end of the line. Elsewhere it is where the suggestion meets the next line of the
file, or leaves the scope in which it began. Scopes are judged by indentation, so the rules hold for all languages.
"""

import re
from collections.abc import Callable

from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.overlap import fit_between

_PART_OF_BLOCK = re.compile(r"[]){}]|</|(?:end|fi|done|esac)\b")  # such a line belongs to the block above it
_ENOUGH_TO_JUDGE = 5  # characters of an unfinished line


class Ending:
    """The `Trimmer` of one suggestion. It passes on whole lines, so a suggestion that is abandoned ends with one.

    `on_end` gets the whole suggestion, with LF line endings, unless the token limit has cut it off.
    """

    def __init__(self, cursor: Cursor, least_indent: int, on_end: Callable[[str], None]) -> None:
        self.has_ended = False
        self._cursor = cursor
        self._on_end = on_end
        self._typed, self._rest = cursor.typed, cursor.rest  # the cursor's line, before and after the cursor
        # The file's next line of code. If there is code after the cursor, that is the cursor's own line.
        self._next_line = (self._typed + self._rest if self._rest.strip() else cursor.next_line).rstrip()
        self._least_indent = max(least_indent, _indent(self._typed))  # a new line that is indented less ends it
        self._first_indent = _indent(self._typed) if self._typed.strip() else None  # of the first line of code
        self._opens_block: bool | None = None  # whether that line opens a block, which the second one shows
        self._is_first_line = True
        self._unfinished = ""  # the output since its last line break
        self._gap = ""  # the line breaks and blank lines since the last line that was taken
        self._text = ""  # the suggestion so far
        self._sent = 0  # how many of its characters have been passed on

    def feed(self, text: str) -> str:
        *lines, self._unfinished = (self._unfinished + text.replace("\r", "")).split("\n")
        for line in lines:
            if not self.has_ended:
                self._take(line, is_whole=True)
        # The start of a line can show that it leaves the scope, and the model need not write the rest of it.
        if not self._is_first_line and len(self._unfinished.strip()) >= _ENOUGH_TO_JUDGE:
            self.has_ended = self.has_ended or self._leaves_scope(self._unfinished)
        return self._close(cut_off=False) if self.has_ended else self._unsent()

    def finish(self, *, cut_off: bool) -> str:
        self._take(self._unfinished, is_whole=False)
        return self._close(cut_off=cut_off)

    def _take(self, line: str, *, is_whole: bool) -> None:
        """Add a line of output to the suggestion, or end it there. `is_whole` says that a line break followed."""
        # With the cursor in front of a line's code, a suggestion may be whole lines to put above it. That is not so if
        # its first line ends with that code, as `await f()` does in front of `f()`.
        adds_lines = is_whole and not self._typed.strip() and not line.rstrip().endswith(self._rest.strip())
        if self._is_first_line and self._rest.strip() and not adds_lines:  # the cursor is in the middle of a line
            self._text = fit_between(self._typed, line, self._rest)
            self.has_ended = True
            return
        if line.strip():
            full_line = self._typed + line if self._is_first_line else line
            meets_next_line = full_line.rstrip() == self._next_line
            if meets_next_line or (not self._is_first_line and self._leaves_scope(line)):
                self.has_ended = True
                return
            self._note_indent(full_line)
            self._text += self._gap + line
            self._gap = "\n"
        else:
            self._gap += line + "\n"
        self._is_first_line = False

    def _note_indent(self, line: str) -> None:
        if self._first_indent is None:
            self._first_indent = _indent(line)
        elif self._opens_block is None and not self._is_first_line:
            self._opens_block = _indent(line) > self._first_indent or line.strip() == "{"

    def _leaves_scope(self, line: str) -> bool:
        """Return whether this line, which is not the first, is beyond the code that the suggestion began."""
        indent = _indent(line)
        if indent < max(self._least_indent, self._first_indent or 0):
            return True
        if indent != self._first_indent or _PART_OF_BLOCK.match(line, indent):
            return False
        # The line is level with the first one, so it starts another statement.
        follows_blank_line = self._gap.count("\n") > 1
        if self._opens_block:  # a person who has begun a block's first line wants only that block
            return follows_blank_line or bool(self._typed.strip())
        return follows_blank_line and indent == 0  # at the top level, a blank line ends a run of statements

    def _close(self, *, cut_off: bool) -> str:
        if self._text and self._rest.strip() and not self._is_first_line:
            self._text += "\n" + self._typed  # it adds lines above the cursor's code, which keeps its indentation
        if not cut_off:
            self._on_end(self._text)
        return self._unsent()

    def _unsent(self) -> str:
        text, self._sent = self._text[self._sent :], len(self._text)
        return text.replace("\n", self._cursor.line_ending)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))

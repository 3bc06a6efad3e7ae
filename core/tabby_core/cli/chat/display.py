"""Prints a chat. Answers go to standard output; reasoning and notes go to standard error, dimmed on a terminal."""

import io
import os
import sys

import click

from tabby_core.api import Content, Reasoning
from tabby_core.cli.terminal import printable


class Display:
    """Writes the pieces of a reply as they come, and keeps the reasoning and the answer apart."""

    def __init__(self) -> None:
        self.errors_on_screen = sys.stderr.isatty()
        self._has_colour = self.errors_on_screen and not os.environ.get("NO_COLOR")
        self._part: type[Content | Reasoning] | None = None  # the part of a reply that is being written
        self._is_mid_line = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A file gets UTF-8 on every system, and a terminal that lacks a letter must not end the chat.
            sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")

    def show(self, event: Content | Reasoning) -> None:
        """Write a piece of the reasoning or of the answer. Blank lines at the start of either are dropped."""
        text = event.text
        if type(event) is not self._part:
            text = text.lstrip("\r\n")
            if not text:
                return
            self.end_part()
            self._part = type(event)
            if isinstance(event, Reasoning):
                self._write_aside("[thinking]\n")
        if isinstance(event, Reasoning):
            self._write_aside(text.replace("\r", ""))
        else:
            on_screen = sys.stdout.isatty()
            click.echo(printable(text.replace("\r", "") if on_screen else text, on_screen=on_screen), nl=False)
        self._is_mid_line = not text.endswith("\n")

    def end_part(self) -> None:
        """Finish the reasoning or the answer, so that what follows starts on a line of its own."""
        if self._is_mid_line:
            click.echo(err=self._part is Reasoning)
        if self._part is Reasoning:
            self._write_aside("[done thinking]\n\n")
        self._part, self._is_mid_line = None, False

    def note(self, text: str) -> None:
        self.end_part()
        self._write_aside(text + "\n")

    def _write_aside(self, text: str) -> None:
        text = printable(text)
        click.echo(click.style(text, dim=True) if self._has_colour else text, nl=False, err=True)

"""Helpers for what commands print: tables, progress, text that cannot control a terminal, and a quiet log."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tabby_core.api import Progress

logger = logging.getLogger(__name__)

_CONTROL = r"\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f"
_UNSAFE_ANYWHERE = re.compile(f"[{_CONTROL}]")
# A carriage return and the overrides of the writing direction disguise text on a screen, but belong in a file.
_UNSAFE_ON_SCREEN = re.compile(rf"[{_CONTROL}\r\u202a-\u202e\u2066-\u2069]")


def printable(text: str, *, on_screen: bool = True) -> str:
    """Return the text with its control characters escaped, except for line feeds and tabs."""
    unsafe = _UNSAFE_ON_SCREEN if on_screen else _UNSAFE_ANYWHERE
    return unsafe.sub(lambda match: ascii(match[0])[1:-1], text)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Return rows in aligned columns, with a dash for each cell that is None."""
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def logged_progress(name: str) -> Progress:
    """Return a function that logs each tenth of a model's load."""
    shown_tenths = -1

    def show(done: int, total: int) -> None:
        nonlocal shown_tenths
        if total and 10 * done // total > shown_tenths:
            shown_tenths = 10 * done // total
            logger.info("Loading %s: %d%%", name, 100 * done // total)

    return show


@contextmanager
def quiet_log(level: int) -> Iterator[None]:
    """Drop the log's records of this level and below while the block runs."""
    before = logging.root.manager.disable
    logging.disable(max(level, before))
    try:
        yield
    finally:
        logging.disable(before)

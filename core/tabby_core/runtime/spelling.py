"""Suggests the name that a user may have meant."""

import difflib
from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str], *, cutoff: float = 0.4) -> str:
    """Return the end of an error message that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=cutoff)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""

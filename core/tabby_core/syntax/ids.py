"""Makes ids for tool calls. They are unique in a conversation, and have the shape that the format requires."""

import secrets
from collections.abc import Iterable

from tabby_core.api import CallIds


class IdIssuer:
    """Issues the call ids of one reply or one prompt. Each `Parser` or `History` has its own, used on its thread."""

    def __init__(self, shape: CallIds | None = None, used: Iterable[str] = (), *, stable: bool = False) -> None:
        """`used` holds the ids that the conversation already has.

        With `stable`, ids of the given shape are counted and never random, so that the same conversation always gives
        the same prompt.
        """
        self._shape = shape
        self._used = set(used)
        self._stable = stable
        self._number = len(self._used)

    def issue(self, name: str, proposed: str = "") -> str:
        """Return an id for a call to `name`. Keep `proposed` if the format has a shape, and it fits and is unused."""
        shape = self._shape
        if shape is None:
            return f"call_{secrets.token_hex(12)}"
        id_ = proposed if shape.fits(name, proposed) else ""
        self._number = max(self._number, len(self._used))
        while not id_ or id_ in self._used:
            number = self._number if shape.counted or self._stable else secrets.randbits(64)
            id_ = shape.spell(name, number)
            self._number += 1
        self._used.add(id_)
        return id_

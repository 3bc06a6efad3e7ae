"""Makes ids for tool calls. They are unique in a conversation, and have the shape that the format requires."""

import secrets
from collections.abc import Iterable

from tabby_core.api import CallIds


class IdIssuer:
    """Issues the call ids of one reply or one prompt, on one thread."""

    def __init__(self, shape: CallIds | None = None, used: Iterable[str] = (), *, stable: bool = False) -> None:
        """`used` holds the conversation's ids. With `stable`, no shaped id is random, so a prompt never varies."""
        self._shape = shape
        self._used = set(used)
        self._stable = stable
        self._next_number = len(self._used)

    def issue(self, name: str, proposed: str = "") -> str:
        """Return an id for a call to `name`. It is `proposed` if that has the format's shape and is unused."""
        shape = self._shape
        if shape is None:  # the format accepts any id
            return f"call_{secrets.token_hex(12)}"
        # A counted id is the call's place in the conversation, so the count includes the ids that were kept.
        self._next_number = max(self._next_number, len(self._used))
        id_ = proposed if shape.fits(name, proposed) else ""
        while not id_ or id_ in self._used:
            id_ = shape.spell(name, self._next_number if shape.counted or self._stable else secrets.randbits(64))
            self._next_number += 1
        self._used.add(id_)
        return id_

"""What the stores have in common: finding the best state for a prompt, and judging whether one is worth keeping."""

import hashlib
import secrets
from abc import ABC, abstractmethod
from array import array
from typing import NamedTuple

from tabby_core.runtime.prefixes import common_prefix
from tabby_core.stepping.runner import Runner

WORTH_STORING = 64  # fewer new tokens than this are computed about as fast as they are read


class StoredPrefix(NamedTuple):
    """The stored state from which a prompt can take the most tokens."""

    name: str  # empty if there is none
    tokens: "array[int]"  # all that the state holds
    common: int  # how many of them the prompt shares


class StateStore(ABC):
    """The saved states of one runner. `SteppingEngine` makes it, and it is used on the engine's thread.

    A state serves one cache scope. Its name begins with a tag: a hash of that scope, if there is one, and a dash.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._entries: dict[str, dict[str, array[int]]] = {}  # each state's tokens, by that tag and then by its name

    def best_for(self, tokens: "array[int]", scope: str = "") -> StoredPrefix:
        """Return the state that shares the longest start with these tokens. Of equal ones, the shortest wins."""
        best = StoredPrefix(name="", tokens=array("i"), common=0)
        for name, stored in self._entries.get(_tag_of(scope), {}).items():
            common = common_prefix(stored, tokens)
            is_usable = self._runner.rewinds or common == len(stored)
            is_better = common > best.common or (common == best.common and len(stored) < len(best.tokens))
            if is_usable and is_better:
                best = StoredPrefix(name, stored, common)
        return best

    def save(self, slot: int, tokens: "array[int]", *, scope: str = "", share: float = 0) -> None:
        """Store a slot if enough of its tokens are new: `WORTH_STORING`, and this share of them."""
        new_tokens = len(tokens) - self.best_for(tokens, scope).common
        if new_tokens < max(WORTH_STORING, share * len(tokens)):
            return
        tag = _tag_of(scope)
        name = tag + secrets.token_hex(12)
        if not self._write(name, slot, tokens):
            return
        # A runner that rewinds can cut the new state down to an older one that is nearly its prefix, so that one goes.
        for older, stored in list(self._entries.get(tag, {}).items()):
            if self._runner.rewinds and len(stored) - common_prefix(stored, tokens) < WORTH_STORING:
                self._discard(older)
        self._add(name, tokens[:])
        self._keep_within_bound()

    @abstractmethod
    def restore(self, name: str, slot: int) -> bool:
        """Fill an empty slot with a state, and return whether that worked. A state that fails is discarded."""

    @abstractmethod
    def _write(self, name: str, slot: int, tokens: "array[int]") -> bool:
        """Store the slot's state, and return whether that worked."""

    @abstractmethod
    def _keep_within_bound(self) -> None:
        """Discard the states that were used longest ago, until the rest fit."""

    def _add(self, name: str, tokens: "array[int]") -> None:
        self._entries.setdefault(_tag_in(name), {})[name] = tokens

    def _discard(self, name: str) -> None:
        """Forget a state. A subclass also frees it."""
        tag = _tag_in(name)
        states = self._entries.get(tag, {})
        states.pop(name, None)
        if not states:
            self._entries.pop(tag, None)


def _tag_of(scope: str) -> str:
    return f"{hashlib.sha256(scope.encode()).hexdigest()[:32]}-" if scope else ""


def _tag_in(name: str) -> str:
    return name[: name.find("-") + 1]

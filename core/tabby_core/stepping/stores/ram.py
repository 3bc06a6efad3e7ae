"""Keeps the states that the runner's cache evicts in RAM, so that two agents do not make each other start again.

The runner holds the bytes, which thus stay in its process. This module only decides which states it holds.
"""

import logging
from array import array

from tabby_core.stepping.machine import free_memory
from tabby_core.stepping.runner import Runner, RunnerLostError
from tabby_core.stepping.stores.base import StateStore

logger = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.25  # the rest is for other models and programs, and for a state while it is copied
_MOST_STATES = 64  # each request is compared with all the states of its scope


class RamCache(StateStore):
    """The states in RAM. They take at most `max_bytes`, and less if memory is short."""

    def __init__(self, runner: Runner, max_bytes: int) -> None:
        super().__init__(runner)
        self._max_bytes = max_bytes
        self._sizes: dict[str, int] = {}  # in bytes, with the state that was used longest ago first

    def restore(self, name: str, slot: int) -> bool:
        try:
            self._runner.restore_held(slot, name)
        except RunnerLostError:
            raise
        except Exception as error:
            logger.warning("A prompt could not be restored from RAM, and will be computed again: %s", error)
            self._runner.truncate(slot, 0)
            self._discard(name)
            return False
        self._sizes[name] = self._sizes.pop(name)  # this moves it to the end, as the latest used
        return True

    def _write(self, name: str, slot: int, tokens: "array[int]") -> bool:
        try:
            size = self._runner.state_size(slot)
            if size > self._room():
                return False
            self._keep_within_bound(size)
            self._sizes[name] = self._runner.hold(slot, name)
        except RunnerLostError:
            raise
        except Exception as error:
            logger.warning("A prompt could not be kept in RAM: %s", error)
            return False
        return True

    def _room(self) -> float:
        free = free_memory()
        share = self._max_bytes if free is None else (free + sum(self._sizes.values())) * _SHARE_OF_FREE_MEMORY
        return min(self._max_bytes, share)

    def _keep_within_bound(self, coming: int = 0) -> None:
        room = self._room() - coming
        while self._sizes and (sum(self._sizes.values()) > room or len(self._sizes) > _MOST_STATES):
            self._discard(next(iter(self._sizes)))

    def _discard(self, name: str) -> None:
        super()._discard(name)
        del self._sizes[name]
        self._runner.drop_held(name)

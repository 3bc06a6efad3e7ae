"""Keeps llama-server from reusing the prompt of one `cache_scope` for another.

Other engines take the scope as a salt for their cache, but llama-server has none. Left to itself, it gives a request
the best match from any slot, or from the prompts that it keeps in RAM. So once it may hold the prompts of two scopes,
each job names its slot, and may reuse that slot's tokens only if its own scope put them there. The choice never depends
on what another scope has sent, since that would leak.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from msgspec import Struct

from tabby_backends.remote.client import Client
from tabby_core.api import ApiError, Job, JsonObject

# llama-server looks in RAM for a better match unless a request keeps half of its slot's tokens, and those are a tenth
# of the request. These shares leave a margin.
_LEAST_SHARE_OF_SLOT, _LEAST_SHARE_OF_PROMPT = 0.6, 0.15

Prompt = Sequence[object]


class _SlotState(Struct):
    id_task: int = -1  # the slot's last request, if it has had one


@dataclass
class Lease:
    """One request's use of a slot."""

    fields: JsonObject = field(default_factory=dict)  # to add to the request
    generated: int = 0  # the request sets this to the number of tokens that it got


@dataclass
class _Slot:
    number: int
    scope: str | None = None  # None if its content is unknown
    prompt: Prompt = ()
    generated: int = 0

    def reusable(self, scope: str, prompt: Prompt) -> int:
        """Return how many of this slot's tokens the engine may reuse, without a look at its other prompts."""
        if scope != self.scope:
            return 0
        differing_indexes = compress(count(), map(ne, self.prompt, prompt))
        common = next(differing_indexes, min(len(self.prompt), len(prompt)))  # the length of the common prefix
        least = max(_LEAST_SHARE_OF_SLOT * (len(self.prompt) + self.generated), _LEAST_SHARE_OF_PROMPT * len(prompt))
        return common if common >= least else 0


class LlamaSlots:
    """The record of what a llama-server's slots hold. It is used on the event loop."""

    def __init__(self, client: Client, size: int | None) -> None:
        """`size` is the number of slots. Without it, nothing is reused once scopes must be kept apart."""
        self.size = size
        self._client = client
        self._slots = [_Slot(number) for number in range(size or 0)]
        self._free = list(self._slots)  # the one that was used longest ago is first
        self._vacancies = asyncio.Semaphore(len(self._slots))
        self._scopes: set[str | None] = set()  # the first two that the engine has seen; None is an unknown one
        self._first_look = asyncio.Lock()
        self._unplaced = 0  # the open requests for which the engine chose the slot

    @asynccontextmanager
    async def lease(self, job: Job, prompt: list[int] | str) -> AsyncIterator[Lease]:
        """Give the fields for one request, which must end within the block. This waits for a slot if none is free."""
        # While there is only one scope, nothing can leak, and llama-server chooses the slot.
        if await self._is_alone(job.cache_scope):
            self._unplaced += 1
            try:
                yield Lease()
            finally:
                self._unplaced -= 1
                for slot in self._slots:  # the request may have run in any of them
                    slot.scope = None
        elif not self._slots:
            yield Lease({"cache_prompt": False})
        else:
            async with self._vacancies, self._own_slot(job, prompt) as lease:
                yield lease

    @asynccontextmanager
    async def _own_slot(self, job: Job, prompt: list[int] | str) -> AsyncIterator[Lease]:
        """Take the free slot of which the job can reuse the most, or else the one that was used longest ago."""
        scope = job.cache_scope
        tokens = _with_images(job, prompt)
        reusable_counts = [free_slot.reusable(scope, tokens) for free_slot in self._free]
        most_reusable = max(reusable_counts)
        slot = self._free[reusable_counts.index(most_reusable)]
        # An unplaced request may be filling this slot with another scope's prompt, so nothing is reused while one runs.
        may_reuse = most_reusable > 0 and not self._unplaced
        lease = Lease({"id_slot": slot.number, "cache_prompt": may_reuse})
        self._free.remove(slot)
        slot.scope, slot.prompt = scope, tokens
        try:
            yield lease
        finally:
            slot.generated = lease.generated
            if not lease.generated:  # the request may have failed before it replaced the slot's tokens
                slot.scope = None
            self._free.append(slot)

    async def _is_alone(self, scope: str) -> bool:
        """Return whether the engine can hold only this scope's prompts."""
        async with self._first_look:
            # An engine that was used before the first request may hold anyone's prompts, which count as a scope.
            if not self._scopes and scope and not await self._is_unused():
                self._scopes.add(None)
            if len(self._scopes) < 2:
                self._scopes.add(scope)
        return self._scopes == {scope}

    async def _is_unused(self) -> bool:
        if not self.size:
            return False
        try:
            states = await self._client.fetch(f"{self._client.root}/slots", list[_SlotState])
        except ApiError:
            return False
        return all(state.id_task < 0 for state in states) if states else False


def _with_images(job: Job, prompt: list[int] | str) -> Prompt:
    """Return the prompt's tokens or characters, with each image's digest in its place."""
    items: list[object] = list(prompt)
    for media in reversed(job.media):
        items.insert(media.start, media.digest)
    return items

"""Makes API keys take turns on an engine that serves jobs in the order of their arrival, such as a remote one.

Once a job is in such an engine's own queue, nothing can overtake it. So the jobs that would only wait there are held
back here. If the engine's batch size is known, it gets that many. If not, a job's first output shows that it has
started, and each key may have about one batch of jobs in the engine that have not.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable

from tabby_core.api import ApiError, Chunk, Done, Engine, Output
from tabby_core.stepping.turns import TurnOrder

# A key may always have this many jobs in the engine's own queue, so that prompts are read in batches.
LEAST_UNSTARTED = 8


class WatchedOutput(Output):
    """An output that reports its first item and its last, on the event loop."""

    def __init__(self, caller: str) -> None:
        super().__init__()
        self.caller = caller  # the id of the request's API key, or empty without keys
        self.on_first: Callable[[], object] | None = None
        self.on_last: Callable[[], object] | None = None

    def put(self, item: Chunk | Done | ApiError) -> None:
        super().put(item)
        if self.on_first:
            self._loop.call_soon_threadsafe(self.on_first)
            self.on_first = None
        if type(item) is not Chunk and self.on_last and not self.cancelled:
            self._loop.call_soon_threadsafe(self.on_last)


class Ticket:
    """One job's place, first in the queue and then in the engine."""

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self.turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # done once it may be submitted


class EngineQueue:
    """The jobs that wait for one engine. It is used on the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._order = TurnOrder()
        self._waiting: dict[str, deque[Ticket]] = {}  # by caller
        self._inside: set[Ticket] = set()  # submitted to the engine
        self._unstarted: set[Ticket] = set()  # those inside that have given no output yet
        self._inside_by_caller: Counter[str] = Counter()
        self._unstarted_by_caller: Counter[str] = Counter()

    def join(self, caller: str) -> Ticket:
        """Return a ticket, whose `turn` may be done already. The caller must `leave` in any case."""
        ticket = Ticket(caller)
        self._waiting.setdefault(caller, deque()).append(ticket)
        self._advance()
        return ticket

    def note_start(self, ticket: Ticket) -> None:
        if ticket in self._unstarted:
            self._unstarted.remove(ticket)
            self._unstarted_by_caller[ticket.caller] -= 1
            self._advance()

    def leave(self, ticket: Ticket) -> None:
        """Give up a place. A second call does nothing."""
        if ticket in self._inside:
            self._inside.remove(ticket)
            self._inside_by_caller[ticket.caller] -= 1
            self.note_start(ticket)  # a job that ends without output must leave `_unstarted` too
            self._advance()
        elif ticket in self._waiting.get(ticket.caller, ()):
            self._stop_waiting(ticket)
            ticket.turn.cancel()

    def _stop_waiting(self, ticket: Ticket) -> None:
        self._waiting[ticket.caller].remove(ticket)
        if not self._waiting[ticket.caller]:
            del self._waiting[ticket.caller]

    def _advance(self) -> None:
        """Let in all jobs that may enter. The caller with the fewest inside, and then the longest wait, goes first."""
        while ready := [queue[0] for queue in self._waiting.values() if self._may_enter(queue[0])]:
            ticket = min(ready, key=lambda one: self._order.rank(one.caller, self._inside_by_caller[one.caller]))
            caller = ticket.caller
            self._stop_waiting(ticket)
            if not ticket.turn.cancelled():  # it is cancelled if its request has ended meanwhile
                self._order.note_start(caller)
                self._inside.add(ticket)
                self._unstarted.add(ticket)
                self._inside_by_caller[caller] += 1
                self._unstarted_by_caller[caller] += 1
                ticket.turn.set_result(None)

    def _may_enter(self, ticket: Ticket) -> bool:
        if self._engine.has_fixed_batch:
            return len(self._inside) < self._engine.max_batch_size
        running = len(self._inside) - len(self._unstarted)
        # Without keys there is nobody to take turns with.
        return not ticket.caller or self._unstarted_by_caller[ticket.caller] < max(LEAST_UNSTARTED, running)

"""Chooses the inputs of each forward pass from the requests that wait.

The requests take turns to lead a batch, so a small one waits for one pass of a huge one and not for all of it. The
leader gives its longest inputs, and the others fill the rest of the batch with inputs of about that length.
"""

from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

from tabby_backends.common.embedding.inputs import Input, Item, Pair
from tabby_backends.common.embedding.model import BatchLimits
from tabby_core.api import CountedList

# A request is tokenized in slices of about this size, so that tokenizing a huge one does not hold up the others.
CHARACTERS_PER_SLICE = 2**17
MOST_PADDING = 1 / 16  # as a share of a full batch


class ReadyInput(NamedTuple):
    """One input of a request, ready for a batch. These sort by their length."""

    length: int
    position: int  # in its request
    item: Item
    request: "Request"


class Request:
    """One call to embed or rank. The event loop makes it and may cancel `result`; the engine's thread does the rest."""

    def __init__(self, inputs: Sequence[Input], prompt_name: str = "") -> None:
        self.result: Future[CountedList[list[float]]] = Future()
        self.prompt_name = prompt_name
        self.ready: list[ReadyInput] = []  # tokenized and not yet run, with the shortest first
        self.runs_alone = False  # it was in a batch that failed, and may be the cause
        self._inputs = inputs
        self._unread = sorted(range(len(inputs)), key=lambda position: _size(inputs[position]))  # not yet tokenized
        self._rows: dict[int, list[float]] = {}
        self._tokens = 0
        self._truncated: list[int] = []

    def next_slice(self) -> dict[int, Input]:
        """Return the longest inputs that are not tokenized yet, by their positions."""
        chosen, size = {}, 0
        for position in reversed(self._unread):
            chosen[position] = self._inputs[position]
            size += _size(chosen[position])
            if size >= CHARACTERS_PER_SLICE:
                break
        return chosen

    def add_items(self, positions: Iterable[int], items: Sequence[Item]) -> None:
        """Take the items for what `next_slice` returned."""
        del self._unread[-len(items) :]
        pairs = zip(positions, items, strict=True)
        self.ready = sorted(ReadyInput(len(item.ids), position, item, self) for position, item in pairs)

    def put_back(self, ready: ReadyInput) -> None:
        insort(self.ready, ready)

    def add_row(self, ready: ReadyInput, row: list[float]) -> None:
        self._rows[ready.position] = row
        self._tokens += ready.length
        if ready.item.is_truncated:
            self._truncated.append(ready.position)
        if len(self._rows) == len(self._inputs):
            rows = (self._rows[position] for position in range(len(self._inputs)))
            with suppress(InvalidStateError):  # It was cancelled, or another of its inputs has failed.
                self.result.set_result(CountedList(rows, self._tokens, self._truncated))

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.result.set_exception(error)


def groups(requests: Sequence[Request]) -> list[list[Request]]:
    """Put the requests that may share a call to the model into one group, and each of the others into its own."""
    sharing = [request for request in requests if not request.runs_alone]
    return [[request] for request in requests if request.runs_alone] + ([sharing] if sharing else [])


def next_batch(requests: Sequence[Request], limits: BatchLimits) -> list[ReadyInput]:
    """Take the inputs of one pass out of the requests. The first request leads, and must have one ready."""
    leader, *others = requests
    batch = [leader.ready.pop()]
    width = tokens = batch[0].length
    followers = [] if leader.runs_alone else [other for other in others if not other.runs_alone]
    for request in (leader, *followers):
        while request.ready and len(batch) < limits.inputs:
            # This is the longest input that does not widen the batch, or else the one that widens it least.
            longest = width if limits.pads else limits.tokens - tokens
            index = max(0, bisect_right(request.ready, longest, key=lambda ready: ready.length) - 1)
            length = request.ready[index].length
            # This is the batch's size with that input. A model that `pads` makes every input as long as the longest.
            cost = (len(batch) + 1) * max(width, length) if limits.pads else tokens + length
            padding = cost - tokens - length
            if cost > limits.tokens or padding > MOST_PADDING * limits.tokens:
                break
            batch.append(request.ready.pop(index))
            width = max(width, length)
            tokens += length
    return batch


def _size(given: Input) -> int:
    return sum(map(len, given)) if isinstance(given, Pair) else len(given)

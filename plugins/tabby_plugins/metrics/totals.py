"""Keeps running totals of the finished requests of each model."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec import structs

from tabby_core.api import FinishedRequest

# The upper bounds of the histogram buckets, in seconds. They span a cached prompt on a GPU to a long answer on a CPU.
BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0, float("inf"))


@dataclass
class DurationHistogram:
    """A histogram of durations, and their sum."""

    counts: list[int] = field(default_factory=lambda: [0] * len(BOUNDS))  # one count for each bucket; not cumulative
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


@dataclass
class Totals:
    """The totals of one model's requests for one task. `counts` and `durations` go by the names of their metrics."""

    outcomes: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)  # by format and result
    durations: defaultdict[str, DurationHistogram] = field(default_factory=lambda: defaultdict(DurationHistogram))


class RequestTotals:
    """The totals of all models. Only the event loop uses them."""

    def __init__(self) -> None:
        self.by_task: defaultdict[tuple[str, str], Totals] = defaultdict(Totals)  # by model and task
        self.by_key: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # by model and key name

    def add(self, request: FinishedRequest) -> None:
        totals = self.by_task[request.model, request.task]
        tokens = structs.asdict(request.usage)
        if request.key_name:
            self.by_key[request.model, request.key_name].update(tokens, requests=1)
        totals.outcomes[request.outcome] += 1
        totals.counts.update(tokens, further_tries=request.tries - 1, masked_calls=request.masked_calls)
        totals.durations["request"].add(request.seconds)
        totals.durations["loading"].add(request.seconds_loading)
        totals.durations["waiting"].add(request.seconds_waiting)
        if request.seconds_to_first_token is not None:
            totals.durations["first_token"].add(request.seconds_to_first_token)
            totals.durations["reading"].add(request.seconds_to_first_token - request.seconds_waiting)
        if request.tool_format:
            totals.calls[request.tool_format, "parsed"] += request.calls
            totals.calls[request.tool_format, "malformed"] += request.malformed_calls

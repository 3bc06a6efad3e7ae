"""Keeps running totals of the finished requests of each model."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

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
class ModelTotals:
    """The totals of one model's generations."""

    outcomes: Counter[str] = field(default_factory=Counter)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    further_tries: int = 0
    masked_calls: int = 0
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)  # by format and result
    whole: DurationHistogram = field(default_factory=DurationHistogram)
    to_first_token: DurationHistogram = field(default_factory=DurationHistogram)
    loading: DurationHistogram = field(default_factory=DurationHistogram)
    waiting: DurationHistogram = field(default_factory=DurationHistogram)
    reading: DurationHistogram = field(default_factory=DurationHistogram)


@dataclass
class KeyTotals:
    """What the callers with one named key have used of one model."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass
class InputTotals:
    """The totals of one model's requests to embed or to rank, which generate nothing."""

    outcomes: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    whole: DurationHistogram = field(default_factory=DurationHistogram)


class RequestTotals:
    """The totals of all models. `tabby_routes` makes one, and only the event loop uses it."""

    def __init__(self) -> None:
        self.by_model: defaultdict[str, ModelTotals] = defaultdict(ModelTotals)
        self.by_task: defaultdict[tuple[str, str], InputTotals] = defaultdict(InputTotals)  # by model and task
        self.by_key: defaultdict[tuple[str, str], KeyTotals] = defaultdict(KeyTotals)  # by model and key name

    def add(self, request: FinishedRequest) -> None:
        if request.key_name:
            of_key = self.by_key[request.model, request.key_name]
            of_key.requests += 1
            of_key.prompt_tokens += request.usage.prompt_tokens
            of_key.completion_tokens += request.usage.completion_tokens
        if request.task == "generate":
            self._add_generation(request)
        else:
            of_task = self.by_task[request.model, request.task]
            of_task.outcomes[request.outcome] += 1
            of_task.tokens += request.usage.prompt_tokens
            of_task.whole.add(request.seconds)

    def _add_generation(self, request: FinishedRequest) -> None:
        totals, usage = self.by_model[request.model], request.usage
        totals.outcomes[request.outcome] += 1
        totals.prompt_tokens += usage.prompt_tokens
        totals.cached_tokens += usage.cached_tokens
        totals.completion_tokens += usage.completion_tokens
        totals.reasoning_tokens += usage.reasoning_tokens
        totals.drafted_tokens += usage.drafted_tokens
        totals.accepted_tokens += usage.accepted_tokens
        totals.further_tries += request.tries - 1
        totals.masked_calls += request.masked_calls
        totals.whole.add(request.seconds)
        totals.loading.add(request.seconds_loading)
        totals.waiting.add(request.seconds_waiting)
        if request.seconds_to_first_token is not None:
            totals.to_first_token.add(request.seconds_to_first_token)
            totals.reading.add(request.seconds_to_first_token - request.seconds_waiting)
        if request.tool_format:
            totals.calls[request.tool_format, "parsed"] += request.calls
            totals.calls[request.tool_format, "malformed"] += request.malformed_calls

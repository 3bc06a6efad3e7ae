"""Converts the request totals and the list of loaded models to Prometheus metrics."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import get_args

from prometheus_client import REGISTRY, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tabby_core.api import ModelInfo, Response, Task
from tabby_plugins.metrics.totals import BOUNDS, DurationHistogram, RequestTotals, Totals

_OUTCOMES = ("stop", "length", "tool_calls", "cancelled", "error")
_COUNTS = {
    "prompt_tokens": "Tokens in prompts, cached ones included.",
    "cached_tokens": "Tokens in prompts that were found in the cache.",
    "completion_tokens": "Tokens generated, reasoning included.",
    "reasoning_tokens": "Tokens of reasoning generated.",
    "drafted_tokens": "Tokens that speculative decoding drafted and the model verified.",
    "accepted_tokens": "Drafted tokens that were right.",
    "further_tries": "Times that a reply was written again, because a call in it was wrong.",
    "masked_calls": "Tool calls in which the schema's mask chose a value.",
}
_DURATIONS = {
    "request": "From queueing to the end.",
    "first_token": "From queueing to a token.",
    "loading": "Waiting for the model to load, before queueing.",
    "waiting": "From queueing to the start of work.",
    "reading": "From the start of work to a token, which is the reading of the prompt.",
}
_OF_KEYS = {
    "requests": "Generations, embeddings and rankings that a named key asked for.",
    "prompt_tokens": "Tokens in the prompts and inputs of a named key.",
    "completion_tokens": "Tokens generated for a named key.",
}


class MetricsCollector(Collector):
    """The metrics for one scrape."""

    def __init__(self, request_totals: RequestTotals, loaded: Sequence[ModelInfo], only_key: str = "") -> None:
        """With `only_key`, it has just that key's counters. A total would give away the others' by subtraction."""
        self._only_key = only_key
        self._loaded = loaded
        # Every loaded model gets series that start at zero, so that Prometheus's `rate` sees its first request.
        tasks = ((model.name, task) for model in loaded for task in get_args(Task) if task in model.capabilities)
        by_task = {labels: Totals() for labels in tasks} | request_totals.by_task
        self._generations = {model: totals for (model, task), totals in by_task.items() if task == "generate"}
        self._embeddings = {(model, task): totals for (model, task), totals in by_task.items() if task != "generate"}
        self._by_key = request_totals.by_key

    def response(self, accept: str) -> Response:
        encode, media_type = choose_encoder(accept)
        return Response(encode(self), media_type=media_type)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_keys()
        if self._only_key:
            return
        yield from self._of_generations()
        yield from self._of_embeddings()
        yield from self._gauges()
        yield from self._of_processes()
        yield from REGISTRY.collect()  # the server's own process, and the metrics that other plugins have made

    def _of_generations(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("tabby_requests", "Generations that ended.", labels=["model", "outcome"])
        calls = CounterMetricFamily("tabby_tool_calls", "Tool calls written.", labels=["model", "format", "result"])
        for model, totals in self._generations.items():
            for outcome in _OUTCOMES:
                requests.add_metric([model, outcome], totals.outcomes[outcome])
            for (format_, result), count in totals.calls.items():
                calls.add_metric([model, format_, result], count)
        yield from (requests, calls)
        for name, meaning in _COUNTS.items():
            family = CounterMetricFamily(f"tabby_{name}", meaning, labels=["model"])
            for model, totals in self._generations.items():
                family.add_metric([model], totals.counts[name])
            yield family
        for name, meaning in _DURATIONS.items():
            seconds = HistogramMetricFamily(f"tabby_{name}_seconds", meaning, labels=["model"])
            for model, totals in self._generations.items():
                _add_histogram(seconds, [model], totals.durations[name])
            yield seconds

    def _of_embeddings(self) -> Iterator[Metric]:
        labels = ["model", "task"]
        requests = CounterMetricFamily(
            "tabby_embedding_requests", "Embeddings and rankings that ended.", labels=[*labels, "outcome"]
        )
        tokens = CounterMetricFamily("tabby_embedding_tokens", "Tokens that were embedded or ranked.", labels=labels)
        seconds = HistogramMetricFamily("tabby_embedding_seconds", "From queueing to the end.", labels=labels)
        for values, totals in self._embeddings.items():
            for outcome in ("stop", "cancelled", "error"):
                requests.add_metric([*values, outcome], totals.outcomes[outcome])
            tokens.add_metric(values, totals.counts["prompt_tokens"])
            _add_histogram(seconds, values, totals.durations["request"])
        yield from (requests, tokens, seconds)

    def _of_keys(self) -> Iterator[Metric]:
        for name, meaning in _OF_KEYS.items():
            family = CounterMetricFamily(f"tabby_key_{name}", meaning, labels=["model", "key"])
            for (model, key), totals in self._by_key.items():
                if self._only_key in ("", key):
                    family.add_metric([model, key], totals[name])
            yield family

    def _gauges(self) -> Iterator[Metric]:
        running = GaugeMetricFamily("tabby_requests_running", "Generations in the batch.", labels=["model"])
        waiting = GaugeMetricFamily("tabby_requests_waiting", "Generations in the queue.", labels=["model"])
        loaded = GaugeMetricFamily("tabby_model_loaded", "1 for a loaded model.", labels=["model", "backend", "format"])
        for model in self._loaded:
            running.add_metric([model.name], model.running)
            waiting.add_metric([model.name], model.waiting)
            loaded.add_metric([model.name, model.backend, model.tool_format or ""], 1)
        yield from (running, waiting, loaded)

    def _of_processes(self) -> Iterator[Metric]:
        """Give the figures of the models' child processes, which the server's own `process_*` metrics leave out."""
        memory = GaugeMetricFamily("tabby_model_memory_bytes", "RAM that a model's process takes.", labels=["model"])
        cpu = CounterMetricFamily("tabby_model_cpu_seconds", "Processor time of a model's process.", labels=["model"])
        for model in self._loaded:
            if model.process_id:
                # The collector takes a function that returns the id, and each of these metrics has one sample.
                collector = ProcessCollector(pid=partial(int, model.process_id), registry=None)
                for metric in collector.collect():
                    if metric.name == "process_resident_memory_bytes":
                        memory.add_metric([model.name], metric.samples[0].value)
                    elif metric.name == "process_cpu_seconds":
                        cpu.add_metric([model.name], metric.samples[0].value)
        yield from (memory, cpu)


def _add_histogram(family: HistogramMetricFamily, labels: Sequence[str], durations: DurationHistogram) -> None:
    buckets = list(zip(map(floatToGoString, BOUNDS), accumulate(durations.counts), strict=True))
    family.add_metric(labels, buckets, durations.seconds)

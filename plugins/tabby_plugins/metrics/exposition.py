"""Converts the request totals and the list of loaded models to Prometheus metrics."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tabby_core.api import ModelInfo, Response
from tabby_plugins.metrics.totals import BOUNDS, ModelTotals, RequestTotals

_OUTCOMES = ("stop", "length", "tool_calls", "cancelled", "error")
_TOKENS = {
    "prompt_tokens": "Tokens in prompts, cached ones included.",
    "cached_tokens": "Tokens in prompts that were found in the cache.",
    "completion_tokens": "Tokens generated, reasoning included.",
    "reasoning_tokens": "Tokens of reasoning generated.",
    "drafted_tokens": "Tokens that speculative decoding drafted and the model verified.",
    "accepted_tokens": "Drafted tokens that were right.",
}


class MetricsCollector(Collector):
    """The metrics for one scrape. The route's handler makes it, and encodes it on the event loop."""

    def __init__(self, request_totals: RequestTotals, loaded: Sequence[ModelInfo]) -> None:
        self._loaded = loaded
        # Every loaded model gets series that start at zero, so that Prometheus's `rate` sees its first request.
        self._totals = {model.name: ModelTotals() for model in loaded} | request_totals.by_model

    def response(self, accept: str) -> Response:
        encode, media_type = choose_encoder(accept)
        return Response(encode(self), media_type=media_type)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield from self._histograms()
        yield from self._gauges()
        yield from PROCESS_COLLECTOR.collect()

    def _counters(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("tabby_requests", "Generations that ended.", labels=["model", "outcome"])
        calls = CounterMetricFamily("tabby_tool_calls", "Tool calls written.", labels=["model", "format", "result"])
        for model, totals in self._totals.items():
            for outcome in _OUTCOMES:
                requests.add_metric([model, outcome], totals.outcomes[outcome])
            for (format_, result), count in totals.calls.items():
                calls.add_metric([model, format_, result], count)
        yield from (requests, calls)
        for name, meaning in _TOKENS.items():
            tokens = CounterMetricFamily(f"tabby_{name}", meaning, labels=["model"])
            for model, totals in self._totals.items():
                tokens.add_metric([model], getattr(totals, name))
            yield tokens

    def _histograms(self) -> Iterator[Metric]:
        whole = HistogramMetricFamily("tabby_request_seconds", "From queueing to the end.", labels=["model"])
        first = HistogramMetricFamily("tabby_first_token_seconds", "From queueing to a token.", labels=["model"])
        for model, totals in self._totals.items():
            for family, durations in ((whole, totals.whole), (first, totals.to_first_token)):
                buckets = list(zip(map(floatToGoString, BOUNDS), accumulate(durations.counts), strict=True))
                family.add_metric([model], buckets, durations.seconds)
        yield from (whole, first)

    def _gauges(self) -> Iterator[Metric]:
        running = GaugeMetricFamily("tabby_requests_running", "Generations in the batch.", labels=["model"])
        waiting = GaugeMetricFamily("tabby_requests_waiting", "Generations in the queue.", labels=["model"])
        loaded = GaugeMetricFamily("tabby_model_loaded", "1 for a loaded model.", labels=["model", "backend", "format"])
        for model in self._loaded:
            running.add_metric([model.name], model.running)
            waiting.add_metric([model.name], model.waiting)
            loaded.add_metric([model.name, model.backend, model.tool_format or ""], 1)
        yield from (running, waiting, loaded)

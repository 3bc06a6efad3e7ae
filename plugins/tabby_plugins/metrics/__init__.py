"""Serves `GET /metrics`. Requests are counted in plain numbers, so only a scrape imports prometheus_client."""

from importlib import import_module

from tabby_core.api import ApiError, HttpRequest, Response, Route, Services, hookimpl, run_in_worker
from tabby_plugins.metrics.totals import RequestTotals


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    request_totals = RequestTotals()
    services.subscribe(request_totals.add)

    async def scrape(request: HttpRequest) -> Response:
        try:
            await run_in_worker(import_module, "prometheus_client")  # the import is too slow for the event loop
        except ImportError:
            message = "prometheus_client is not installed: pip install 'tabby-core[metrics]'"
            raise ApiError(message, status=501, code="missing_extra") from None
        from tabby_plugins.metrics.exposition import MetricsCollector

        # A user with a named key sees only that key's counters. An empty name shows everything.
        only_key = request.key_name if request.access != "admin" else ""
        collector = MetricsCollector(request_totals, services.models.loaded(), only_key)
        return collector.response(request.headers.get("accept", ""))

    return [Route("GET", "/metrics", scrape, "user")]

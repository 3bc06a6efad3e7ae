"""Serves `GET /metrics` for Prometheus.

Requests are counted in plain Python numbers, so prometheus_client need not be imported until the first scrape.
"""

import asyncio
from importlib import import_module

from tabby_core.api import ApiError, HttpRequest, Response, Route, Services, hookimpl
from tabby_plugins.metrics.tally import Tally


@hookimpl
def tabby_routes(services: Services) -> list[Route]:
    tally = Tally()
    services.subscribe(tally.add)

    async def scrape(request: HttpRequest) -> Response:
        try:
            # The import is too slow for the event loop, so it runs on a worker thread.
            await asyncio.to_thread(import_module, "prometheus_client")
        except ImportError:
            message = "prometheus_client is not installed: pip install 'tabby-core[metrics]'"
            raise ApiError(message, status=501, code="missing_extra") from None
        from tabby_plugins.metrics.exposition import Snapshot

        return Snapshot(tally, services.models.loaded()).response(request.headers.get("accept", ""))

    return [Route("GET", "/metrics", scrape, "user")]

"""Reads the config and the keys again while the server runs. SIGHUP asks for that."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from tabby_core.api import SetupError
from tabby_core.http.app import App
from tabby_core.runtime.logs import configure_log
from tabby_core.runtime.threads import run_in_worker
from tabby_core.services.server import ServerServices

logger = logging.getLogger(__name__)


class Reloader:
    """Applies a new config whole, or not at all if it has a mistake. It runs on the event loop."""

    def __init__(self, services: ServerServices, app: App) -> None:
        self._config = services.config
        self._registry = services.registry
        self._app = app
        self._config_is_due = asyncio.Event()
        self._models_are_due = asyncio.Event()

    def request(self) -> None:
        """Ask for a reload. One that is asked for before `run` has begun happens then."""
        self._config_is_due.set()

    async def run(self) -> None:
        """The models follow in a task of their own, as one may wait for a long request and the next reload must not."""
        await asyncio.gather(
            _each_time(self._config_is_due, self._reload_config, "The config stays as it was"),
            _each_time(self._models_are_due, self._registry.follow_config, "The models stay as they were"),
        )

    async def _reload_config(self) -> None:
        config = self._config
        self._app.access_check.reread_keys()
        new = await run_in_worker(config.reread)
        await self._registry.find_changes(new)  # a mistake in a model's keys refuses the whole file
        if not new.network.disable_auth:
            self._app.access_check.require_keys()
        old_origins = config.network.allowed_origins
        old_render_seconds = config.limits.max_render_seconds
        unapplied = config.adopt(new)
        configure_log(config.logging)
        if config.network.allowed_origins != old_origins:  # the app's CORS settings are fixed when it is built
            self._app.build()
        logger.info("Reloaded the config", extra={"event": "reloaded"})
        if unapplied:
            logger.warning("These changes need a restart, and have no effect until then: %s", ", ".join(unapplied))
        if config.limits.max_render_seconds != old_render_seconds:
            logger.warning("The new limits.max_render_seconds applies to each model from its next load")
        self._models_are_due.set()


async def _each_time(due: asyncio.Event, step: Callable[[], Awaitable[None]], on_failure: str) -> None:
    while True:
        await due.wait()
        due.clear()
        try:
            await step()
        except SetupError as error:
            logger.error("%s: %s", on_failure, error)
        except Exception:
            logger.exception("The reload failed")

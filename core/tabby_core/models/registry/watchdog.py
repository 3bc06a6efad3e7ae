"""Unloads idle models, fails the requests of an engine that hangs, and sees when that engine is back."""

import asyncio
import time
from contextlib import suppress

from tabby_core.config.layers import Configuration
from tabby_core.models.model import Model
from tabby_core.models.registry.loaded_models import LoadedModels

_SECONDS_BETWEEN_CHECKS = 0.25
_SECONDS_BETWEEN_PROBES = 1


async def watch_models(loaded: LoadedModels, config: Configuration) -> None:
    while True:
        await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        _check_engines(loaded, config.limits.max_engine_silence_seconds)
        _unload_idle(loaded)
        if not any(handle.users for handle in loaded.handles.values()):  # a collection would hold up every stream
            loaded.collect_garbage()


def _check_engines(loaded: LoadedModels, silence: float) -> None:
    """Fail the jobs of an engine that gave nothing for `silence` seconds, and probe it until it answers again."""
    for model in loaded.in_memory():
        if model.open_jobs.fail_if_silent(silence):
            asyncio.get_running_loop().call_soon(model.engine.recover)  # the loop logs it if that raises
    for handle in loaded.handles.values():
        if handle.model and handle.model.open_jobs.stalled and (handle.probe is None or handle.probe.done()):
            handle.probe = asyncio.create_task(_probe(handle.model, silence))


def _unload_idle(loaded: LoadedModels) -> None:
    for handle in list(loaded.handles.values()):
        idle_limit = handle.model and handle.model.settings.idle_unload_seconds
        if idle_limit and not handle.users and time.monotonic() - handle.last_used > idle_limit:
            loaded.retire(handle, may_return=True)


async def _probe(model: Model, seconds: float) -> None:
    await asyncio.sleep(_SECONDS_BETWEEN_PROBES)
    with suppress(TimeoutError):
        await asyncio.wait_for(model.probe(), seconds)

"""Holds each request to the limits of its key: the models that it may use, and how many requests it may have at once.

Every service reaches a model through `ModelRegistry`, so the limits are checked there, before anything is loaded.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tabby_core.api import ApiError, ModelInfo, Task
from tabby_core.config.layers import Configuration
from tabby_core.models.model import Model
from tabby_core.models.names import match_name
from tabby_core.models.registry.handle import ModelHandle
from tabby_core.models.registry.registry import ModelRegistry
from tabby_core.runtime.request_context import KeyLimits, RequestContext, open_request


class LimitedRegistry(ModelRegistry):
    """A registry that follows the limits of the present request's key, and notes how long it waits for a load."""

    def __init__(self, config: Configuration) -> None:
        super().__init__(config)
        self._requests: dict[str, set[RequestContext]] = {}  # by the id of each key that has a limit

    def may_use(self, model: str) -> bool:
        allowed = _limits().models
        return allowed is None or model in map(self.router.match, allowed)

    def find(self, name: str) -> Model:
        model = super().find(name)
        if not name and not self.may_use(model.name):  # the empty name means the first of the key's own models
            model = next((other for other in self.router.loaded() if self.may_use(other.name)), model)
        self._require_allowed(model.name)
        return model

    async def describe(self, name: str, task: Task | None = None) -> ModelInfo:
        return await super().describe(await self._allowed_name(name, task), task)

    async def describe_all(self) -> list[ModelInfo]:
        return [model for model in await super().describe_all() if self.may_use(model.name)]

    @asynccontextmanager
    async def using(self, name: str, task: Task | None = None) -> AsyncIterator[tuple[Model, ModelHandle]]:
        name = await self._allowed_name(name, task)
        context = open_request()
        if context:
            self._count(context)
        asked_at = time.monotonic()
        async with super().using(name, task) as (model, handle):
            if context:
                context.seconds_loading += time.monotonic() - asked_at
            yield model, handle

    def available(self, task: Task = "generate") -> list[str]:
        """Return the names that an admin may load with this key. Unlike `may_use`, this counts unreachable models."""
        names, allowed = self.router.available(task), _limits().models
        if allowed is None:
            return names
        own = {match_name(name, names, self.router.aliases()) for name in allowed}
        return [name for name in names if name in own]

    def require_loadable(self, name: str, task: Task) -> None:
        if _limits().models is None:
            return
        match = match_name(name, self.router.available(task), self.router.aliases())
        if match not in self.available(task):
            raise _not_allowed(match or name)

    async def _allowed_name(self, name: str, task: Task | None) -> str:
        """Return the name to ask for. For a key with a list of models, the empty name means the first of those."""
        if _limits().models is None:
            return name
        if not name:
            for model in await self.describe_all():
                if (task or "generate") in model.capabilities:
                    return model.name
        reached = await self.router.resolve(name, task)
        self._require_allowed(reached)
        return reached

    def _require_allowed(self, model: str) -> None:
        if not self.may_use(model):
            raise _not_allowed(model)

    def _count(self, context: RequestContext) -> None:
        """Count an HTTP request from its first use of a model until its response has ended."""
        limit = context.key_limits.max_requests or self._config.limits.max_requests_per_key
        if limit is None or not context.key_id:
            return
        open_requests = {request for request in self._requests.get(context.key_id, ()) if request.is_open}
        self._requests[context.key_id] = open_requests
        if context not in open_requests and len(open_requests) >= limit:
            origin = "its max_requests" if context.key_limits.max_requests else "limits.max_requests_per_key"
            message = f"this key may have {limit} requests at once ({origin}): wait for one to end"
            raise ApiError(message, status=429, code="too_many_requests")
        open_requests.add(context)


def _not_allowed(model: str) -> ApiError:
    message = f"this key may not use {model!r:.100}; its models are: {', '.join(_limits().models or ()) or 'none'}"
    return ApiError(message, status=403, code="model_not_allowed", param="model")


def _limits() -> KeyLimits:
    context = open_request()
    return context.key_limits if context else KeyLimits()

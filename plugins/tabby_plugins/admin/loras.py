"""Routes that list, load and unload a model's LoRA adapters."""

import asyncio
import time
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, Route, Services
from tabby_plugins.admin.templates_and_presets import ModelChoice, model_of


class WantedLora(Struct):
    """One item of a request's `loras`."""

    name: str
    scaling: Annotated[float, Meta(ge=-1e6, le=1e6)] | None = None


class LoraLoadRequest(ModelChoice, kw_only=True):
    """The body of `POST /v1/lora/load`."""

    loras: list[WantedLora]


class LoraRoutes:
    """The handlers for LoRA adapters. `tabby_routes` makes one, and it runs on the event loop."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._created = int(time.time())
        self._changing = asyncio.Lock()  # a change builds on the adapters that the one before it left

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/lora", self.current, "user"),
            Route("GET", "/v1/loras", self.listing, "user"),
            Route("GET", "/v1/lora/list", self.listing, "user"),
            Route("POST", "/v1/lora/load", self.load, "admin", LoraLoadRequest),
            Route("POST", "/v1/lora/unload", self.unload, "admin", ModelChoice),
        ]

    async def current(self, request: HttpRequest) -> JsonObject:
        """List the adapters that the model uses now."""
        # Front ends fetch this list when they connect, and give up on an error.
        has_model = bool(self._services.models.served())
        return self._list_of(await self._adapters(model_of(request)) if has_model else {})

    async def listing(self, request: HttpRequest) -> JsonObject:
        """List the adapters that the model could load. Only an admin may see those; others get the ones in use."""
        if request.access != "admin":
            return await self.current(request)
        return self._list_of(dict.fromkeys(self._services.models.adapters(model_of(request))))

    async def load(self, request: HttpRequest) -> JsonObject:
        """Add adapters to those that the model has. As in TabbyAPI, one that is not found does not stop the others."""
        body: LoraLoadRequest = request.body
        if not body.loras:
            raise ApiError("loras must name at least one adapter from /v1/lora/list", param="loras")
        model = await self._services.models.get(model_of(request))
        available = self._services.models.adapters(model.name)
        scalings = {}
        missing = []
        for lora in body.loras:
            if lora.name in available:
                scalings[lora.name] = 1.0 if lora.scaling is None else lora.scaling
            else:
                missing.append(lora.name)
        if scalings:
            async with self._changing:
                in_use = await self._adapters(model.name)
                await self._services.models.switch_adapters(in_use | scalings, model.name)
        return {"success": list(scalings), "failure": missing}

    async def unload(self, request: HttpRequest) -> None:
        async with self._changing:
            await self._services.models.switch_adapters({}, model_of(request))

    async def _adapters(self, name: str) -> dict[str, float]:
        return {adapter.name: adapter.scaling for adapter in (await self._services.models.describe(name)).adapters}

    def _list_of(self, scalings: Mapping[str, float | None]) -> JsonObject:
        card = {"object": "lora", "created": self._created, "owned_by": "tabby-core"}
        return {"object": "list", "data": [{"id": name, **card, "scaling": scalings[name]} for name in scalings]}

"""Routes that list, load and unload a model's LoRA adapters."""

import asyncio
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, ModelInfo, Models
from tabby_plugins.admin.model_choice import ModelChoice, described, model_of
from tabby_plugins.common.listings import card_of, list_of


class WantedLora(Struct):
    """One item of a request's `loras`."""

    name: str
    scaling: Annotated[float, Meta(ge=-1e6, le=1e6)] | None = None


class LoraLoadRequest(ModelChoice, kw_only=True):
    """The body of `POST /v1/lora/load`."""

    loras: list[WantedLora]


async def current(models: Models, request: HttpRequest) -> JsonObject:
    model = await described(models, request)
    return _list_of(_scalings(model) if model else {})


async def listing(models: Models, request: HttpRequest) -> JsonObject:
    """List the adapters that the model could load. Only an admin may see those; others get the ones in use."""
    if request.access != "admin":
        return await current(models, request)
    name = model_of(request)
    if not name and (first := await described(models, request)):  # the first model need not be in memory
        name = first.name
    return _list_of(dict.fromkeys(models.adapters(name)))


async def load(models: Models, lock: asyncio.Lock, request: HttpRequest) -> JsonObject:
    """Add adapters to those that the model has. As in TabbyAPI, one that is not found does not stop the others."""
    body: LoraLoadRequest = request.body
    if not body.loras:
        raise ApiError("loras must name at least one adapter from /v1/lora/list", param="loras")
    model = await models.get(model_of(request))
    available = models.adapters(model.name)
    found = {lora.name: 1.0 if lora.scaling is None else lora.scaling for lora in body.loras if lora.name in available}
    if found:
        async with lock:
            await models.switch_adapters(_scalings(await models.describe(model.name)) | found, model.name)
    return {"success": list(found), "failure": [lora.name for lora in body.loras if lora.name not in found]}


async def unload(models: Models, lock: asyncio.Lock, request: HttpRequest) -> None:
    async with lock:
        await models.switch_adapters({}, model_of(request))


def _scalings(model: ModelInfo) -> dict[str, float]:
    return {adapter.name: adapter.scaling for adapter in model.adapters}


def _list_of(scalings: Mapping[str, float | None]) -> JsonObject:
    return list_of(card_of(name, "lora") | {"scaling": scaling} for name, scaling in scalings.items())

"""Serves the routes that list, show and manage models. Apps poll them, so none loads a model or keeps one loaded."""

from typing import Literal

from msgspec import Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, Services, run_in_worker
from tabby_plugins.common.fields import required
from tabby_plugins.ollama.cards import ModelCard
from tabby_plugins.ollama.wire import single_reply

# This is the release of Ollama whose API the routes follow. Apps refuse a server whose number is too low.
API_VERSION = "0.13.0"

_ADD_A_MODEL = "add the model under `models:` in the server's config.yml, and send the server SIGHUP or restart it"
UNSUPPORTED: tuple[tuple[Literal["POST", "DELETE"], str, str], ...] = (
    ("POST", "create", f"this server does not create models: {_ADD_A_MODEL}"),
    ("POST", "blobs/{digest}", f"this server takes no uploads: {_ADD_A_MODEL}"),
    ("POST", "copy", "this server does not copy models: give the model an `alias` in the server's config.yml"),
    ("POST", "push", "this server does not publish models: upload the model's files yourself"),
    ("DELETE", "delete", "this server does not delete models: remove the model from the server's config.yml"),
)


class ModelRequest(Struct):
    """The body of `POST /api/show` and of `POST /api/pull`."""

    model: str | None = None
    name: str | None = None  # the older name of `model`
    stream: bool | None = None

    def model_name(self) -> str:
        return required(self.model or self.name or None, "model")


async def version(_services: Services, _http: HttpRequest) -> JsonObject:
    return {"version": API_VERSION}


async def tags(services: Services, _http: HttpRequest) -> JsonObject:
    models = await services.models.describe_all()
    return {"models": await run_in_worker(lambda: [ModelCard(model).for_tags() for model in models])}


async def running(services: Services, _http: HttpRequest) -> JsonObject:
    models = [model for model in await services.models.describe_all() if model.loaded]
    return {"models": await run_in_worker(lambda: [ModelCard(model).for_ps() for model in models])}


async def show(services: Services, http: HttpRequest) -> JsonObject:
    body: ModelRequest = http.body
    model = await services.models.describe(body.model_name())
    return await run_in_worker(lambda: ModelCard(model).for_show())


async def pull(services: Services, http: HttpRequest) -> object:
    """Succeed for a model that is already served. Many apps pull their model each time they start."""
    body: ModelRequest = http.body
    name = body.model_name()
    if services.models.resolve(name) is None:
        served = ", ".join(services.models.served()) or "none"
        reason = f"there is no model {name!r:.100}, and this server does not pull from Ollama's library"
        advice = f"Choose one of its models ({served}), or {_ADD_A_MODEL}"
        raise ApiError(f"{reason}. {advice}", status=404, code="model_not_found", param="model")
    return single_reply({"status": "success"}, body.stream)


async def refuse(reason: str, _services: Services, _http: HttpRequest) -> None:
    raise ApiError(reason, code="not_supported")

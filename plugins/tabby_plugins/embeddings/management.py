"""TabbyAPI's routes under /v1/model/embedding, which show, load and unload the embedding model."""

from msgspec import Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, ModelInfo, Route, Services, missing_field, run_in_worker
from tabby_plugins.common.listings import card_of, list_of

_PATH = "/v1/model/embedding"


class LoadRequest(Struct):
    """The body of a request to load. Older clients send `name`."""

    embedding_model_name: str | None = None
    name: str | None = None
    embeddings_device: str | None = None


class ManagementRoutes:
    """The routes' handlers, which remember the model that they loaded last."""

    def __init__(self, services: Services) -> None:
        self._models = services.models
        self._last_loaded = ""

    def routes(self) -> list[Route]:
        return [
            Route("GET", _PATH, self._show, "user"),
            Route("GET", f"{_PATH}/list", self._list, "user"),
            Route("POST", f"{_PATH}/load", self._load, "admin", LoadRequest),
            Route("POST", f"{_PATH}/unload", self._unload, "admin"),
        ]

    async def _show(self, request: HttpRequest) -> JsonObject:
        return card_of(self._current().name)

    async def _list(self, request: HttpRequest) -> JsonObject:
        if request.access == "admin":
            names = await run_in_worker(self._models.available, "embed")
        else:
            names = [model.name for model in self._loaded()]
        return list_of(map(card_of, names))

    async def _load(self, request: HttpRequest) -> JsonObject:
        body: LoadRequest = request.body
        if not (name := body.embedding_model_name or body.name):
            raise missing_field("embedding_model_name")
        self._last_loaded = (await self._models.load_embedding_model(name, body.embeddings_device)).name
        return {"model_type": "embedding_model", "module": 1, "modules": 1, "status": "finished"}

    async def _unload(self, request: HttpRequest) -> None:
        await self._models.unload(self._current().name)

    def _loaded(self) -> list[ModelInfo]:
        return [model for model in self._models.loaded() if model.capabilities & {"embed", "rank"}]

    def _current(self) -> ModelInfo:
        """Return the model that these routes loaded, or else the first that embeds and does not generate."""
        if not (loaded := self._loaded()):
            raise ApiError("no embedding model is loaded", status=503, code="no_model_loaded")

        def preference(model: ModelInfo) -> tuple[bool, ...]:
            return model.name == self._last_loaded, "generate" not in model.capabilities, "embed" in model.capabilities

        return max(loaded, key=preference)

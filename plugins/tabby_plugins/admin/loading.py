"""Routes that load and unload a model. A load streams its progress as server-sent events."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator

from tabby_core.api import ApiError, EventStream, HttpRequest, JsonObject, ModelInfo, Models, sse
from tabby_plugins.admin.model_choice import ModelChoice, model_of

logger = logging.getLogger(__name__)

# How long a load may be silent before its stream starts. A load that fails sooner gets an HTTP error status. A slower
# one needs the stream, whose keep-alive comments hold the connection open.
_SECONDS_BEFORE_STREAMING = 5
_DRAFT_KEYS = ("draft_model", "draft")

# What a load reports: (steps done, steps in all) while it runs, and at the end either the request's keys that had no
# effect, or the exception.
Step = tuple[int, int] | list[str] | Exception

_loads: set[asyncio.Task[None]] = set()  # a load continues even if its client disconnects


class UnloadRequest(ModelChoice, kw_only=True):
    """The body of `POST /v1/model/unload`. `model_name` names the model, as `model` does."""

    model_name: str | None = None


async def load(models: Models, request: HttpRequest) -> EventStream:
    """Start a load, and stream its progress once it has reported a first step or a few seconds have passed."""
    name = request.body.get("model_name") or request.body.get("name")
    if not isinstance(name, str):
        raise ApiError("model_name must be one of the names in /v1/model/list", param="model_name")
    steps: asyncio.Queue[Step] = asyncio.Queue()
    task = asyncio.create_task(_load(models, name, _settings_in(request.body), steps))
    _loads.add(task)
    task.add_done_callback(_loads.discard)
    first: Step = (0, 1)  # no progress yet, for which no event is sent
    with contextlib.suppress(TimeoutError):
        first = await asyncio.wait_for(steps.get(), _SECONDS_BEFORE_STREAMING)
    if isinstance(first, Exception):
        raise first
    return EventStream(_events(first, steps))


async def unload(models: Models, request: HttpRequest) -> None:
    body: UnloadRequest = request.body
    await models.unload(body.model_name or model_of(request))


async def _load(models: Models, name: str, settings: JsonObject, steps: asyncio.Queue[Step]) -> None:
    loop = asyncio.get_running_loop()

    def report_from_worker(done: int, total: int) -> None:
        loop.call_soon_threadsafe(steps.put_nowait, (done, total))

    try:
        model = await models.load(name, settings, report_from_worker)
    except Exception as error:
        steps.put_nowait(error)
        return
    if ignored := _without_effect(settings, model):
        logger.warning("%s was loaded without these keys of the request: %.500r", model.name, ignored)
    steps.put_nowait(ignored)


async def _events(step: Step, steps: asyncio.Queue[Step]) -> AsyncGenerator[bytes, None]:
    """Yield TabbyAPI's progress events, from `step` on. In those events, a step of a load is a "module"."""
    total = 1
    while isinstance(step, tuple):
        done, total = step
        if done:  # step 0 is not sent, because TabbyAPI's clients open their progress bar at step 1
            yield sse({"model_type": "model", "module": done, "modules": total, "status": "processing"})
        step = await steps.get()
    if isinstance(step, Exception):
        raise step
    yield sse({"model_type": "model", "module": total, "modules": total, "status": "finished", "ignored": step})


def _settings_in(body: JsonObject) -> JsonObject:
    """Return the settings in TabbyAPI's nested request body as the flat keys of a model's config."""
    settings = {key: value for key, value in body.items() if key not in ("model_name", "name", *_DRAFT_KEYS)}
    for key in _DRAFT_KEYS:
        draft = body.get(key) or {}
        if not isinstance(draft, dict):
            raise ApiError(f"{key} must be an object", param=key)
        settings |= draft
    # A blank tool_format turns tool calls off. It is spelled out, because other blank values are dropped below.
    if settings.get("tool_format") == "":
        settings["tool_format"] = "none"
    return {key: value for key, value in settings.items() if value not in (None, "", [], {})}


def _without_effect(settings: JsonObject, model: ModelInfo) -> list[str]:
    """Return the keys that the load ignored. False and zero do not count, as front ends send every key they know."""
    # A `backend` had its effect if the model runs on it, even if the model's settings do not list it.
    applied = {*model.settings, "backend"} if settings.get("backend") == model.backend else model.settings
    return [key for key, value in settings.items() if value and key not in applied]

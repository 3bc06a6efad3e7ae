"""Serves /api/embed, and the older /api/embeddings."""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tabby_core.api import ContextOverflowError, HttpRequest, JsonObject, ModelInfo, Response, Services
from tabby_plugins.ollama.wire import answering_name, nanoseconds

# LangChain sends a whole collection in one request. The engine gets it in parts, so that other requests get a turn.
_INPUTS_AT_ONCE = 256


class EmbedRequest(Struct):
    """The body of `POST /api/embed`."""

    model: str | None = None
    input: str | list[str] | None = None  # without it, the request only loads the model
    truncate: bool | None = None  # false refuses an input that is too long, which is otherwise cut
    dimensions: Annotated[int, Meta(ge=0)] | None = None  # 0 means all


class PromptRequest(Struct):
    """The body of `POST /api/embeddings`."""

    model: str | None = None
    prompt: str | None = None


async def embed(services: Services, http: HttpRequest) -> Response:
    started = time.monotonic()
    body: EmbedRequest = http.body
    given = body.input or []
    texts = [given] if isinstance(given, str) else given
    described = await services.models.describe(body.model or "", "embed")
    model = await services.models.get(described.name)
    loaded = time.monotonic()
    if body.truncate is False:
        await _refuse_long_inputs(services, model, texts)

    vectors: list[msgspec.Raw] = []
    tokens = 0
    for start in range(0, len(texts), _INPUTS_AT_ONCE):
        result = await services.embed(texts[start : start + _INPUTS_AT_ONCE], model.name)
        vectors += await asyncio.to_thread(_encoded, result.vectors, body.dimensions or None)
        tokens += result.prompt_tokens
    reply = {
        "model": answering_name(body.model, model.name),
        "embeddings": vectors,
        "total_duration": nanoseconds(time.monotonic() - started),
        "load_duration": nanoseconds(loaded - started),
        "prompt_eval_count": tokens,
    }
    return Response(msgspec.json.encode(reply))


async def embed_prompt(services: Services, http: HttpRequest) -> JsonObject:
    """Answer with one vector as the model gives it. As in Ollama, this route does not normalise it."""
    body: PromptRequest = http.body
    result = await services.embed([body.prompt] if body.prompt else [], body.model or "")
    return {"embedding": [float(value) for vector in result.vectors for value in vector]}


async def _refuse_long_inputs(services: Services, model: ModelInfo, texts: list[str]) -> None:
    """Refuse an input that fills the model's context, which is the only sign that an engine has cut it.

    Only the engine knows which tokens it adds to an input, so it reads each long one alone and reports the count.
    """
    limit = model.context_length
    for index, text in enumerate(texts):
        # Every token has at least one byte, so a text this short fits with room to spare for the model's prefix.
        if not limit or 2 * len(text.encode()) < limit:
            continue
        if (await services.embed([text], model.name)).prompt_tokens >= limit:
            raise ContextOverflowError(None, limit, f"Shorten input[{index}], or allow truncate.")


def _encoded(vectors: Sequence[Sequence[float]], dimensions: int | None) -> list[msgspec.Raw]:
    """Return each vector as JSON, cut to `dimensions` and scaled to a length of 1. This runs on a worker thread."""
    encoded = []
    for vector in vectors:
        kept = [float(value) for value in vector[:dimensions]]
        length = math.hypot(*kept) or 1
        encoded.append(msgspec.Raw(msgspec.json.encode([value / length for value in kept])))
    return encoded

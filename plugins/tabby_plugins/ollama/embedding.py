"""Serves /api/embed, and the older /api/embeddings."""

import time
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tabby_core.api import ApiError, ContextOverflowError, Embeddings, HttpRequest, Response, Services, run_in_worker
from tabby_plugins.common.embedding import checked_width
from tabby_plugins.ollama.wire import answering_name, nanoseconds

# LangChain sends a whole collection in one request. The engine gets it in parts, so that other requests get a turn.
_INPUTS_AT_ONCE = 256
# The whole reply is held in memory. A request may have as many inputs as OpenAI's route takes, and more of them while
# their vectors are short.
_INPUTS_OF_ANY_WIDTH = 2048
_MOST_INPUTS = 16_384
_MOST_NUMBERS = 2**22


class EmbedRequest(Struct):
    """The body of `POST /api/embed`."""

    model: str | None = None
    input: str | list[str] | None = None  # without it, the request only loads the model
    truncate: bool | None = None  # false refuses an input that is too long, which otherwise loses its end
    dimensions: Annotated[int, Meta(ge=0)] | None = None  # 0 means all


class PromptRequest(Struct):
    """The body of `POST /api/embeddings`."""

    model: str | None = None
    prompt: str | None = None


async def embed(services: Services, http: HttpRequest) -> Response:
    """Serve /api/embed, whose vectors are normalised. Its reply lists the inputs that were cut, if there are any."""
    started = time.monotonic()
    body: EmbedRequest = http.body
    given = body.input or []
    texts = [given] if isinstance(given, str) else given
    _refuse_more_than(_MOST_INPUTS, texts)
    model = await services.models.get(body.model or "", "embed")
    loaded = time.monotonic()

    vectors: list[msgspec.Raw] = []
    truncated: list[int] = []
    tokens = 0
    for start in range(0, len(texts), _INPUTS_AT_ONCE):
        result = await services.embed(texts[start : start + _INPUTS_AT_ONCE], model.name)
        if result.model != model.name:  # the vectors of two models cannot be compared
            raise ApiError(f"'{model.name}' was replaced during the request", status=503, code="model_replaced")
        width = checked_width(result, body.dimensions)  # the model's width is known only from a result
        _refuse_more_than(max(_INPUTS_OF_ANY_WIDTH, _MOST_NUMBERS // (body.dimensions or width)), texts)
        truncated += (start + index for index in result.truncated)
        if truncated and body.truncate is False:
            raise _too_long(result, f"input[{truncated[0]}]", "allow truncate")
        vectors += await run_in_worker(_encoded, result, body.dimensions or None)
        tokens += result.prompt_tokens
    reply: dict[str, object] = {
        "model": answering_name(body.model, model.name),
        "embeddings": vectors,
        "total_duration": nanoseconds(time.monotonic() - started),
        "load_duration": nanoseconds(loaded - started),
        "prompt_eval_count": tokens,
    }
    if truncated:
        reply["truncated"] = truncated
    return Response(msgspec.json.encode(reply))


async def embed_prompt(services: Services, http: HttpRequest) -> dict[str, list[float]]:
    """Answer with one vector as the model gives it. As in Ollama, this route does not normalise it."""
    body: PromptRequest = http.body
    result = await services.embed([body.prompt] if body.prompt else [], body.model or "")
    if result.truncated:
        raise _too_long(result, "prompt", "send it to /api/embed, which can leave out its end")
    return {"embedding": [float(value) for vector in result.vectors for value in vector]}


def _refuse_more_than(limit: int, texts: list[str]) -> None:
    if len(texts) > limit:
        advice = f"send them in parts of {_INPUTS_OF_ANY_WIDTH}"
        raise ApiError(f"input has {len(texts)} items, and the limit is {limit}: {advice}", param="input")


def _too_long(result: Embeddings, field: str, remedy: str) -> ApiError:
    detail = f"{field} is too long. Split it, or {remedy}."
    return ContextOverflowError(prompt_tokens=None, limit=result.context_length, detail=detail, param=field)


def _encoded(result: Embeddings, dimensions: int | None) -> list[msgspec.Raw]:
    return [msgspec.Raw(msgspec.json.encode(vector)) for vector in result.unit_vectors(dimensions)]

"""`POST /v1/embeddings`, in OpenAI's shape."""

import struct
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tabby_core.api import ApiError, Embeddings, HttpRequest, JsonObject, Response, Services, run_in_worker
from tabby_plugins.common.embedding import DOCUMENT_PROMPTS, QUERY_PROMPTS, checked_width, prompt_among
from tabby_plugins.embeddings.truncation import TruncationFields

MOST_INPUTS = 2048  # OpenAI's limit

_FEW_NUMBERS = 2**14  # encoding this many takes less time than waking a worker

# Each value of `input_type` in Cohere's, Voyage's and NVIDIA's APIs, with the names that models give its prompt.
_SYNONYMS = (QUERY_PROMPTS, DOCUMENT_PROMPTS, ("classification",), ("clustering",))
_PROMPTS_OF_TYPE = {input_type: names for names in _SYNONYMS for input_type in names}


class EmbeddingRequest(TruncationFields, kw_only=True):
    """The body of a request. `prompt_name` and `input_type` are additions to OpenAI's fields."""

    input: str | list[str | int | list[int]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    prompt_name: str | None = None
    input_type: str | None = None


async def embed(services: Services, request: HttpRequest) -> Response:
    """Answer with one vector for each input. A model's prompt is a text, such as "query: ", put before each input."""
    body: EmbeddingRequest = request.body
    inputs = _inputs(body.input)
    prompt_name = body.prompt_name or await _prompt_for(services, body)
    result = await services.embed(inputs, body.model or "", prompt_name=prompt_name)
    width = checked_width(result, body.dimensions)
    is_single = isinstance(body.input, str) or isinstance(body.input[0], int)
    report = body.check_truncation(result, "input" if is_single else "input[{}]")
    if width * len(inputs) <= _FEW_NUMBERS:
        return _reply(result, body, report)
    return await run_in_worker(_reply, result, body, report)


async def _prompt_for(services: Services, body: EmbeddingRequest) -> str:
    """Return the model's prompt for `input_type`. Clients send that to any model, so having none is no error."""
    if not body.input_type:
        return ""
    if (wanted := _PROMPTS_OF_TYPE.get(body.input_type.lower())) is None:
        known = ", ".join(_PROMPTS_OF_TYPE)
        raise ApiError(f"input_type must be one of {known}; use prompt_name for others", param="input_type")
    model = await services.models.get(body.model or "", "embed")  # only a loaded model knows its prompts
    return prompt_among(wanted, model.prompt_names)


def _inputs(given: str | list[str | int | list[int]]) -> list[list[int] | str]:
    """Return the inputs as a list, each a text or a list of token ids. A flat list of ids is one input."""
    items = [given] if isinstance(given, str) else given
    if not items:
        raise ApiError("input must not be empty", param="input")
    inputs = [item for item in items if not isinstance(item, int)]
    if not inputs:
        return [[item for item in items if isinstance(item, int)]]
    if len(inputs) < len(items):
        raise ApiError("input mixes single token ids with texts or lists of ids", param="input")
    if len(inputs) > MOST_INPUTS:
        raise ApiError(f"input has {len(inputs)} items, and the limit is {MOST_INPUTS}", param="input")
    for index, item in enumerate(inputs):
        if not item:
            field = "input" if isinstance(given, str) else f"input[{index}]"
            raise ApiError(f"{field} must not be empty", param=field)
    return inputs


def _reply(result: Embeddings, body: EmbeddingRequest, report: JsonObject) -> Response:
    """Encode the reply, one vector at a time, so that Python's global lock is never held for long."""
    data = []
    is_cut = body.dimensions and body.dimensions < len(result.vectors[0])
    vectors = result.unit_vectors(body.dimensions) if is_cut else result.vectors  # a cut vector is normalised again
    for index, vector in enumerate(vectors):
        # msgspec writes bytes as base64.
        numbers = struct.pack(f"<{len(vector)}f", *vector) if body.encoding_format == "base64" else list(vector)
        data.append(msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": index, "embedding": numbers})))
    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    reply = {"object": "list", "model": result.model, "data": data, "usage": usage}
    return Response(msgspec.json.encode(reply | report))

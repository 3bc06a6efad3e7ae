"""Runs requests to embed and to rank on the event loop, under the same queue limit and statistics as generations."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Literal, TypeVar

from tabby_core.api import ApiError, CountedList, Embeddings, EngineError, FinishedRequest, Ranking, Task, Usage
from tabby_core.generation.pipeline import Pipeline
from tabby_core.models.model import Model
from tabby_core.runtime.request_context import current_request
from tabby_core.runtime.threads import run_in_worker

logger = logging.getLogger(__name__)

T = TypeVar("T")
Parts = tuple[list[int] | str, ...]  # what the model reads for one result: an input, or a query and a document


async def embed(pipeline: Pipeline, inputs: Sequence[list[int] | str], name: str, prompt_name: str) -> Embeddings:
    """`prompt_name` chooses a text from the model's files, such as "query: ", to put before each input."""
    async with pipeline.registry.using(name, "embed") as (model, _):
        engine = model.engine
        if prompt_name and prompt_name not in engine.prompt_names:
            known = ", ".join(sorted(engine.prompt_names)) or "none"
            message = f"'{model.name}' has no prompt {prompt_name!r:.80}; its prompts are: {known}"
            raise ApiError(message, param="prompt_name")
        if prompt_name and not all(isinstance(one, str) for one in inputs):
            raise ApiError("a prompt can be put before text only, and not before token ids", param="prompt_name")
        # An engine that has no such texts need not take the argument.
        call = partial(engine.embed, inputs, prompt_name) if prompt_name else partial(engine.embed, inputs)
        vectors = await _run(pipeline, model, "embed", [(one,) for one in inputs], call)
    return Embeddings(model.name, vectors, vectors.prompt_tokens, vectors.truncated or (), engine.context_length)


async def rank(pipeline: Pipeline, query: str, documents: Sequence[str], name: str) -> Ranking:
    async with pipeline.registry.using(name, "rank") as (model, _):
        engine = model.engine
        pairs = [(query, document) for document in documents]
        scores = await _run(pipeline, model, "rank", pairs, partial(engine.rank, query, documents))
    return Ranking(model.name, scores, scores.prompt_tokens, scores.truncated or (), engine.context_length)


async def _run(
    pipeline: Pipeline, model: Model, task: Task, inputs: Sequence[Parts], call: Callable[[], Awaitable[list[T]]]
) -> CountedList[T]:
    """Call the engine in its turn, and report the request however it ends. `inputs` serve only to count tokens."""
    pipeline.admit(model, 1)
    outcome: Literal["stop", "cancelled", "error"] = "error"
    started = time.monotonic()
    tokens = 0
    waited: float | None = None  # None until its turn has come
    try:
        async with model.open_jobs.calling():
            waited = time.monotonic() - started
            results = await call() if inputs else []
        counted = results if isinstance(results, CountedList) else CountedList(results, prompt_tokens=0)
        if counted.truncated is None or not counted.prompt_tokens:
            counted = await run_in_worker(partial(_with_counts, counted, inputs, model))
        outcome, tokens = "stop", counted.prompt_tokens
        return counted
    except asyncio.CancelledError:
        outcome = "cancelled"
        raise
    except ApiError:
        raise
    except Exception as error:
        logger.exception("The engine of %s failed to %s", model.name, task)
        raise EngineError(f"the engine failed: {type(error).__name__}: {error}") from error
    finally:
        seconds = time.monotonic() - started
        finished = FinishedRequest(
            model=model.name,
            tool_format=None,
            outcome=outcome,
            usage=Usage(tokens),
            seconds=seconds,
            seconds_waiting=seconds if waited is None else waited,
            seconds_to_first_token=None,
            calls=0,
            malformed_calls=0,
            task=task,
        )
        pipeline.announce(finished, current_request.get())


def _with_counts(results: CountedList[T], inputs: Sequence[Parts], model: Model) -> CountedList[T]:
    """Fill in what the engine has not said. An input that is longer than the context counts as truncated."""
    encode: Callable[[str], list[int]] = cache(model.tokenizer.encode) if model.tokenizer else lambda _text: []
    lengths = [sum(len(encode(part) if isinstance(part, str) else part) for part in parts) for parts in inputs]
    limit = model.engine.context_length or max(lengths, default=0)
    tokens = results.prompt_tokens or sum(min(length, limit) for length in lengths)
    too_long = (index for index, length in enumerate(lengths) if length > limit)
    return CountedList(results, tokens, too_long if results.truncated is None else results.truncated)

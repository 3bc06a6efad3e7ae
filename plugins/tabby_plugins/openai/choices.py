"""Collects or streams the choices of a chat or text completion. Each choice is one generation."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence

from tabby_core.api import ApiError, Event, Finish, Generation, JsonObject, Reply, Usage, sse
from tabby_plugins.openai.options import CompletionOptions


def envelope(prefix: str, kind: str, model: str) -> JsonObject:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def total_usage(usages: Sequence[Usage], per_prompt: int) -> JsonObject:
    """Return the `usage` of a response. Each prompt has `per_prompt` choices, and its tokens count only once."""
    prompts = usages[::per_prompt]
    prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    details = {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)}
    # The tokens that speculative decoding guessed are reported in OpenAI's fields for predicted outputs.
    if drafted := sum(usage.drafted_tokens for usage in usages):
        accepted = sum(usage.accepted_tokens for usage in usages)
        details |= {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        "completion_tokens_details": details,
    }


async def collect(generations: Sequence[Generation]) -> list[Reply]:
    if len(generations) == 1:
        return [await generations[0].collect()]
    events: list[list[Event]] = [[] for _ in generations]
    async for index, batch in _merged(generations):
        events[index] += batch
    return list(map(Reply.of, events))


async def stream(
    generations: Sequence[Generation],
    writers: Sequence[Callable[[list[Event]], bytes]],
    head: JsonObject,
    options: CompletionOptions,
    first: bytes = b"",
) -> AsyncGenerator[bytes, None]:
    """Yield `first`, the chunks that each choice's writer encodes, the usage if it is wanted, and `[DONE]`."""
    if first:
        yield first
    if len(generations) == 1:  # the usual case needs no tasks and no queue
        write = writers[0]
        async for events in generations[0]:
            if frames := write(events):
                yield frames
    else:
        async for index, events in _merged(generations):
            if frames := writers[index](events):
                yield frames
    usage = total_usage([generation.usage for generation in generations], options.n or 1)
    wants_usage = options.stream_options and options.stream_options.include_usage
    usage_chunk = sse(head | {"choices": [], "usage": usage}) if wants_usage else b""
    yield usage_chunk + b"data: [DONE]\n\n"


async def _merged(generations: Sequence[Generation]) -> AsyncIterator[tuple[int, list[Event]]]:
    """Yield each batch of events as it arrives, with the index of its generation. Raise the first error."""
    queue: asyncio.Queue[tuple[int, list[Event]] | ApiError] = asyncio.Queue(len(generations))

    async def forward(index: int, generation: Generation) -> None:
        try:
            async for events in generation:
                await queue.put((index, events))
        except ApiError as error:
            await queue.put(error)

    tasks = [asyncio.create_task(forward(index, generation)) for index, generation in enumerate(generations)]
    running = len(generations)
    try:
        while running:
            item = await queue.get()
            if isinstance(item, ApiError):
                raise item
            _, batch = item
            if isinstance(batch[-1], Finish):  # it is the last event of every generation
                running -= 1
            yield item
    finally:
        for task in tasks:
            task.cancel()

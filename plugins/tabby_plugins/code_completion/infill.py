"""Serves llama-server's `POST /infill`, which llama.vim and llama.vscode use.

These editors keep a ring of pieces of other files, and send all of it with each request. They also send it alone
whenever it changes, so that the engine has it in its cache. The ring's part of the prompt must therefore depend on
nothing else in the request.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from tabby_core.api import (
    EventStream,
    Generation,
    GenerationRequest,
    HttpRequest,
    ModelInfo,
    Services,
    Span,
    halving_on_overflow,
    sse,
)
from tabby_plugins.code_completion.filling import Filler, Gap
from tabby_plugins.code_completion.infill_request import ExtraChunk, InfillRequest
from tabby_plugins.code_completion.line_endings import with_lf
from tabby_plugins.code_completion.prompt import CodePromptBuilder
from tabby_plugins.code_completion.settings import CompletionSettings
from tabby_plugins.code_completion.snippets import one_line
from tabby_plugins.code_completion.suggestion import Suggestion
from tabby_plugins.code_completion.wire import Snippet

_VARIED_TEMPERATURE = 0.8  # llama-server's default
_MAX_CHUNKS = 256
_MAX_CHARACTERS_PER_TOKEN = 16  # a chunk with more characters than this for each free token is not even counted


class InfillHandler:
    """The handler of /infill. It runs on the event loop."""

    def __init__(self, services: Services, settings: CompletionSettings) -> None:
        self._services = services
        self._settings = settings
        self._filler = Filler(services)

    async def answer(self, http: HttpRequest) -> object:
        """Return a stream, one reply, or a list of replies if `n_cmpl` asks for several suggestions."""
        body: InfillRequest = http.body
        request = body.translate(self._settings.max_tokens)
        timeout = self._settings.timeout
        model = await self._services.models.describe(body.model or self._settings.model, "generate")
        started = time.monotonic()
        try:
            async with asyncio.timeout(timeout if model.loaded else None):  # a load may take longer
                suggestions = await self._start(body, replace(request, model=model.name), model, http.cache_scope)
            deadline = timeout + (started if model.loaded else time.monotonic())  # a load does not count
            if body.stream:
                return EventStream(self._stream(suggestions, deadline))
            replies = await asyncio.gather(*(suggestion.whole_reply(deadline) for suggestion in suggestions))
        except TimeoutError:
            raise self._settings.timeout_error() from None
        return replies if len(replies) > 1 else replies[0]

    async def _start(
        self, body: InfillRequest, request: GenerationRequest, model: ModelInfo, cache_scope: str
    ) -> list[Suggestion]:
        layout = self._settings.layout_for(model, self._services.models)
        gap = Gap(body.cursor(), model, layout, cache_scope, body.n_indent or 0)
        builder = self._filler.builder(gap)
        count = 1 if body.only_warms_cache else (body.n_cmpl or 1)
        code_room, extra_room = self._settings.infill_rooms(model.context_length)

        async def start_with(share: float) -> list[Suggestion]:
            snippets, is_truncated = await _newest_that_fit(body.input_extra or [], int(extra_room * share), builder)
            prompt = await builder.build_after(snippets, int(code_room * share))
            started = time.monotonic()
            if not prompt.spans:  # an empty prompt gets one empty suggestion
                return [Suggestion(body, model, is_truncated, started)]
            generations = await self._generate(request, gap, prompt.spans, count)
            answering_model = generations[0].model_info  # a request filter may have chosen another model
            return [
                Suggestion(body, answering_model, is_truncated, started, index, generation)
                for index, generation in enumerate(generations)
            ]

        return await halving_on_overflow(start_with)

    async def _generate(self, request: GenerationRequest, gap: Gap, spans: list[Span], count: int) -> list[Generation]:
        """Start `count` generations. Without a temperature, the first is greedy and the others are sampled."""
        if request.sampling.temperature is not None:
            return await self._services.generate_many([self._filler.request(request, gap, spans)], count)

        def request_at(temperature: float) -> GenerationRequest:
            sampling = replace(request.sampling, temperature=temperature)
            return self._filler.request(replace(request, sampling=sampling), gap, spans)

        sampled = []
        if count > 1:
            sampled = await self._services.generate_many([request_at(_VARIED_TEMPERATURE)], count - 1)
        return [await self._services.generate(request_at(0)), *sampled]

    async def _stream(self, suggestions: list[Suggestion], deadline: float) -> AsyncGenerator[bytes, None]:
        try:
            for suggestion in suggestions:
                async with aclosing(suggestion.pieces(deadline)) as pieces:
                    async for piece in pieces:
                        yield sse({"index": suggestion.index, "content": piece, "stop": False})
                yield sse(suggestion.reply(content=""))
        except TimeoutError:
            raise self._settings.timeout_error() from None


async def _newest_that_fit(
    chunks: list[ExtraChunk], room: int, builder: CodePromptBuilder
) -> tuple[list[Snippet], bool]:
    """Return the newest chunks that fit in `room` tokens, in the client's order, and whether any were left out."""
    distinct: dict[str, Snippet] = {}
    for chunk in chunks[-_MAX_CHUNKS:]:
        text = with_lf(chunk.text).strip("\n")
        if text.strip():  # A repeated text keeps its first place, so that the start of the prompt stays in the cache.
            distinct.setdefault(text.strip(), Snippet(one_line(chunk.filename or "untitled"), text))
    kept = []
    for snippet in reversed(distinct.values()):
        if len(snippet.body) > _MAX_CHARACTERS_PER_TOKEN * room:
            continue
        if (tokens := await builder.snippet_cost(snippet)) <= room:
            kept.append(snippet)
            room -= tokens
    is_truncated = len(kept) < len(distinct) or len(chunks) > _MAX_CHUNKS
    return kept[::-1], is_truncated

"""Serves llama-server's `POST /infill`, which llama.vim and llama.vscode use.

These editors keep a ring of pieces of other files, and send all of it with each request. They also send it alone
whenever it changes, so that the engine has it in its cache. The ring's part of the prompt must therefore depend on
nothing else in the request.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tabby_core.api import (
    EventStream,
    Generation,
    GenerationRequest,
    HttpRequest,
    JsonObject,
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


class _Answer(Struct, frozen=True):
    """The running suggestions of one request, and what their replies have in common."""

    suggestions: list[Suggestion]
    model: ModelInfo
    is_truncated: bool  # whether some of `input_extra` did not fit


class _OtherFiles(NamedTuple):
    snippets: list[Snippet]
    is_truncated: bool


class InfillHandler:
    """The handler of /infill. `tabby_routes` makes one, and it runs on the event loop."""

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
                answer = await self._start(body, replace(request, model=model.name), model, http.cache_scope)
            counted_from = started if model.loaded else time.monotonic()  # a load does not count
            deadline = counted_from + timeout
            if body.stream:
                return EventStream(self._stream(body, answer, deadline))
            texts = await asyncio.gather(*(_whole_text(suggestion, deadline) for suggestion in answer.suggestions))
        except TimeoutError:
            raise self._settings.timeout_error() from None
        replies = [_reply(body, answer, index, text) for index, text in enumerate(texts)]
        return replies if len(replies) > 1 else replies[0]

    async def _start(self, body: InfillRequest, request: GenerationRequest, model: ModelInfo, scope: str) -> _Answer:
        """Build the prompt and start the suggestions. `scope` identifies the caller, for the caches."""
        layout = self._settings.layout_for(model, self._services.models)
        gap = Gap(body.cursor(), model, layout, scope, body.n_indent or 0)
        builder = self._filler.builder(gap)
        count = 1 if body.only_warms_cache else (body.n_cmpl or 1)
        code_room, extra_room = self._rooms(model.context_length)

        async def start_with(share: float) -> _Answer:
            snippets, is_truncated = await _newest_that_fit(body.input_extra or [], int(extra_room * share), builder)
            prompt = await builder.build_after(snippets, int(code_room * share))
            started = time.monotonic()
            if not prompt.spans:  # an empty prompt gets one empty suggestion
                return _Answer([Suggestion(generation=None, request=body, started=started)], model, is_truncated)
            generations = await self._generate(request, gap, prompt.spans, count)
            suggestions = [Suggestion(generation, body, started) for generation in generations]
            answering_model = generations[0].model_info  # a request filter may have chosen another model
            return _Answer(suggestions, answering_model, is_truncated)

        return await halving_on_overflow(start_with)  # a prompt that overflows is built again, half as long

    def _rooms(self, context_length: int | None) -> tuple[int, int]:
        """Return the most tokens for the code around the cursor, and for the other files."""
        code_room = self._settings.code_room(context_length)
        extra_room = self._settings.infill_extra_tokens
        if context_length:
            # A small context is shared, so that the other files always get a third of it.
            prompt_room = max(context_length - self._settings.max_tokens, context_length // 2)
            extra_room = min(extra_room, max(prompt_room - code_room, prompt_room // 3))
            code_room = min(code_room, prompt_room - extra_room)
        return code_room, extra_room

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
        greedy = await self._services.generate(request_at(0))
        return [greedy, *sampled]

    async def _stream(self, body: InfillRequest, answer: _Answer, deadline: float) -> AsyncGenerator[bytes, None]:
        try:
            for index, suggestion in enumerate(answer.suggestions):
                async with aclosing(suggestion.pieces(deadline)) as pieces:
                    async for piece in pieces:
                        yield sse({"index": index, "content": piece, "stop": False})
                yield sse(_reply(body, answer, index, ""))
        except TimeoutError:
            raise self._settings.timeout_error() from None


async def _newest_that_fit(chunks: list[ExtraChunk], room: int, builder: CodePromptBuilder) -> _OtherFiles:
    """Return the newest chunks that fit in `room` tokens, in the client's order, and whether any were left out.

    A text that was sent twice keeps only its first place, so that the start of the prompt stays in the cache.
    """
    distinct: dict[str, Snippet] = {}
    for chunk in chunks[-_MAX_CHUNKS:]:
        text = with_lf(chunk.text).strip("\n")
        if text.strip():
            distinct.setdefault(text.strip(), Snippet(one_line(chunk.filename or "untitled"), text))
    kept = []
    for snippet in reversed(distinct.values()):
        if len(snippet.body) > _MAX_CHARACTERS_PER_TOKEN * room:
            continue
        if (tokens := await builder.snippet_cost(snippet)) <= room:
            kept.append(snippet)
            room -= tokens
    kept.reverse()
    is_truncated = len(kept) < len(distinct) or len(chunks) > _MAX_CHUNKS
    return _OtherFiles(kept, is_truncated)


async def _whole_text(suggestion: Suggestion, deadline: float) -> str:
    return "".join([piece async for piece in suggestion.pieces(deadline)])


def _reply(body: InfillRequest, answer: _Answer, index: int, content: str) -> JsonObject:
    """Return llama-server's closing reply for one suggestion, or only the `response_fields` of it."""
    reply = {
        "index": index,
        "content": content,
        "stop": True,
        "model": answer.model.name,
        "truncated": answer.is_truncated,
        "generation_settings": {"n_ctx": answer.model.context_length},
        **answer.suggestions[index].statistics(),
    }
    if not body.response_fields:
        return reply
    # A nested field comes back under one flat key with the slash in it. A path that leads nowhere is left out.
    by_path = dict(reply)
    for name, value in reply.items():
        if isinstance(value, dict):
            by_path |= {f"{name}/{key}": member for key, member in value.items()}
    return {path: by_path[path] for path in body.response_fields if path in by_path}

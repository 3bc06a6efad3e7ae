"""Serves TabbyML's `POST /v1/completions`: builds a prompt from the code around the cursor, and completes it.

OpenAI's route has the same path. This one gets the requests whose body has `segments` or `debug_options`.
"""

import asyncio
import time
import uuid
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from tabby_core.api import (
    ApiError,
    ContextOverflowError,
    Finish,
    GenerationRequest,
    HttpRequest,
    ModelInfo,
    RawPrompt,
    Reply,
    Sampling,
    Services,
    Span,
)
from tabby_plugins.code_completion.event_log import EventLog
from tabby_plugins.code_completion.languages import language_named
from tabby_plugins.code_completion.layouts import PromptLayout, escape_markers, layout_of, with_stop_tokens
from tabby_plugins.code_completion.line_endings import line_ending, with_lf
from tabby_plugins.code_completion.prompt import MIN_ROOM, CodePrompt, CodePromptBuilder
from tabby_plugins.code_completion.records import CompletionRecord, LoggedCode
from tabby_plugins.code_completion.search import SearchClient
from tabby_plugins.code_completion.settings import CompletionSettings
from tabby_plugins.code_completion.tokens import TokenCounter
from tabby_plugins.code_completion.wire import (
    Choice,
    CompletionRequest,
    CompletionResponse,
    DebugData,
    DebugOptions,
    Segments,
)


class _CompletionContext(Struct, frozen=True):
    """One request, with the model and the prompt layout that serve it."""

    request: CompletionRequest
    debug: DebugOptions
    language: str
    model: ModelInfo
    layout: PromptLayout
    cache_scope: str


class Completer:
    """The handler of completion requests. `tabby_routes` makes one, and it runs on the event loop."""

    def __init__(self, services: Services, settings: CompletionSettings, search: SearchClient, log: EventLog) -> None:
        self._services = services
        self._settings = settings
        self._search = search
        self._log = log
        self._counter = TokenCounter(services)

    async def answer(self, http: HttpRequest) -> CompletionResponse:
        started = time.monotonic()
        request: CompletionRequest = http.body
        debug = request.debug_options or DebugOptions()
        model = await self._services.models.describe(self._settings.model, "generate")
        language = (request.language or "unknown").lower()
        layout = layout_of(model, self._settings.prompt_template)
        task = _CompletionContext(request, debug, language, model, layout, http.cache_scope)
        try:
            async with asyncio.timeout(self._settings.timeout if model.loaded else None):  # a load may take longer
                prompt, reply = await self._complete(task)
        except TimeoutError:
            raise self._settings.timeout_error() from None

        shown = "".join(span.text for span in prompt.spans)
        record = CompletionRecord(
            completion_id=f"cmpl-{uuid.uuid4()}",
            language=language,
            model=model.name,
            user=request.user,
            prompt_tokens=reply.finish.usage.prompt_tokens,
            cached_tokens=reply.finish.usage.cached_tokens,
            completion_tokens=reply.finish.usage.completion_tokens,
            snippets=len(prompt.snippets),
            elapsed_ms=round((time.monotonic() - started) * 1000),
            code=LoggedCode(shown, reply.content) if self._settings.log_code else None,
        )
        self._log.append_soon(record)
        data = DebugData(prompt.snippets if debug.return_snippets else None, shown if debug.return_prompt else None)
        choices = [Choice(0, reply.content)]
        return CompletionResponse(record.completion_id, choices, data if request.debug_options else None)

    async def _complete(self, task: _CompletionContext) -> tuple[CodePrompt, Reply]:
        if task.debug.raw_prompt is not None:
            prompt = CodePrompt([Span(task.debug.raw_prompt, trusted=True)])
            return prompt, await self._generate(task, prompt)
        if (sent := task.request.segments) is None:
            raise ApiError("Send `segments`, or `debug_options.raw_prompt`.", param="segments")
        segments = replace(sent, prefix=with_lf(sent.prefix), suffix=with_lf(sent.suffix or ""))
        prompt, reply = await self._fill_in(task, segments)
        text = with_lf(reply.content.removeprefix(prompt.held_back))
        return prompt, replace(reply, content=text.replace("\n", line_ending(sent.prefix + (sent.suffix or ""))))

    async def _fill_in(self, task: _CompletionContext, segments: Segments) -> tuple[CodePrompt, Reply]:
        settings, retrieved = self._settings, None
        if settings.snippet_tokens and not task.debug.disable_retrieval_augmented_code_completion:
            retrieved = await self._search.retrieve(segments.prefix, task.language)
        room = settings.code_room(task.model.context_length)
        builder = CodePromptBuilder(
            task.layout, language_named(task.language), partial(self._counter.count, task.cache_scope, task.model)
        )
        while True:
            prompt = await builder.build(segments, retrieved, room, settings.snippet_tokens)
            try:
                return prompt, await self._generate(task, prompt)
            # A remote model's context length and token counts may be estimates, so try again with half the prompt.
            except ContextOverflowError:
                room //= 2
                if room < MIN_ROOM:
                    raise

    async def _generate(self, task: _CompletionContext, prompt: CodePrompt) -> Reply:
        if not any(span.text for span in prompt.spans):  # the file is empty, and the layout adds no markers
            return Reply("", "", (), Finish("stop"))
        seed = task.request.seed
        request = GenerationRequest(
            prompt=RawPrompt(tuple(escape_markers(task.model, prompt.spans))),
            model=task.model.name,
            max_tokens=self._settings.max_tokens,
            stop=language_named(task.language).stops(),
            sampling=Sampling(temperature=task.request.temperature or 0, seed=seed and seed % 2**63),
        )
        generation = await self._services.generate(with_stop_tokens(request, task.model, task.layout))
        return await generation.collect()

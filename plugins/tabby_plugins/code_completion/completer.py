"""Serves TabbyML's `POST /v1/completions`: builds a prompt from the code around the cursor, and completes it.

OpenAI's route has the same path. This one gets the requests whose body has `segments` or `debug_options`.
"""

import asyncio
import time
import uuid

from msgspec import Struct

from tabby_core.api import (
    ApiError,
    Finish,
    GenerationRequest,
    HttpRequest,
    ModelInfo,
    RawPrompt,
    Reply,
    Sampling,
    Services,
    Span,
    halving_on_overflow,
)
from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.events.log import EventLog
from tabby_plugins.code_completion.events.records import CompletionRecord, LoggedCode
from tabby_plugins.code_completion.filling import Filler, Gap
from tabby_plugins.code_completion.languages import comments_of
from tabby_plugins.code_completion.layouts import PromptLayout, layout_of, with_stop_tokens
from tabby_plugins.code_completion.prompt import CodePrompt, FileName
from tabby_plugins.code_completion.search import SearchClient
from tabby_plugins.code_completion.settings import CompletionSettings
from tabby_plugins.code_completion.snippets import from_editor
from tabby_plugins.code_completion.wire import (
    Choice,
    CompletionRequest,
    CompletionResponse,
    DebugData,
    DebugOptions,
    Segments,
)


class _CompletionTask(Struct, frozen=True):
    """One request, with the model and the prompt layout that serve it."""

    request: CompletionRequest
    debug: DebugOptions
    language: str
    model: ModelInfo
    layout: PromptLayout
    cache_scope: str  # identifies the caller, who reuses only their own cached work


class Completer:
    """The handler of completion requests. `tabby_routes` makes one, and it runs on the event loop."""

    def __init__(self, services: Services, settings: CompletionSettings, search: SearchClient, log: EventLog) -> None:
        self._services = services
        self._settings = settings
        self._search = search
        self._log = log
        self._filler = Filler(services)

    async def answer(self, http: HttpRequest) -> CompletionResponse:
        """Complete the code, and record that in the event log, to which the editor later adds what the user did."""
        started = time.monotonic()
        request: CompletionRequest = http.body
        debug = request.debug_options or DebugOptions()
        model = await self._services.models.describe(self._settings.model, "generate")
        language = (request.language or "unknown").lower()
        layout = layout_of(model, self._settings.prompt_template)
        task = _CompletionTask(request, debug, language, model, layout, http.cache_scope)
        try:
            async with asyncio.timeout(self._settings.timeout if model.loaded else None):  # a load may take longer
                prompt, reply = await self._complete(task)
        except TimeoutError:
            raise self._settings.timeout_error() from None

        prompt_text = "".join(span.text for span in prompt.spans)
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
            code=LoggedCode(prompt_text, reply.content) if self._settings.log_code else None,
        )
        self._log.append_soon(record)
        debug_data = None
        if request.debug_options:
            debug_data = DebugData(
                snippets=prompt.snippets if debug.return_snippets else None,
                prompt=prompt_text if debug.return_prompt else None,
            )
        return CompletionResponse(record.completion_id, [Choice(index=0, text=reply.content)], debug_data)

    async def _complete(self, task: _CompletionTask) -> tuple[CodePrompt, Reply]:
        """Return the prompt and the model's reply. A `raw_prompt` is used as it is, and `segments` are then ignored."""
        seed = task.request.seed
        if seed is not None:
            seed %= 2**63  # engines take seeds from 0 to 2**63 - 1
        request = GenerationRequest(
            prompt=RawPrompt((Span(task.debug.raw_prompt or "", trusted=True),)),
            model=task.model.name,
            max_tokens=self._settings.max_tokens,
            sampling=Sampling(temperature=task.request.temperature or 0, seed=seed),  # greedy by default
        )
        if task.debug.raw_prompt is not None:
            prompt = CodePrompt([Span(task.debug.raw_prompt)])
            return prompt, await self._generate(prompt, with_stop_tokens(request, task.model, task.layout))
        if task.request.segments is None:
            raise ApiError("Send `segments`, or `debug_options.raw_prompt`.", param="segments")
        return await self._fill_in(task, task.request.segments, request)

    async def _fill_in(
        self, task: _CompletionTask, segments: Segments, request: GenerationRequest
    ) -> tuple[CodePrompt, Reply]:
        """Replace the request's empty prompt with one for the code at the cursor. Return it and the model's reply."""
        cursor = Cursor.between(segments.prefix, segments.suffix or "")
        gap = Gap(cursor, task.model, task.layout, task.cache_scope)
        settings = self._settings
        callee_signature = None  # of the function whose call is open at the cursor; the prompt shows it as a comment
        if settings.snippet_tokens and not task.debug.disable_retrieval_augmented_code_completion:
            callee_signature = await self._search.signature(gap.cursor, task.language)
        room = settings.code_room(task.model.context_length)  # the most tokens that the prompt may have
        builder = self._filler.builder(gap, comments_of(task.language), FileName(segments.filepath, segments.git_url))

        async def complete_with(share: float) -> tuple[CodePrompt, Reply]:
            max_tokens = int(room * share)
            prompt = await builder.build(from_editor(segments), callee_signature, max_tokens, settings.snippet_tokens)
            return prompt, await self._generate(prompt, self._filler.request(request, gap, prompt.spans))

        return await halving_on_overflow(complete_with)  # a prompt that overflows is built again, half as long

    async def _generate(self, prompt: CodePrompt, request: GenerationRequest) -> Reply:
        if not any(span.text for span in prompt.spans):  # the file is empty, and the layout adds no markers
            return Reply(reasoning="", content="", calls=(), finish=Finish("stop"))
        return await (await self._services.generate(request)).collect()

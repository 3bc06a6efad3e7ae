"""Serves TabbyML's `POST /v1/completions`: builds a prompt from the code around the cursor, and completes it."""

import asyncio
import time
import uuid

from tabby_core.api import (
    ApiError,
    Finish,
    GenerationRequest,
    HttpRequest,
    JsonObject,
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
from tabby_plugins.code_completion.layouts import layout_of, with_stop_tokens
from tabby_plugins.code_completion.prompt import CodePrompt
from tabby_plugins.code_completion.settings import CompletionSettings
from tabby_plugins.code_completion.signatures import SignatureFinder
from tabby_plugins.code_completion.snippets import from_editor
from tabby_plugins.code_completion.wire import CompletionRequest, DebugOptions


class Completer:
    """The handler of completion requests. It runs on the event loop."""

    def __init__(self, services: Services, settings: CompletionSettings, log: EventLog) -> None:
        self._services = services
        self._settings = settings
        self._log = log
        self._filler = Filler(services)
        self._signatures = SignatureFinder(services)

    async def answer(self, http: HttpRequest) -> JsonObject:
        """Complete the code, and record that in the event log, to which the editor later adds what the user did."""
        started = time.monotonic()
        body: CompletionRequest = http.body
        model = await self._services.models.describe(self._settings.model, "generate")
        try:
            async with asyncio.timeout(self._settings.timeout if model.loaded else None):  # a load may take longer
                prompt, reply = await self._complete(body, model, http.cache_scope)
        except TimeoutError:
            raise self._settings.timeout_error() from None

        prompt_text = "".join(span.text for span in prompt.spans)
        record = CompletionRecord(
            completion_id=f"cmpl-{uuid.uuid4()}",
            language=body.language_name,
            model=model.name,
            user=body.user,
            prompt_tokens=reply.finish.usage.prompt_tokens,
            cached_tokens=reply.finish.usage.cached_tokens,
            completion_tokens=reply.finish.usage.completion_tokens,
            snippets=len(prompt.snippets),
            elapsed_ms=round((time.monotonic() - started) * 1000),
            code=LoggedCode(prompt_text, reply.content) if self._settings.log_code else None,
        )
        self._log.append_soon(record)
        # Editors quote the `id` in their events.
        response: JsonObject = {"id": record.completion_id, "choices": [{"index": 0, "text": reply.content}]}
        if debug := body.debug_options:
            response["debug_data"] = {}
            if debug.return_snippets:
                response["debug_data"]["snippets"] = prompt.snippets
            if debug.return_prompt:
                response["debug_data"]["prompt"] = prompt_text
        return response

    async def _complete(self, body: CompletionRequest, model: ModelInfo, cache_scope: str) -> tuple[CodePrompt, Reply]:
        settings = self._settings
        debug = body.debug_options or DebugOptions()
        layout = layout_of(model, settings.prompt_template)
        request = GenerationRequest(
            prompt=RawPrompt((Span(debug.raw_prompt or "", trusted=True),)),
            model=model.name,
            max_tokens=settings.max_tokens,
            sampling=Sampling(temperature=body.temperature or 0, seed=body.seed),  # greedy by default
        )
        if debug.raw_prompt is not None:
            prompt = CodePrompt([Span(debug.raw_prompt)])
            return prompt, await self._generate(prompt, with_stop_tokens(request, model, layout))
        segments = body.segments
        if segments is None:
            raise ApiError("Send `segments`, or `debug_options.raw_prompt`.", param="segments")

        gap = Gap(Cursor.between(segments.prefix, segments.suffix or ""), model, layout, cache_scope)
        builder = self._filler.builder(gap, comments_of(body.language_name), segments.filepath, segments.git_url)
        signature = None
        if settings.snippet_tokens and not debug.disable_retrieval_augmented_code_completion:
            signature = await self._signatures.find(gap.cursor, body.language_name)

        async def complete_with(share: float) -> tuple[CodePrompt, Reply]:
            room = int(settings.code_room(model.context_length) * share)
            prompt = await builder.build(from_editor(segments), signature, room, settings.snippet_tokens)
            return prompt, await self._generate(prompt, self._filler.request(request, gap, prompt.spans))

        return await halving_on_overflow(complete_with)

    async def _generate(self, prompt: CodePrompt, request: GenerationRequest) -> Reply:
        if not any(span.text for span in prompt.spans):  # the file is empty, and the layout adds no markers
            return Reply(reasoning="", content="", calls=(), finish=Finish("stop"))
        return await (await self._services.generate(request)).collect()

"""The one path that every protocol's requests take. `Pipeline.start` has its steps in order."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from tabby_core.api import (
    ApiError,
    ContextOverflowError,
    FinishedRequest,
    GenerationRequest,
    Job,
    Prompt,
    RawPrompt,
    RequestFilter,
    halving_on_overflow,
)
from tabby_core.config.layers import Configuration
from tabby_core.generation.attempt import Attempt
from tabby_core.generation.cache_misses import log_cache_miss
from tabby_core.generation.filtering import FilteredRequest
from tabby_core.generation.images.attachments import take_attachments
from tabby_core.generation.images.checks import CheckedImage
from tabby_core.generation.log.files import GenerationLog
from tabby_core.generation.preparation import PreparedRequest, prepare, with_healing
from tabby_core.generation.reporting import log_entries, log_finished
from tabby_core.generation.requirements import NextTry
from tabby_core.generation.running import PrepareTries, RunningGeneration
from tabby_core.generation.sampling import SEED_RANGE, check_token_ids, resolve_sampling
from tabby_core.generation.submitting import Submission
from tabby_core.models.model import Model
from tabby_core.models.registry.handle import ModelHandle
from tabby_core.models.registry.registry import ModelRegistry
from tabby_core.runtime.cache_scope import current_scope
from tabby_core.runtime.request_context import RequestContext, current_caller, current_request, note_error, without_keys
from tabby_core.runtime.threads import run_in_worker
from tabby_core.syntax.stops import StopStrings

logger = logging.getLogger(__name__)


class Served(NamedTuple):
    """A request that has passed the filters, and the model that serves it."""

    filtered: FilteredRequest
    model: Model
    handle: ModelHandle


class Pipeline:
    """Starts every generation of the server. It is used on the event loop."""

    def __init__(self, config: Configuration, registry: ModelRegistry) -> None:
        self.listeners: list[Callable[[FinishedRequest], None]] = [log_finished]
        self.filters: list[RequestFilter] = []
        self.generation_log = GenerationLog(config)
        self.registry = registry
        self._config = config

    @asynccontextmanager
    async def using(self, request: GenerationRequest) -> AsyncIterator[Served]:
        """Run the filters, and only then take the model, because a load may evict another one."""
        filtered = FilteredRequest(request)
        try:
            await filtered.apply(self.filters)
            async with self.registry.using(filtered.request.model, "generate") as (model, handle):
                yield Served(filtered, model, handle)
        finally:
            filtered.release()

    async def prompt(self, request: GenerationRequest) -> Prompt:
        async with self.using(request) as (filtered, model, _):
            request, images = await take_attachments(filtered.request, model, self._config)
            work = partial(prepare, request, model, self._config.limits, images, must_fit=False)
            return (await run_in_worker(work, compiles_grammars=_has_schemas(request))).prompt

    async def start(self, request: GenerationRequest, count: int = 1) -> list[RunningGeneration]:
        """Start `count` sequences from one prompt. They stop at the latest when the HTTP request ends."""
        prompt = request.prompt
        if not (isinstance(prompt, RawPrompt) and prompt.suffix):
            return await self._filter_and_start(request, count)

        # A filter cuts a fill-in-the-middle prompt to fit, so after an overflow it can try with a smaller share.
        async def start_with(share: float) -> list[RunningGeneration]:
            smaller = structs.replace(prompt, share_of_room=share)
            return await self._filter_and_start(structs.replace(request, prompt=smaller), count)

        return await halving_on_overflow(start_with)

    async def _filter_and_start(self, request: GenerationRequest, count: int) -> list[RunningGeneration]:
        note_error(error=None)  # this may be another try, with a shorter prompt
        try:
            async with self.using(request) as served:
                return await self._start(served, count)
        except ApiError as error:
            note_error(error)  # a protocol may send it as an event, which the HTTP layer does not see
            raise

    async def _start(self, served: Served, count: int) -> list[RunningGeneration]:
        model = served.model
        self.admit(model, count)
        with model.open_jobs.reserving(count):  # the jobs count towards the queue's limit while they are prepared
            request, images = await take_attachments(served.filtered.request, model, self._config)
            # The preset applies here, once, because a further try gets only the tokens that are left.
            request = structs.replace(request, max_tokens=model.spec.preset.apply("max_tokens", request.max_tokens))
            prepare_tries = partial(self._prepare_tries, model, images)
            work = partial(prepare_tries, request, count, None)
            attempts = await run_in_worker(work, compiles_grammars=_has_schemas(request))
        generations = [
            self._open(request, served, index, attempt, prepare_tries) for index, attempt in enumerate(attempts)
        ]
        try:
            for attempt in attempts:
                await attempt.submission.begin(attempt.output)
        except BaseException as error:
            for generation in generations:
                generation.error = error.message if isinstance(error, ApiError) else None
                generation.close(outcome="error" if isinstance(error, Exception) else "cancelled")
            raise
        return generations

    def _prepare_tries(
        self, model: Model, images: list[CheckedImage], request: GenerationRequest, count: int, next_try: NextTry | None
    ) -> list[Attempt]:
        """Return a try for each of `count` sequences. Its cost grows with the request, so this runs on a worker."""
        limits = self._config.limits
        stops = self._stops(request, model)
        prepared = replace(prepare(request, model, limits, images, next_try=next_try), stops=stops)
        prepared = with_healing(prepared, request, model)
        job = self._job(request, prepared, model)
        jobs = [_with_own_seed(job, index) for index in range(count)]
        if model.drafting:  # speculative decoding, which guesses tokens by copying from the prompt
            text = prepared.prompt.text.removesuffix(prepared.enforcer.stem)
            needs = prepared.needs
            drafters = model.drafting.drafters(text, needs.format, needs.tools, job.cache_scope, count)
            jobs = [structs.replace(job, drafter=drafter) for job, drafter in zip(jobs, drafters, strict=True)]
        submissions = [Submission(job, prepared.enforcer, model, limits.max_engine_silence_seconds) for job in jobs]
        return [Attempt(request, prepared, submission) for submission in submissions]

    def admit(self, model: Model, count: int) -> None:
        """Raise a 429 if the model's queue has no room for this many more jobs of the present caller."""
        limit = self._config.limits.max_waiting_requests
        if not model.open_jobs.has_room(count, model.engine.max_batch_size + limit):
            message = f"'{model.name}' has {limit} requests waiting already (limits.max_waiting_requests)"
            raise ApiError(message, status=429, code="queue_full")

    def _stops(self, request: GenerationRequest, model: Model) -> StopStrings | None:
        stops = list(filter(None, model.spec.preset.apply("stop", request.stop)))
        limit = self._config.limits.max_stop_characters
        if sum(map(len, stops)) > limit:
            raise ApiError(f"stop has more than {limit} characters in all (limits.max_stop_characters)", param="stop")
        return StopStrings(stops) if stops else None

    def _job(self, request: GenerationRequest, prepared: PreparedRequest, model: Model) -> Job:
        """Return what the engine is to generate, with the model's samplers applied and `max_tokens` cut to fit."""
        engine, prompt, chat = model.engine, prepared.prompt, prepared.chat
        if request.logprobs is not None and not engine.gives_logprobs:
            raise ApiError(f"the engine of '{model.name}' gives no logprobs", param="logprobs")
        if not (prompt.token_ids or prompt.text):
            raise ApiError("the prompt is empty", param="prompt")
        check_token_ids(request.stop_token_ids, model, "stop")
        max_tokens = request.max_tokens
        if prompt.token_ids is not None and engine.context_length:
            room = engine.context_length - len(prompt.token_ids)
            if room < 1:
                advice = "Shorten the messages or the prompt."
                raise ContextOverflowError(len(prompt.token_ids), engine.context_length, advice)
            max_tokens = min(max_tokens or room, room)
        tables = prepared.token_tables
        sampling = resolve_sampling(request.sampling, model)
        job = Job(
            prompt=prompt.text if prompt.token_ids is None else prompt.token_ids,
            max_tokens=max_tokens,
            sampling=sampling,
            token_bytes=tables.visible_pieces if tables and sampling.banned_strings else (),
            stop_token_ids=frozenset((*(chat or model.chat).stop_ids, *request.stop_token_ids)),
            logprobs=request.logprobs,
            keep_tokens=_tokens_to_keep(request, prepared, model),
            conversation_key=prepared.conversation_key,
            media=prepared.media,
            preamble_length=prepared.preamble_length,
            turn_edges=prepared.turn_edges,
            cache_scope=current_scope(),
            caller=current_caller(),
        )
        if self._config.logging.log_prompt:
            logger.info("Prompt for %s:\n%s", model.name, without_keys(prompt.text))
        if self._config.logging.log_generation_params:
            logger.info("Parameters for %s: max_tokens=%s, %r", model.name, max_tokens, job.sampling)
        return job

    def _open(
        self, request: GenerationRequest, served: Served, index: int, first_try: Attempt, prepare_tries: PrepareTries
    ) -> RunningGeneration:
        """Return the generation of choice `index`. The model stays loaded until it closes, and then it is reported."""
        filtered, model, handle = served
        context = current_request.get()
        is_logged = self.generation_log.is_on

        def on_close(finished: FinishedRequest) -> None:
            handle.release()
            finished = self.announce(finished, context)
            log_cache_miss(first_try, model, context, shows_text=self._config.logging.log_prompt)
            filtered.results.append(finished)
            filtered.release()
            if is_logged:
                for entry in log_entries(generation, index, finished):
                    self.generation_log.add(entry, context)

        # Making it runs a plugin's code, which may raise, so what `on_close` releases is taken only afterwards.
        generation = RunningGeneration(request, model, first_try, prepare_tries, on_close, keeps_output=is_logged)
        handle.acquire()
        filtered.users += 1
        return generation

    def announce(self, finished: FinishedRequest, context: RequestContext | None) -> FinishedRequest:
        """Tell the listeners, and return what they were told. `context` is the HTTP request that led to the work."""
        if context:
            finished = structs.replace(
                finished, request_id=context.id, key_name=context.key_name, seconds_loading=context.seconds_loading
            )
        for listener in self.listeners:
            try:
                listener(finished)
            except Exception:
                logger.exception("A plugin's listener for finished requests failed")
        return finished


def _has_schemas(request: GenerationRequest) -> bool:
    return bool(request.constraint or (not isinstance(request.prompt, RawPrompt) and request.prompt.tools))


def _tokens_to_keep(request: GenerationRequest, prepared: PreparedRequest, model: Model) -> tuple[str, ...] | None:
    """Return the special tokens that a remote engine must leave in its text. It drops them unless it is told so."""
    if prepared.chat:
        return prepared.chat.kept_tokens
    if isinstance(request.prompt, RawPrompt) and request.prompt.show_special_tokens:
        return tuple(sorted(model.chat.special_tokens))
    return None


def _with_own_seed(job: Job, index: int) -> Job:
    """Give each sequence of a seeded request another seed, or they would all be the same."""
    if not index or job.sampling.seed is None:
        return job
    return structs.replace(job, sampling=structs.replace(job.sampling, seed=(job.sampling.seed + index) % SEED_RANGE))

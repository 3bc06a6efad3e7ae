"""Runs jobs on a remote engine. Each job is one task, which has one connection open at a time."""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path

from msgspec import structs

from tabby_backends.remote.client import Client, back_off, read_body
from tabby_backends.remote.engine_apis import EngineApi, UnknownEngine
from tabby_backends.remote.failures import (
    DisconnectedError,
    RefusedRequestError,
    RemoteError,
    TooManyTokensError,
    describe_for_log,
)
from tabby_backends.remote.image_routes import Call, ImageRoute
from tabby_backends.remote.llama_server import LlamaServer
from tabby_backends.remote.llama_slots import Lease, LlamaSlots
from tabby_backends.remote.monitor import EngineIdentity, EngineMonitor
from tabby_backends.remote.prompt_text import PromptWriter
from tabby_backends.remote.settings import RemoteSettings
from tabby_backends.remote.stream_reader import CompletionStreamReader
from tabby_core.api import (
    IMAGE_TYPES,
    ApiError,
    Attachment,
    ContextOverflowError,
    Done,
    Engine,
    EngineError,
    Job,
    JsonObject,
    ModelFacts,
    Output,
)

logger = logging.getLogger(__name__)

_GUESSED_CONTEXT_LENGTH = 131_072  # an engine with less room either cuts this down or says how much it has
_BYTES_IN_A_TOKEN = 4  # a rough average
_SECONDS_FOR_LATE_REFUSAL = 0.5  # vLLM sends 200 first, and some refusals as the first event


class _Delivery:
    """Gives a job's error to `submit` until the job is accepted, and to its output from then on."""

    def __init__(self, output: Output) -> None:
        self.output = output
        self.accepted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def accept(self) -> None:
        if not self.accepted.done():
            self.accepted.set_result(None)

    def end(self, result: Done | ApiError) -> None:
        if isinstance(result, ApiError) and not self.accepted.done():
            self.accepted.set_exception(result)
        else:
            self.accept()
            self.output.put(result)


class RemoteEngine(Engine):
    """Sends each job to the engine as one streamed request. It runs on the event loop."""

    device = "remote"
    gives_logprobs = True
    # These are assumed until the engine first answers, so a job that needs one gets a 503 and is not called invalid.
    samplers = EngineApi.samplers
    constraints = EngineApi.constraints

    def __init__(self, folder: Path, facts: ModelFacts, settings: RemoteSettings) -> None:
        self.context_length = settings.max_seq_len
        self._set_batch_size(settings.max_batch_size)
        self._facts = facts
        self._settings = settings
        self._engine_api: EngineApi = UnknownEngine(facts)
        self._client = Client(settings)
        self._writer = PromptWriter(folder, facts)
        self._image_route: ImageRoute | None = None
        self._slots: LlamaSlots | None = None
        self.media_types = IMAGE_TYPES if facts.image_placeholder else frozenset()
        self._tasks: set[asyncio.Task[Done]] = set()
        self._closed = False
        self._monitor = EngineMonitor(self._client, folder.name, settings, self._adopt, facts)
        self._monitor.start()

    async def submit(self, job: Job, output: Output) -> None:
        if self._closed:
            raise _unloaded()
        delivery = _Delivery(output)
        task = asyncio.create_task(self._run(job, delivery))
        self._tasks.add(task)
        self._monitor.open_jobs += 1
        task.add_done_callback(partial(self._finish, delivery))
        output.on_cancel = task.cancel
        if output.cancelled:
            task.cancel()
        try:
            await delivery.accepted
        except asyncio.CancelledError:
            task.cancel()
            raise

    def media_ids(self, attachment: Attachment) -> list[int]:
        """Return ids that only keep the image's room. Each engine gets its own marker in their place."""

        async def count() -> int:
            model = await self._monitor.model_name()
            return await self._route_for_images().count(attachment, model)

        return [0] * asyncio.run(count())

    def fault(self) -> str | None:
        return self._monitor.fault

    async def close(self) -> None:
        self._closed = True
        self._monitor.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _adopt(self, identity: EngineIdentity) -> None:
        self._engine_api = identity.engine_api(self._facts)
        self.context_length = self._settings.max_seq_len or identity.context_length
        self._set_batch_size(self._settings.max_batch_size or identity.slots)
        self.samplers = identity.engine_api.samplers
        self.constraints = frozenset() if self._settings.remote_grammar == "none" else identity.engine_api.constraints
        self.grammar_syntax = identity.grammar_syntax
        if identity.engine_api is not LlamaServer:  # the others keep cache scopes apart by themselves
            self._slots = None
        elif self._slots is None or self._slots.size != identity.slots:
            self._slots = LlamaSlots(self._client, identity.slots)
        self.why_no_vision = identity.vision.why_not
        route = identity.vision.route
        self._image_route = route(self._client, self._facts, self._writer) if route else None
        self.media_types = frozenset() if self.why_no_vision else IMAGE_TYPES

    def _set_batch_size(self, size: int | None) -> None:
        self.max_batch_size = size or 1
        self.has_fixed_batch = bool(size)

    def _route_for_images(self) -> ImageRoute:
        if self._image_route is None or self.why_no_vision:
            raise ApiError(f"This model cannot read images: {self.why_no_vision}.", code="unsupported_content")
        return self._image_route

    def _finish(self, delivery: _Delivery, task: asyncio.Task[Done]) -> None:
        self._tasks.discard(task)
        self._monitor.open_jobs -= 1
        if delivery.output.cancelled:
            delivery.accept()  # Nobody wants the result, so `submit` must return and not raise.
        if task.cancelled():
            delivery.end(_unloaded())  # nobody reads this if the job's own reader cancelled it
        elif (error := task.exception()) is None:
            self._monitor.generated_at = time.monotonic()
            delivery.end(task.result())
        elif isinstance(error, ApiError):
            if isinstance(error, EngineError):
                self._monitor.note_failure(error)
            delivery.end(error)
        else:
            logger.error("A remote job failed", exc_info=error)
            delivery.end(EngineError("The remote backend failed. The server's log has the cause."))

    async def _run(self, job: Job, delivery: _Delivery) -> Done:
        """Send the job, and retry only before its first token. A later try would contradict what the client has."""
        output = delivery.output
        max_tokens = job.max_tokens
        retries = 0
        while True:
            reader = None
            try:
                model = await self._monitor.model_name()
                prompt = job.prompt if job.media else await self._encode(job.prompt, model)
                if isinstance(prompt, str):
                    max_tokens = self._clamp(max_tokens, prompt_tokens=None)
                    # The engine counts a text only at the end, which a reply that the server stops never reaches.
                    output.prompt_tokens = len(prompt.encode()) // _BYTES_IN_A_TOKEN + 1
                else:
                    max_tokens = self._clamp(max_tokens, prompt_tokens=len(prompt))
                    output.prompt_tokens = len(prompt)
                if job.constraint:  # an engine may silently ignore one that it cannot enforce
                    await self._engine_api.verify(job.constraint, partial(self._trial, job, model), job.cache_scope)
                body = self._engine_api.request(job, prompt, max_tokens) | {"model": model}
                call = await self._call(job, body)
                stop_texts = self._engine_api.stop_texts(job)
                reader = CompletionStreamReader(
                    job, stop_texts, output, self._client.refusal, delivery.accept, call.decode
                )
                async with self._lease(job, prompt) as lease:
                    call.body.update(lease.fields)
                    try:
                        await self._stream(call, reader, delivery)
                    finally:
                        lease.generated = reader.tokens
                return reader.done()
            except TooManyTokensError as error:
                max_tokens = error.shrink(max_tokens or 0)
                if (reader and reader.tokens) or max_tokens < 1:
                    raise
            except DisconnectedError:
                if (reader and reader.tokens) or retries == self._settings.remote_retries:
                    raise
                await back_off(retries)
                retries += 1
            except (RefusedRequestError, RemoteError) as error:
                if not (reader and job.grammar) or reader.tokens:  # no grammar was sent, or the engine took it
                    raise
                # The server checks the reply in any case, so a grammar that the engine refuses need not fail it.
                logger.warning("A request is sent again without its grammar: %s", describe_for_log(error))
                job = structs.replace(job, grammar=None)
                self._monitor.doubt_grammar()

    def _lease(self, job: Job, prompt: list[int] | str) -> AbstractAsyncContextManager[Lease]:
        """Reserve one of llama-server's slots, to keep cache scopes apart. For other engines, the lease is empty."""
        return self._slots.lease(job, prompt) if self._slots else nullcontext(Lease())

    async def _trial(self, job: Job, model: str, body: JsonObject) -> str:
        """Return the answer to a small request on this job's behalf. It replaces a slot's prompt like any other."""
        async with self._lease(job, prompt="") as lease:
            return await self._client.complete(body | lease.fields | {"model": model})

    async def _call(self, job: Job, body: JsonObject) -> Call:
        route = self._route_for_images() if job.media else self._image_route
        if route and (job.media or route.serves_every_job):
            return await route.call(job, body)
        return Call(f"{self._client.api}/completions", body)

    async def _encode(self, prompt: list[int] | str, model: str) -> list[int] | str:
        """Have the engine encode text. SGLang and llama-server would put a BOS before text that has one already."""
        body = self._engine_api.tokenize_request(prompt) if isinstance(prompt, str) else None
        if body is None:
            return prompt
        ids = await self._client.tokenize(body | {"model": model})
        return prompt if ids is None else ids

    def _clamp(self, max_tokens: int | None, prompt_tokens: int | None) -> int:
        """Return the `max_tokens` to send: what was asked for, but at most the room that the prompt leaves."""
        if self.context_length is None:
            return max_tokens or self._facts.context_length or _GUESSED_CONTEXT_LENGTH
        room = self.context_length - (prompt_tokens or 0)
        if room < 1:
            raise ContextOverflowError(prompt_tokens, self.context_length)
        return min(max_tokens or room, room)

    async def _stream(self, call: Call, reader: CompletionStreamReader, delivery: _Delivery) -> None:
        key = reader.job.conversation_key
        headers = {"X-Session-ID": key} if key else None  # vllm-router chooses a replica by this header
        async with self._client.request(call.path, call.body, headers) as response:
            if response.status != 200:
                raise self._client.refusal(await read_body(response), response.status)
            # The first event accepts the job. If that is slow to come, a refusal is no longer waited for.
            patience = asyncio.get_running_loop().call_later(_SECONDS_FOR_LATE_REFUSAL, delivery.accept)
            try:
                while data := await response.content.readany():
                    if reader.feed(data):  # the stream is over
                        break
                    await delivery.output.room()  # waits while our client is far behind
            finally:
                patience.cancel()


def _unloaded() -> EngineError:
    return EngineError("The model was unloaded.", status=503)

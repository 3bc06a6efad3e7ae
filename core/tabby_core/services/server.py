"""The server's services, as the routes hook hands them to plugins."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from tabby_core.api import (
    ApiError,
    Diagnosis,
    Embeddings,
    Event,
    Fault,
    FinishedRequest,
    Generation,
    GenerationRequest,
    Mark,
    Prompt,
    Ranking,
    RawPrompt,
    Tool,
)
from tabby_core.config.layers import Configuration
from tabby_core.generation import embedding
from tabby_core.generation.decoder import text_of
from tabby_core.generation.pipeline import Pipeline
from tabby_core.generation.preparation import raw_prompt
from tabby_core.generation.sampling import check_token_ids
from tabby_core.runtime.threads import run_in_worker, widen_default_executor
from tabby_core.services import diagnosis
from tabby_core.services.key_limits import LimitedRegistry
from tabby_core.services.lifespans import running_lifespans
from tabby_core.services.models import ServerModels
from tabby_core.syntax.parser.logged import parse_events

_SHORT_TEXT = 2048  # a text of fewer characters is encoded in less time than a worker takes to wake


class ServerServices:
    """The server's implementation of `api.Services`. It is used on the event loop."""

    def __init__(self, config: Configuration) -> None:
        self.config = config
        self.registry = LimitedRegistry(config)
        self.pipeline = Pipeline(config, self.registry)
        self.models = ServerModels(self.registry, self.pipeline, config)
        providers = config.plugins.search_providers(config)
        self.search_providers = [provider for provider in providers if provider.unavailable() is None]

    async def generate(self, request: GenerationRequest) -> Generation:
        (generation,) = await self.pipeline.start(request)
        return generation

    async def generate_many(self, requests: Sequence[GenerationRequest], count: int = 1) -> list[Generation]:
        total = len(requests) * count
        limit = self.config.limits.max_choices
        if total > limit:
            raise ApiError(f"n asks for {total} choices, and the limit is {limit} (limits.max_choices)", param="n")
        return [generation for request in requests for generation in await self.pipeline.start(request, count)]

    async def embed(self, inputs: Sequence[list[int] | str], model: str = "", *, prompt_name: str = "") -> Embeddings:
        return await embedding.embed(self.pipeline, inputs, model, prompt_name)

    async def rank(self, query: str, documents: Sequence[str], model: str = "") -> Ranking:
        return await embedding.rank(self.pipeline, query, documents, model)

    async def prompt(self, request: GenerationRequest) -> Prompt:
        return await self.pipeline.prompt(request)

    async def tokenize(self, prompt: RawPrompt, model: str = "") -> list[int]:
        async with self.registry.using(model) as (loaded, _):
            loaded.token_tables()  # raises if the model has no tokenizer
            is_short = sum(len(span.text) for span in prompt.spans) < _SHORT_TEXT
            encode = partial(raw_prompt, prompt, loaded)
            encoded = encode() if is_short else await run_in_worker(encode)
            return encoded.token_ids or []

    async def detokenize(self, token_ids: Sequence[int], model: str = "", *, special_tokens: bool = True) -> str:
        async with self.registry.using(model) as (loaded, _):
            token_tables = loaded.token_tables()
            pieces = token_tables.tokenizer.pieces if special_tokens else token_tables.visible_pieces

            def decode() -> str:
                check_token_ids(token_ids, loaded, "tokens")
                return text_of(token_ids, pieces)

            return await run_in_worker(decode)

    async def token_bytes(self, token_ids: Sequence[int], model: str = "") -> list[bytes]:
        async with self.registry.using(model) as (loaded, _):
            pieces = loaded.token_tables().tokenizer.pieces
            check_token_ids(token_ids, loaded, "tokens")
            return [pieces[id_] for id_ in token_ids]

    async def parse(self, output: str, tools: Sequence[Tool], model: str = "") -> list[Event]:
        async with self.registry.using(model) as (loaded, _):
            style = loaded.chat.style
            # Without tools, the parser gets None and reads calls of any name. With an empty list it would read none.
            work = partial(parse_events, output, style.format, style.extractor, tools or None, trace=True)
            return await run_in_worker(work)

    async def diagnose(self, output: str, request: GenerationRequest, *, cut_off: bool = False) -> Diagnosis:
        async with self.pipeline.using(request) as (filtered, loaded, _):
            limits = self.config.limits
            formats = self.config.plugins.formats.values()
            work = partial(diagnosis.diagnose, output, filtered.request, loaded, limits, formats, cut_off=cut_off)
            return await run_in_worker(work, compiles_grammars=True)

    async def mark_prompt(self, prompt: Prompt, model: str = "") -> list[Mark]:
        # A reload of the model may be waiting for the caller's own generation, so this must not wait for the reload.
        if self.registry.may_use(model) and (held := self.registry.in_memory(model)):
            return await run_in_worker(lambda: diagnosis.mark_prompt(prompt, held))
        async with self.registry.using(model, "generate") as (loaded, _):
            return await run_in_worker(lambda: diagnosis.mark_prompt(prompt, loaded))

    async def check_tools(self, tools: Sequence[Tool]) -> list[Fault]:
        return await run_in_worker(lambda: diagnosis.check_tools(tools), compiles_grammars=True)

    def subscribe(self, listener: Callable[[FinishedRequest], None]) -> None:
        self.pipeline.listeners.append(listener)

    def create_filters(self) -> None:
        """Ask the plugins for their request filters, through which every later request passes."""
        self.pipeline.filters = self.config.plugins.request_filters(self)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enter the plugins' lifespans. When the block ends, leave them, and then close the models."""
        widen_default_executor()
        try:
            async with running_lifespans(self.config.plugins.lifespans(self)):
                self.pipeline.filters = self.config.plugins.working_filters()
                yield
        finally:
            await self.registry.close()
            await self.pipeline.generation_log.flush()


@asynccontextmanager
async def open_services(config: Configuration) -> AsyncIterator[ServerServices]:
    """Give a command the services without a server. Each model loads when it is first used."""
    services = ServerServices(config)
    services.create_filters()
    services.registry.start_on_demand()
    async with services.running():
        yield services

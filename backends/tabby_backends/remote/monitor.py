"""Keeps track of what is at an engine's address, and whether it is well.

It polls on a thread of its own, because a model loads away from the event loop, and `/health` must be right even when
no request comes. A look is one round of questions to the engine.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from msgspec import Struct, field, structs

from tabby_backends.remote import probes
from tabby_backends.remote.client import Client
from tabby_backends.remote.engine_apis import EngineApi, GrammarSyntax, Sglang, UnknownEngine, Vllm
from tabby_backends.remote.failures import DisconnectedError, describe_for_log
from tabby_backends.remote.image_routes import IMAGE_ROUTES, Vision
from tabby_backends.remote.llama_server import LlamaServer
from tabby_backends.remote.settings import RemoteSettings
from tabby_core.api import ApiError, EngineError, ModelFacts, SetupError

logger = logging.getLogger(__name__)

SECONDS_WHILE_WELL = 5.0
SECONDS_WHILE_FAULTY = 0.5
SECONDS_OF_QUIET = 15.0  # after this long without a job, the engine must show that it still generates
_SECONDS_FOR_FIRST_LOOK = 1.0
_ENGINE_APIS: list[type[EngineApi]] = [Vllm, Sglang, LlamaServer]
_BY_NAME = {engine_api.name: engine_api for engine_api in _ENGINE_APIS}
_BY_OWNER = {engine_api.owner: engine_api for engine_api in _ENGINE_APIS}
_UNKNOWN_VISION = Vision("its remote engine is of unknown kind, and /v1/completions takes no images: set remote_engine")
_REFUSED_QUESTION = Vision("its remote engine would not say whether it reads images")


class EngineIdentity(Struct, frozen=True):
    """What was found at the engine's address."""

    engine_api: type[EngineApi]
    model: str
    context_length: int | None
    grammar_syntax: GrammarSyntax | None = None
    vision: Vision = _UNKNOWN_VISION
    slots: int | None = None  # how many requests it runs at once, if it says so


class _Sizes(Struct):
    n_ctx: int | None = None  # of one slot


class _Card(Struct):  # an entry of /v1/models
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class _Cards(Struct):
    data: list[_Card]


class _Props(Struct):
    default_generation_settings: _Sizes = field(default_factory=_Sizes)
    total_slots: int | None = None


class EngineMonitor:
    """Polls one engine on a thread of its own. It calls `on_identity` whenever what it finds has changed."""

    def __init__(
        self,
        client: Client,
        name: str,
        settings: RemoteSettings,
        on_identity: Callable[[EngineIdentity], None],
        facts: ModelFacts,
    ) -> None:
        self.identity: EngineIdentity | None = None  # the last that was seen
        self.fault: str | None = "The remote engine has not answered yet."
        self.open_jobs = 0  # while there are any, the engine need not show that it generates
        self.generated_at = time.monotonic()  # when the engine last showed that it generates
        self._client = client
        self._name = name
        self._settings = settings
        self._on_identity = on_identity
        self._facts = facts
        self._generates = settings.task not in ("embed", "rank")
        self._seconds_for_token = 3 * settings.remote_connect_timeout  # the timeout of a check that generates one
        self._knows_grammar = False  # whether `identity.grammar_syntax` can be kept without a new trial
        self._takes_prompts: bool | None = None  # whether it has the route for raw prompts; None until that is known
        self._cannot_generate = False  # the last check of generation did not pass, so each look repeats it
        self._answered = threading.Event()  # the engine has listed its models, or the first look has ended
        self._looked = threading.Event()  # the first look has ended
        self._wake = threading.Event()  # ends the pause between two looks
        self._stopped = False

    def start(self) -> None:
        """Wait only briefly for the first answer, since an engine that is away must not hold up the server."""
        threading.Thread(target=self._poll, name=f"remote monitor {self._name}", daemon=True).start()
        if self._answered.wait(_SECONDS_FOR_FIRST_LOOK):
            self._looked.wait()
        if self._takes_prompts is False:  # the engine can never serve the model
            self.stop()
            raise SetupError(f"{self._name} cannot be served at {self._client.url}. {self.fault}")

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    async def model_name(self) -> str:
        """Return the engine's own name for the model: from the last look, or from a new one if none has worked."""
        return (self.identity or await self._look()).model

    def note_failure(self, error: EngineError) -> None:
        """Log a request's failure, and check the engine's health at once."""
        logger.warning("A request to %s failed: %s", self._client.url, describe_for_log(error))
        self._wake.set()

    def doubt_grammar(self) -> None:
        """Find out again which grammars the engine takes. It may have been restarted with other flags."""
        self._knows_grammar = False
        self._wake.set()

    async def _look(self, *, check_generation: bool = False) -> EngineIdentity:
        """Ask the engine now, on the caller's event loop. Return what it is, or set `fault` and raise `ApiError`."""
        try:
            async with _in_time("list its models", self._settings.remote_connect_timeout):
                identity = await self._identify()
                is_router = await probes.check_replicas(self._client)
            self._answered.set()
            if self._generates and not self._takes_prompts:
                await self._check_completions(identity)
            if check_generation and self._generates and not is_router:  # A router has just vouched for its replicas.
                await self._check_generation(identity)
        except ApiError as error:
            if error.status == 429 and self.identity:  # busy, which is no fault
                self.fault = None
                return self.identity
            if error.message != self.fault and not self._stopped:
                self._log(logging.WARNING, error)
            self.fault = error.message
            self._knows_grammar = False
            raise
        identity = structs.replace(identity, grammar_syntax=await self._grammar_syntax(identity))
        if identity != self.identity or self.fault:
            self._report(identity)
            self._on_identity(identity)
        self.identity = identity
        self.fault = None
        return identity

    def _poll(self) -> None:
        while not self._stopped:
            self._wake.clear()
            is_quiet = not self.open_jobs and time.monotonic() - self.generated_at > SECONDS_OF_QUIET
            try:
                asyncio.run(self._look(check_generation=is_quiet or self._cannot_generate))
            except ApiError:
                pass  # it is in `fault`
            except Exception:  # out of file descriptors, say: the polling must outlive that
                logger.exception("Could not check on the remote engine of %s", self._name)
            self._answered.set()
            self._looked.set()
            if not self._stopped:
                self._wake.wait(SECONDS_WHILE_FAULTY if self.fault else SECONDS_WHILE_WELL)

    async def _check_completions(self, identity: EngineIdentity) -> None:
        try:
            async with _in_time("answer an empty request", self._settings.remote_connect_timeout):
                self._takes_prompts = await probes.takes_raw_prompts(self._client, identity.model)
        except ApiError as error:  # the engine may only be busy, so the next poll tries again
            self._log(logging.DEBUG, error)
            return
        if not self._takes_prompts:
            raise EngineError(
                f"The remote engine has no route {self._client.api}/completions. The server renders the prompts and "
                "parses the calls itself, so chat completions are not enough. Set remote_url to an engine that takes "
                "raw prompts, such as vLLM, SGLang or llama-server, or let that route through your proxy.",
                status=502,
            )

    async def _check_generation(self, identity: EngineIdentity) -> None:
        self._cannot_generate = True  # it stays so if the check raises
        async with _in_time("generate a token", self._seconds_for_token):
            await probes.check_generation(self._client, identity.engine_api, identity.model)
        self._cannot_generate = False
        self.generated_at = time.monotonic()

    async def _grammar_syntax(self, seen: EngineIdentity) -> GrammarSyntax | None:
        """Return the syntax in which the engine takes grammars, if any: as configured, as known, or by a trial."""
        setting = self._settings.remote_grammar
        previous = self.identity
        if not self._generates or setting == "none":
            return None
        if setting != "auto":
            return setting
        if previous and self._knows_grammar and previous.engine_api is seen.engine_api:
            return previous.grammar_syntax
        try:
            async with _in_time("try a grammar", self._seconds_for_token):
                syntax = await probes.find_grammar_syntax(self._client, seen.engine_api, seen.model)
        except ApiError as error:  # the engine may only be busy, so the next poll tries again
            self._log(logging.DEBUG, error)
            return previous.grammar_syntax if previous else None
        self._knows_grammar = True
        return syntax

    def _report(self, identity: EngineIdentity) -> None:
        description = f"{self._name} at {self._client.url} is {identity.model} ({identity.engine_api.name})"
        setting = self._settings.remote_grammar
        if not self._generates:
            logger.info("%s.", description)
        elif identity.grammar_syntax is None:
            logger.warning("%s. Replies are checked, but get no grammar (remote_grammar: %s).", description, setting)
        else:
            syntax = {"gbnf": "GBNF", "lark": "Lark"}[identity.grammar_syntax]
            logger.info("%s. Replies are held to grammars in %s (remote_grammar: %s).", description, syntax, setting)

    def _log(self, level: int, error: ApiError) -> None:
        logger.log(level, "%s at %s: %s", self._name, self._client.url, describe_for_log(error))

    async def _identify(self) -> EngineIdentity:
        client, settings = self._client, self._settings
        cards = await client.fetch(f"{client.api}/models", _Cards)
        if not (cards and cards.data):
            raise EngineError(f"The remote engine lists no model at {client.api}/models. Check remote_url.", status=502)
        card = self._choose(cards.data)
        engine_api = _BY_NAME.get(settings.remote_engine) or _BY_OWNER.get(card.owned_by, UnknownEngine)
        model = settings.remote_model or card.id
        if engine_api is Vllm and model != card.id:  # the other engines answer to any name
            raise _no_such_model(cards.data)

        context_length = card.max_model_len
        slots = None
        # llama-server lists its models to anyone, so only /props shows that the key is right. That also gives the
        # sizes of its slots, which are those of our model only if it serves no other.
        if engine_api is LlamaServer and len(cards.data) == 1:
            props = await client.fetch(f"{client.root}/props", _Props)
            if props:
                context_length = props.default_generation_settings.n_ctx
                slots = props.total_slots
        vision = await self._vision(engine_api, cards)
        return EngineIdentity(engine_api, model, context_length or None, vision=vision, slots=slots)

    async def _vision(self, engine_api: type[EngineApi], cards: _Cards) -> Vision:
        route = IMAGE_ROUTES.get(engine_api.name)
        if engine_api is LlamaServer and len(cards.data) > 1:  # asking about one of them would load it
            return Vision("a llama-server that serves several models gets no images")
        if route is None or not self._generates:
            return _UNKNOWN_VISION
        try:
            return await route.examine(self._client, self._facts)
        except DisconnectedError:
            raise
        except ApiError as error:  # A proxy may refuse the route, and text must work all the same.
            self._log(logging.DEBUG, error)
            return self.identity.vision if self.identity else _REFUSED_QUESTION

    def _choose(self, cards: list[_Card]) -> _Card:
        """Return the card that `remote_model` names, or else the one named like the model's folder, or the only one."""
        wanted = self._settings.remote_model
        for card in cards:
            short_name = card.id.split("/")[-1]
            is_ours = (card.id == wanted) if wanted else (short_name.lower() == self._name.lower())
            if is_ours:
                return card
        if len(cards) > 1:
            raise _no_such_model(cards)
        return cards[0]


@asynccontextmanager
async def _in_time(task: str, seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise EngineError(f"The remote engine did not {task} in {seconds:g} s.", status=504) from None


def _no_such_model(cards: list[_Card]) -> EngineError:
    names = ", ".join(card.id for card in cards[:20])
    return EngineError(f"Set remote_model to one of the remote engine's models: {names}.", status=502)

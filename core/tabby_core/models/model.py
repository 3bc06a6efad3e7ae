"""A model that is loaded: its spec, its engine and its tokenizer, with what its requests share."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cachetools import LRUCache
from msgspec import structs

from tabby_core.api import ApiError, Engine, Job, ModelFacts, Progress, SetupError
from tabby_core.config.settings import ModelSettings
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.files.tokenizer import tokenizer_for
from tabby_core.models.notices import format_warning
from tabby_core.models.open_jobs import OpenJobs
from tabby_core.models.recent_prompts import RecentPrompts
from tabby_core.models.spec import ModelSpec
from tabby_core.models.token_tables import TokenTables
from tabby_core.runtime.threads import WorkerPool
from tabby_core.speculation import ModelDrafting

logger = logging.getLogger(__name__)

_IMAGES_KEPT = 1024


class Model:
    """Making a `Model` loads the weights, so `LoadedModels` does it on a thread of its own. Requests then share it."""

    def __init__(self, spec: ModelSpec, progress: Progress) -> None:
        plan = spec.plan
        assert plan.backend
        self.spec = spec
        self.tokenizer = tokenizer_for(plan.backend, plan.source, plan.task)
        placeholder = spec.chat.probe.template.image_placeholder if spec.chat.probe else ""
        facts = structs.replace(spec.facts, image_placeholder=placeholder)
        self.engine: Engine = plan.backend.load(plan.source, facts, plan.backend_settings, progress)
        self.drafting: ModelDrafting | None = None  # if the engine speculates
        self.open_jobs = OpenJobs(self.engine)
        # A client sends its whole history with every turn, so each image's media type and ids are kept by its digest.
        self.known_images: LRUCache[bytes, tuple[str, Sequence[int]]] = LRUCache(_IMAGES_KEPT)
        self.image_threads = WorkerPool(2, "measure")  # these wait for the engine to give a new image's ids
        self.recent_prompts = RecentPrompts()
        self.reported_samplers: set[str] = set()  # those that the engine lacks, once the log has said so
        self._has_warned = False  # of unparsed calls
        self._tables_by_chat: dict[ChatSetup | None, TokenTables] = {}

    def prepare(self, data_dir: Path) -> None:
        """Build the tables that requests need. That holds Python's global lock, so no request should have to do it."""
        if self.engine.takes_controller:  # the server masks this engine's tokens, for which it compiles grammars
            if self.tokenizer is None:
                raise SetupError(f"{self.spec.plan.source.folder} has no tokenizer.json, which its backend needs")
            if self.chat.stop_ids:  # a grammar needs a token to end with
                _ = self.token_tables(self.chat).compiler  # reading a cached property builds it
                _ = self.token_tables().compiler
        if self.heals_tokens:
            _ = self.token_tables().by_text
        if self.tokenizer and self.engine.takes_drafter and self.settings.speculation:
            self.drafting = ModelDrafting(self.tokenizer)
        if gigabytes := self.settings.preamble_cache_size:
            self.engine.keep_preambles(data_dir / "preambles", int(gigabytes * 1e9))

    @property
    def name(self) -> str:
        return self.spec.plan.name

    @property
    def settings(self) -> ModelSettings:
        return self.spec.plan.settings

    @property
    def facts(self) -> ModelFacts:
        return self.spec.facts

    @property
    def chat(self) -> ChatSetup:
        return self.spec.chat

    @property
    def media_types(self) -> frozenset[str]:
        return frozenset() if self.spec.plan.backend_settings.vision is False else self.engine.media_types

    @property
    def heals_tokens(self) -> bool:
        """Whether token healing works, in which the model must write the text of a prompt's last tokens again."""
        return self.tokenizer is not None and (self.engine.takes_controller or self.engine.grammar_syntax is not None)

    def chat_for(self, template_name: str | None) -> ChatSetup:
        """Return the setup for a request, which may name a template. This blocks if that is new to the model."""
        try:
            return self.spec.templates.chat(template_name) if template_name else self.chat
        except SetupError as error:
            raise ApiError(str(error), param="prompt_template") from None

    def token_tables(self, chat: ChatSetup | None = None) -> TokenTables:
        """Return the token tables for prompts of this template, or with None for raw prompts."""
        if self.tokenizer is None:
            raise ApiError(f"the model '{self.name}' has no tokenizer: put its tokenizer.json in its folder")
        if chat not in self._tables_by_chat:
            self._tables_by_chat[chat] = TokenTables(self.tokenizer, self.facts, chat or self.chat, raw=chat is None)
        return self._tables_by_chat[chat]

    def fault(self) -> str | None:
        return "its engine has stopped answering" if self.open_jobs.stalled else self.engine.fault()

    async def probe(self) -> None:
        """Ask a stalled engine for one token. If it comes, `open_jobs` sees that the engine is back."""
        output = self.open_jobs.open()
        try:
            with suppress(ApiError):
                prompt = self.tokenizer.encode_plain("Hello") if self.tokenizer else "Hello"
                await self.engine.submit(Job(prompt=prompt, max_tokens=1), output)
                await output.take()
        finally:
            self.open_jobs.close(output)

    def warn_of_unparsed_calls(self, chat: ChatSetup) -> None:
        """Say once, at the first request with tools, that nothing reads this model's calls."""
        if chat is self.chat and not self._has_warned and (warning := format_warning(self.spec)):
            self._has_warned = True
            logger.warning("A request has tools. %s", warning)

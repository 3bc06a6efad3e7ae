"""One model: its facts, tokenizer, templates, presets and engine."""

import dataclasses
import logging
import threading
from contextlib import suppress
from typing import Any

from msgspec import structs

from tabby_core.api import ApiError, Backend, Engine, Job, ModelFacts, Progress, SetupError, Tokenizer
from tabby_core.config.layers import Configuration
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.files.tokenizer import read_tokenizer
from tabby_core.models.known_images import KnownImages
from tabby_core.models.notices import keys_of_other_backends, overridden_detections
from tabby_core.models.open_jobs import OpenJobs
from tabby_core.models.plan import ModelPlan
from tabby_core.models.presets import Preset, configured_preset, recommended_preset
from tabby_core.models.templates import Templates
from tabby_core.models.token_tables import TokenTables
from tabby_core.plugins.loading import Plugins
from tabby_core.speculation import ModelDrafting

logger = logging.getLogger(__name__)


class Model:
    """A model that `LoadedModels` makes and then loads, each on a thread of its own. Requests share it afterwards.

    Making it reads the small files and finds their mistakes. `load` then loads the weights.
    """

    engine: Engine

    def __init__(self, plan: ModelPlan, config: Configuration, plugins: Plugins, *, may_download: bool = True) -> None:
        self.name = plan.name
        self.plan = plan
        self.settings = plan.settings
        self.facts: ModelFacts = plan.facts(may_download=may_download)
        self.tokenizer: Tokenizer | None = None
        self.drafting: ModelDrafting | None = None  # if the engine speculates
        self.open_jobs = OpenJobs()
        self.known_images = KnownImages()
        self.preset: Preset = configured_preset(plan.settings)
        self.recommended = recommended_preset(self.facts.sampling, self.name)  # applies where the preset is silent
        self.template_name = plan.settings.prompt_template
        self.reported_samplers: set[str] = set()  # those that the log has said the engine lacks
        self._has_warned = False
        self._plugins = plugins
        self._render_seconds = config.limits.max_render_seconds
        self._templates = Templates(plugins, plan.source.folder, self.facts)
        self._chats: dict[tuple[str | None, str | None], ChatSetup] = {}
        self._tables_by_chat: dict[ChatSetup | None, TokenTables] = {}
        self._lock = threading.Lock()
        self.chat = self.chat_with(self.template_name)

    def rename(self, name: str) -> None:
        self.name, self.plan = name, dataclasses.replace(self.plan, name=name)

    def fetch(self) -> Backend[Any]:
        """Return the backend once it is known to be able to run, and all the files that it needs are on disk."""
        plan, backend = self.plan, self.plan.backend
        if backend is None:
            found = ", ".join(plan.source.files[:8]) or "no files"
            raise SetupError(
                f"no backend can load {plan.source.folder} (it has {found}); for an engine elsewhere, set remote_url"
            )
        if reason := backend.unavailable():
            raise SetupError(f"the {backend.name} backend is unavailable: {reason}")
        if files := plan.needed_files():
            plan.location.fetch(files)
            plan.location.mark_whole()
        return backend

    def load(self, progress: Progress) -> None:
        plan, backend = self.plan, self.fetch()
        # An embedding engine tokenizes for itself, so its tokenizer may be of a kind that the core cannot read.
        with suppress(*() if plan.task == "generate" else (SetupError,)):
            self.tokenizer = backend.read_tokenizer(plan.source) or read_tokenizer(plan.source.folder)
        placeholder = self.chat.probe.template.image_placeholder if self.chat.probe else ""
        facts = structs.replace(self.facts, image_placeholder=placeholder)
        self.engine = backend.load(plan.source, facts, plan.backend_settings, progress)
        if self.tokenizer is None and self.engine.takes_controller:
            raise SetupError(f"{plan.source.folder} has no tokenizer.json, which the {backend.name} backend needs")
        if self.engine.takes_controller and self.chat.stop_ids:
            # Building a grammar's token table holds Python's global lock, so no request should have to do it.
            _ = self.token_tables(self.chat).compiler, self.token_tables().compiler
        if self.tokenizer and self.engine.takes_drafter and self.settings.speculation:
            self.drafting = ModelDrafting(self.tokenizer)
        self._report()

    @property
    def media_types(self) -> frozenset[str]:
        return frozenset() if self.plan.backend_settings.vision is False else self.engine.media_types

    def chat_with(self, template_name: str | None) -> ChatSetup:
        sources = self._templates.sources(template_name)
        with self._lock:
            if sources not in self._chats:
                chat = ChatSetup(
                    self._plugins, self.facts, self.settings, self.plan.switches, sources, self._render_seconds
                )
                if self.plan.task == "generate" and chat.ignores_messages:
                    raise SetupError(
                        f"the chat template of {self.name} never prints the user's text, so the model could not see "
                        f"it. The template begins {chat.source!r:.60}. Set prompt_template to another, such as chatml."
                    )
                self._chats[sources] = chat
            return self._chats[sources]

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

    def format_warning(self) -> str | None:
        if not self.chat.style.unmatched:
            return None
        return (
            f"The template of {self.name} defines tools, but no format matches it and none could be derived, so its "
            "calls are not parsed. Set tool_format, reasoning_start_token and reasoning_end_token in config.yml or its "
            "tabby_config.yml, or write a plugin with: tabby-core new-plugin format NAME. To see what could not be "
            f"read, run: tabby-core inspect {self.plan.source.folder}"
        )

    def warn_of_unparsed_calls(self, chat: ChatSetup) -> None:
        """Say once, at the first request with tools, that nothing reads this model's calls."""
        if chat is self.chat and not self._has_warned and (warning := self.format_warning()):
            self._has_warned = True
            logger.warning("A request has tools. %s", warning)

    def _report(self) -> None:
        if "generate" not in self.engine.tasks:
            logger.info("%s is a model to %s with", self.name, " and ".join(sorted(self.engine.tasks)))
            return
        for notice in keys_of_other_backends(self.plan, self._plugins):
            logger.warning("%s", notice)
        if self.media_types:
            logger.info("%s reads images", self.name)
        elif self.plan.backend_settings.vision is True:
            logger.warning("vision is true, but %s has no vision on this backend", self.name)
        for adapter in self.plan.source.adapters:
            logger.info("%s has the LoRA adapter %s, scaled by %g", self.name, adapter.name, adapter.scaling)
        logger.info("Response parsing: %s for %s", self.chat.style.summary(), self.name)
        if warning := self.format_warning():
            logger.warning("%s", warning)
        for notice in overridden_detections(self.plan, self.facts, self.chat, self._plugins):
            logger.info("For %s, %s. Remove the key to have that detected.", self.name, notice)

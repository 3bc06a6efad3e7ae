"""Finds a model's chat template: its default one, or the one that `prompt_template` names."""

import threading
from pathlib import Path

from tabby_core.api import ModelFacts, SetupError
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.files.folder import read_text
from tabby_core.models.plan import ModelPlan
from tabby_core.plugins.loading import Plugins
from tabby_core.prompt.template import BUNDLED
from tabby_core.runtime.spelling import suggestion

TEMPLATES_DIR = Path("templates")
SUFFIX = ".jinja"


def shared_templates(plugins: Plugins) -> dict[str, Path]:
    """Return the templates that any model may use. Those in `TEMPLATES_DIR` override the formats' and the core's."""
    of_formats = {name: file for format_ in plugins.formats.values() for name, file in format_.templates.items()}
    return BUNDLED | of_formats | _files_in(TEMPLATES_DIR, with_subfolders=True)


class Templates:
    """The templates that one model can use. Worker threads share it."""

    def __init__(self, plugins: Plugins, plan: ModelPlan, facts: ModelFacts, render_seconds: float) -> None:
        self._plugins = plugins
        self._plan = plan
        self._facts = facts
        self._render_seconds = render_seconds
        self._chats: dict[tuple[str | None, str | None], ChatSetup] = {}
        self._lock = threading.Lock()

    def chat(self, name: str | None) -> ChatSetup:
        """Return the model's setup with the named template, or with its own for None."""
        sources = self._sources(name)
        with self._lock:
            if sources not in self._chats:
                chat = ChatSetup(self._plugins, self._plan, self._facts, sources, self._render_seconds)
                if self._plan.task == "generate" and chat.ignores_messages:
                    raise SetupError(
                        f"the chat template of {self._plan.name} never prints the user's text, so the model could not "
                        f"see it. The template begins {chat.source!r:.60}. Set prompt_template to another, such as "
                        "chatml."
                    )
                self._chats[sources] = chat
            return self._chats[sources]

    def _sources(self, name: str | None) -> tuple[str | None, str | None]:
        """Return the source of the template to use, and of the model's separate one for requests without tools."""
        of_model = self._facts.chat_templates
        if name is not None:
            return self._named_source(name), None
        if "tool_use" in of_model:  # Hugging Face's name for a template that is only for tools
            return of_model["tool_use"], of_model.get("default")
        source = of_model.get("default") or next(iter(of_model.values()), None)
        # Some GGUF files have only the name of a template in place of its text.
        if source and (shared_file := shared_templates(self._plugins).get(source.strip())):
            source = read_text(shared_file)
        return source, None

    def _named_source(self, name: str) -> str:
        """The name is looked up in a listing and never used as a path, so it cannot reach outside the folders."""
        in_folder = _files_in(self._plan.source.folder)
        known: dict[str, Path | str] = {**shared_templates(self._plugins), **in_folder, **self._facts.chat_templates}
        wanted = name.lower().removeprefix(f"{TEMPLATES_DIR}/").removesuffix(SUFFIX)
        for key, template in known.items():
            if key.lower() == wanted:
                return read_text(template) if isinstance(template, Path) else template
        listed = ", ".join(sorted(known))
        raise SetupError(f"prompt_template {name!r:.80} is not one of {listed}{suggestion(wanted[:80], known)}")


def _files_in(folder: Path, *, with_subfolders: bool = False) -> dict[str, Path]:
    files = sorted((folder.rglob if with_subfolders else folder.glob)(f"*{SUFFIX}"))
    return {file.relative_to(folder).as_posix().removesuffix(SUFFIX): file for file in files}

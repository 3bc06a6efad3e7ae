"""A model as its small files and its config describe it, without its weights."""

from dataclasses import dataclass

from msgspec import UNSET, UnsetType

from tabby_core.api import ModelFacts
from tabby_core.config.layers import Configuration
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.plan import ModelPlan, require_available
from tabby_core.models.presets import Preset, configured_preset, recommended_preset
from tabby_core.models.templates import Templates
from tabby_core.plugins.loading import Plugins


@dataclass(frozen=True)
class Choices:
    """What an admin has switched to while a model was loaded. What is `UNSET` follows the model's keys."""

    template_name: str | UnsetType | None = UNSET  # None is the model's own template
    preset: Preset | UnsetType = UNSET


@dataclass(frozen=True)
class ModelSpec:
    """All that listing, inspecting and loading a model need. An admin's switch makes a new one."""

    plan: ModelPlan
    facts: ModelFacts
    templates: Templates
    chat: ChatSetup  # with the template that `template_name` names
    configured_preset: Preset
    recommended: Preset  # the model's own samplers, which apply where the preset is silent
    choices: Choices = Choices()

    @property
    def template_name(self) -> str | None:
        return self.plan.settings.prompt_template if self.choices.template_name is UNSET else self.choices.template_name

    @property
    def preset(self) -> Preset:
        return self.configured_preset if self.choices.preset is UNSET else self.choices.preset

    @classmethod
    def read(cls, plan: ModelPlan, config: Configuration, *, may_download: bool = True) -> "ModelSpec":
        """Read the model's small files, and raise `SetupError` for a mistake in them. This blocks."""
        facts = plan.facts(may_download=may_download)
        preset = configured_preset(plan.settings)
        recommended = recommended_preset(facts.sampling, plan.name)
        templates = Templates(config.plugins, plan, facts, config.limits.max_render_seconds)
        return cls(plan, facts, templates, templates.chat(plan.settings.prompt_template), preset, recommended)

    def fetch(self, plugins: Plugins) -> None:
        """Raise `SetupError` unless a backend can run the model. Then download the files that it needs."""
        plan = self.plan
        require_available(plan.require_backend(plugins))
        if files := plan.needed_files():
            plan.location.fetch(files)
            plan.location.mark_whole()

"""A model as its small files and its config describe it, without its weights."""

from dataclasses import dataclass

from tabby_core.api import ModelFacts, SetupError
from tabby_core.config.layers import Configuration
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.plan import ModelPlan, require_available
from tabby_core.models.presets import Preset, configured_preset, recommended_preset
from tabby_core.models.templates import Templates
from tabby_core.plugins.loading import Plugins


@dataclass(frozen=True)
class ModelSpec:
    """All that listing, inspecting and loading a model need. An admin's switch makes a new one."""

    plan: ModelPlan
    facts: ModelFacts
    templates: Templates
    template_name: str | None
    chat: ChatSetup  # with that template
    preset: Preset
    recommended: Preset  # the model's own samplers, which apply where the preset is silent

    @classmethod
    def read(cls, plan: ModelPlan, config: Configuration, *, may_download: bool = True) -> "ModelSpec":
        """Read the model's small files, and raise `SetupError` for a mistake in them. This blocks."""
        facts = plan.facts(may_download=may_download)
        template_name = plan.settings.prompt_template
        preset = configured_preset(plan.settings)
        recommended = recommended_preset(facts.sampling, plan.name)
        templates = Templates(config.plugins, plan, facts, config.limits.max_render_seconds)
        return cls(plan, facts, templates, template_name, templates.chat(template_name), preset, recommended)

    def fetch(self, plugins: Plugins) -> None:
        """Raise `SetupError` unless a backend can run the model. Then download the files that it needs."""
        plan = self.plan
        if plan.backend is None:
            first_files = ", ".join(plan.source.files[:8]) or "no files"
            hint = plugins.left_out_note("tabby_backends") or "; for an engine elsewhere, set remote_url"
            raise SetupError(f"no backend can load {plan.source.folder} (it has {first_files}){hint}")
        require_available(plan.backend)
        if files := plan.needed_files():
            plan.location.fetch(files)
            plan.location.mark_whole()

"""The services with which an admin switches a loaded model's template, preset and adapters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from tabby_core.api import ApiError, JsonObject, ModelInfo, SetupError
from tabby_core.config.entries import Entries, Entry
from tabby_core.config.layers import Configuration
from tabby_core.models.description import describe_loaded
from tabby_core.models.files.adapters import adapter_names
from tabby_core.models.model import Model
from tabby_core.models.presets import preset_files, preset_of, read_preset
from tabby_core.models.templates import shared_templates
from tabby_core.runtime.threads import run_in_worker
from tabby_core.services.key_limits import LimitedRegistry


class Switching:
    """The part of `ServerModels` that changes a loaded model. In each method, `name` is that model's name."""

    def __init__(self, registry: LimitedRegistry, config: Configuration) -> None:
        self._registry = registry
        self._config = config

    def templates(self) -> list[str]:
        return sorted(shared_templates(self._config.plugins))

    async def switch_template(self, template: str | None, name: str = "") -> None:
        async with self._registry.using(name) as (model, _):
            with as_bad_request():
                chat = await run_in_worker(lambda: model.spec.templates.chat(template))
            model.spec = replace(model.spec, chat=chat, choices=replace(model.spec.choices, template_name=template))

    def presets(self) -> list[str]:
        return sorted(preset_files())

    def preset(self, name: str = "") -> tuple[str | None, JsonObject]:
        info = describe_loaded(self._registry.find(name))
        return info.preset_name, info.preset_overrides

    def switch_preset(self, preset: str | JsonObject | None, name: str = "") -> None:
        with as_bad_request():
            chosen = preset_of(preset) if isinstance(preset, dict) else read_preset(preset)
        model = self._registry.find(name)
        model.spec = replace(model.spec, choices=replace(model.spec.choices, preset=chosen))

    def adapters(self, name: str = "") -> list[str]:
        """Return the adapters in the `lora_dir` of the model `name`, or in the default one if there is none such."""
        try:
            return adapter_names(self._registry.find(name).settings)
        except ApiError:  # front ends ask for this list before they load a model
            router = self._registry.router
            match = router.match(name)
            if match and self._registry.may_use(match):
                return adapter_names(router.entry(match).settings)
            return adapter_names(self._config.defaults)

    async def switch_adapters(self, adapters: Mapping[str, float], name: str = "") -> ModelInfo:
        with as_bad_request():
            return await self._registry.reload(name, change=lambda model: _keys_for(adapters, model))


def _keys_for(adapters: Mapping[str, float], model: Model) -> Entries:
    """Return the config keys that give a model these adapters, or none if it has them already."""
    plan = model.spec.plan
    if adapters and plan.backend and not plan.backend.takes_adapters:
        raise ApiError(f"the {plan.backend.name} backend takes no LoRA adapters", code="not_supported")
    if adapters and plan.task != "generate":
        raise ApiError(f"only a language model takes LoRA adapters, and '{model.name}' is none", code="not_supported")
    # An adapter that comes with a model of Ollama's is part of that model, and no config key names it.
    built_in = {adapter.name for adapter in plan.location.found.adapters} if plan.location.found else set()
    adapters = {name: scaling for name, scaling in adapters.items() if name not in built_in}
    present = {adapter.name: adapter.scaling for adapter in plan.source.adapters if adapter.name not in built_in}
    # The config may name an adapter by a path, which the listing of lora_dir does not have.
    if unknown := adapters.keys() - {*adapter_names(plan.settings), *present}:
        raise ApiError(f"there is no adapter {min(unknown)!r:.100} in lora_dir", param="loras")
    loras = [{"name": name, "scaling": scaling} for name, scaling in adapters.items()]
    return {} if adapters == present else {"loras": Entry(loras, "the request")}


@contextmanager
def as_bad_request() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise ApiError(str(error)) from error

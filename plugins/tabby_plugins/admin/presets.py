"""Routes that list and switch a loaded model's sampler preset."""

from tabby_core.api import ApiError, HttpRequest, JsonObject, Models
from tabby_plugins.admin.model_choice import ModelChoice, model_of


class PresetChoice(ModelChoice, kw_only=True):
    """The body of `POST /v1/sampling/override/switch`: the name of a preset, or the values of one."""

    preset: str | None = None
    overrides: JsonObject | None = None


async def listing(models: Models, request: HttpRequest) -> JsonObject:
    selected, overrides = models.preset(model_of(request)) if models.loaded() else (None, {})
    presets = models.presets() if request.access == "admin" else []
    return {"selected_preset": selected, "overrides": overrides, "presets": presets}


async def switch(models: Models, request: HttpRequest) -> None:
    choice: PresetChoice = request.body
    if not (preset := choice.preset or choice.overrides):
        raise ApiError("give preset (a name from /v1/sampling/overrides) or overrides (sampler values)", param="preset")
    models.switch_preset(preset, model_of(request))


async def unload(models: Models, request: HttpRequest) -> None:
    models.switch_preset(preset=None, name=model_of(request))

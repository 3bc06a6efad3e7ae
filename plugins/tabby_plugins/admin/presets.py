"""Routes that list and switch a model's sampler preset."""

from tabby_core.api import ApiError, HttpRequest, JsonObject, Models
from tabby_plugins.admin.model_choice import ModelChoice, described, model_of


class PresetChoice(ModelChoice, kw_only=True):
    """The body of `POST /v1/sampling/override/switch`: the name of a preset, or the values of one."""

    preset: str | None = None
    overrides: JsonObject | None = None


async def listing(models: Models, request: HttpRequest) -> JsonObject:
    model = await described(models, request)
    return {
        "selected_preset": model.preset_name if model else None,
        "overrides": model.preset_overrides if model else {},
        "presets": models.presets() if request.access == "admin" else [],
    }


async def switch(models: Models, request: HttpRequest) -> None:
    choice: PresetChoice = request.body
    if not (preset := choice.preset or choice.overrides):
        raise ApiError("give preset (a name from /v1/sampling/overrides) or overrides (sampler values)", param="preset")
    model = await models.get(model_of(request))
    models.switch_preset(preset, model.name)


async def unload(models: Models, request: HttpRequest) -> None:
    model = await models.get(model_of(request))
    models.switch_preset(preset=None, name=model.name)

"""Routes that list and switch a loaded model's chat template and sampler preset."""

from msgspec import Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, Models, Route
from tabby_plugins.admin.model_list import template_name


class ModelChoice(Struct, kw_only=True):
    """A request body that may name the model to change."""

    model: str | None = None


class TemplateChoice(ModelChoice, kw_only=True):
    """The body of `POST /v1/template/switch`. Either name field names the template."""

    prompt_template_name: str | None = None
    name: str | None = None


class PresetChoice(ModelChoice, kw_only=True):
    """The body of `POST /v1/sampling/override/switch`: the name of a preset, or the values of one."""

    preset: str | None = None
    overrides: JsonObject | None = None


class TemplateAndPresetRoutes:
    """The handlers for templates and sampler presets. `tabby_routes` makes one, and it runs on the event loop."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/templates", self.templates, "user"),
            Route("GET", "/v1/template/list", self.templates, "user"),
            Route("POST", "/v1/template/switch", self.switch_template, "admin", TemplateChoice),
            Route("POST", "/v1/template/unload", self.unload_template, "admin", ModelChoice),
            Route("GET", "/v1/sampling/overrides", self.presets, "user"),
            Route("GET", "/v1/sampling/override/list", self.presets, "user"),
            Route("POST", "/v1/sampling/override/switch", self.switch_preset, "admin", PresetChoice),
            Route("POST", "/v1/sampling/override/unload", self.unload_preset, "admin", ModelChoice),
        ]

    async def templates(self, request: HttpRequest) -> JsonObject:
        in_use = dict.fromkeys(filter(None, map(template_name, self._models.loaded())))
        return {"object": "list", "data": self._models.templates() if request.access == "admin" else list(in_use)}

    async def switch_template(self, request: HttpRequest) -> None:
        choice: TemplateChoice = request.body
        if not (name := choice.prompt_template_name or choice.name):
            raise ApiError(
                "prompt_template_name must be one of the names in /v1/templates", param="prompt_template_name"
            )
        await self._models.switch_template(name, model_of(request))

    async def unload_template(self, request: HttpRequest) -> None:
        await self._models.switch_template(template=None, name=model_of(request))

    async def presets(self, request: HttpRequest) -> JsonObject:
        selected, overrides = self._models.preset(model_of(request)) if self._models.loaded() else (None, {})
        presets = self._models.presets() if request.access == "admin" else []
        return {"selected_preset": selected, "overrides": overrides, "presets": presets}

    async def switch_preset(self, request: HttpRequest) -> None:
        choice: PresetChoice = request.body
        if not (preset := choice.preset or choice.overrides):
            raise ApiError(
                "give preset (a name from /v1/sampling/overrides) or overrides (sampler values)", param="preset"
            )
        self._models.switch_preset(preset, model_of(request))

    async def unload_preset(self, request: HttpRequest) -> None:
        self._models.switch_preset(preset=None, name=model_of(request))


def model_of(request: HttpRequest) -> str:
    """Return the model that the body or the query names."""
    choice: ModelChoice = request.body or ModelChoice()
    return choice.model or request.query.get("model", "")

"""Routes that list and switch a model's chat template."""

from tabby_core.api import ApiError, HttpRequest, JsonObject, ModelInfo, Models
from tabby_plugins.admin.model_choice import ModelChoice, model_of
from tabby_plugins.common.listings import list_of


class TemplateChoice(ModelChoice, kw_only=True):
    """The body of `POST /v1/template/switch`. Either name field names the template."""

    prompt_template_name: str | None = None
    name: str | None = None


async def listing(models: Models, request: HttpRequest) -> JsonObject:
    in_use = dict.fromkeys(filter(None, map(template_name, models.loaded())))
    return list_of(models.templates() if request.access == "admin" else in_use)


async def switch(models: Models, request: HttpRequest) -> None:
    choice: TemplateChoice = request.body
    if not (name := choice.prompt_template_name or choice.name):
        raise ApiError("prompt_template_name must be one of the names in /v1/templates", param="prompt_template_name")
    await models.switch_template(name, model_of(request))


async def unload(models: Models, request: HttpRequest) -> None:
    await models.switch_template(template=None, name=model_of(request))


def template_name(model: ModelInfo) -> str | None:
    return model.template_name or ("default" if model.template else None)

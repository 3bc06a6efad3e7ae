"""Reads which model a request to an admin route is about."""

from msgspec import Struct

from tabby_core.api import ApiError, HttpRequest, ModelInfo, Models


class ModelChoice(Struct, kw_only=True):
    """A request body that may name the model to change."""

    model: str | None = None


def model_of(request: HttpRequest) -> str:
    choice: ModelChoice = request.body or ModelChoice()
    return choice.model or request.query.get("model", "")


async def described(models: Models, request: HttpRequest) -> ModelInfo | None:
    """Describe the request's model, or return None if there is none. Front ends ask for lists before they load one."""
    name = model_of(request)
    try:
        return await models.describe(name)
    except ApiError:
        if name and models.served():
            raise
        return None

"""Reads which model a request to an admin route is about."""

from msgspec import Struct

from tabby_core.api import HttpRequest


class ModelChoice(Struct, kw_only=True):
    """A request body that may name the model to change."""

    model: str | None = None


def model_of(request: HttpRequest) -> str:
    choice: ModelChoice = request.body or ModelChoice()
    return choice.model or request.query.get("model", "")

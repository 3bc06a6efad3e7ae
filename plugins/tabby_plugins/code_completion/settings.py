"""The `code_completion` section of the config."""

from typing import Annotated

from msgspec import Meta, Struct

from tabby_core.api import ApiError, ModelInfo, Models
from tabby_plugins.code_completion.layouts import PromptLayout, check_template, layout_of


class CompletionSettings(Struct, frozen=True, kw_only=True):
    """The operator's settings for code completion."""

    model: str = ""  # "" means the first model
    prompt_template: str | None = None
    max_prompt_tokens: Annotated[int, Meta(ge=64)] = 1536
    max_tokens: Annotated[int, Meta(ge=1)] = 128
    snippet_tokens: Annotated[int, Meta(ge=0)] = 512  # the most of max_prompt_tokens that snippets may take
    infill_extra_tokens: Annotated[int, Meta(ge=0)] = 8192  # for /infill's other files, beyond max_prompt_tokens
    timeout: Annotated[float, Meta(gt=0)] = 60  # seconds
    log_code: bool = False
    max_search_limit: Annotated[int, Meta(ge=1)] = 1000
    max_search_offset: Annotated[int, Meta(ge=0)] = 100_000

    def __post_init__(self) -> None:
        check_template(self.prompt_template)

    def layout_for(self, model: ModelInfo, models: Models) -> PromptLayout:
        """Return any model's layout. `prompt_template` applies only to the model that these settings name."""
        applies = self.prompt_template is not None and self._model_name(models) == model.name
        return layout_of(model, self.prompt_template if applies else None)

    def code_room(self, context_length: int | None) -> int:
        """Return the most tokens that a prompt may have, so that a completion still fits in the context."""
        if not context_length:
            return self.max_prompt_tokens
        return min(self.max_prompt_tokens, self._prompt_room(context_length))

    def infill_rooms(self, context_length: int | None) -> tuple[int, int]:
        """Return the most tokens for the code around the cursor, and for /infill's other files."""
        if not context_length:
            return self.max_prompt_tokens, self.infill_extra_tokens
        room = self._prompt_room(context_length)
        # In a small context, the other files may take a third of the room even if the code wants all of it.
        extra_room = min(self.infill_extra_tokens, max(room - self.max_prompt_tokens, room // 3))
        return min(self.max_prompt_tokens, room - extra_room), extra_room

    def timeout_error(self) -> ApiError:
        limit = f"{self.timeout:g} s (code_completion.timeout)"
        return ApiError(f"The model did not finish in {limit}.", status=504, code="timeout")

    def _prompt_room(self, context_length: int) -> int:
        return max(context_length - self.max_tokens, context_length // 2)

    def _model_name(self, models: Models) -> str | None:
        """Return the real name behind `model`, which may be an alias, or else that of the config's first model."""
        if name := models.resolve(self.model):
            return name
        # An embedding or ranking model does not count as the first.
        others = {model.name for model in models.loaded() if "generate" not in model.capabilities}
        served = models.served().keys() - others
        return next((name for name in models.available() if name in served), None)

"""Implements the `suffix` field of OpenAI's and Ollama's APIs, with the layouts of TabbyML's completions."""

from contextlib import suppress

from msgspec.structs import replace

from tabby_core.api import ApiError, GenerationRequest, HttpRequest, ModelInfo, Models, RawPrompt, RequestFilter
from tabby_plugins.code_completion.layouts import escape_markers, fill, with_stop_tokens
from tabby_plugins.code_completion.settings import CompletionSettings


class SuffixFilter(RequestFilter):
    """Rewrites a raw prompt that has a suffix into the model's fill-in-the-middle layout.

    `tabby_request_filters` makes one, and it runs on the event loop.
    """

    def __init__(self, models: Models, settings: CompletionSettings) -> None:
        self._models = models
        self._settings = settings

    async def apply(self, request: GenerationRequest, _caller: HttpRequest | None) -> GenerationRequest:
        prompt = request.prompt
        if not (isinstance(prompt, RawPrompt) and prompt.suffix):
            return request
        if prompt.token_ids is not None:
            raise ApiError("suffix needs a prompt that is text, and not token ids", param="suffix")
        model = await self._models.describe(request.model, "generate")  # a later filter may still refuse it
        layout = self._settings.layout_for(model, self._models)
        if not layout.takes_suffix:
            return request
        spans = fill(layout.template, prefix="".join(span.text for span in prompt.spans), suffix=prompt.suffix)
        filled = replace(prompt, spans=tuple(escape_markers(model, spans)), suffix="")
        return with_stop_tokens(replace(request, prompt=filled), model, layout)

    def capabilities(self, model: ModelInfo) -> list[str]:
        with suppress(ApiError):  # a broken tabby.json fails the requests that need it, and not the list of models
            if "generate" in model.capabilities and self._settings.layout_for(model, self._models).takes_suffix:
                return ["infill"]
        return []

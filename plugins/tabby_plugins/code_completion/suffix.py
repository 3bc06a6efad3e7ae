"""Implements the `suffix` field of OpenAI's `/v1/completions`, with the layouts of TabbyML's completions."""

from msgspec.structs import replace

from tabby_core.api import ApiError, GenerationRequest, HttpRequest, Models, RawPrompt, RequestFilter
from tabby_plugins.code_completion.layouts import escape_markers, fill, layout_of, stop_tokens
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
        model = await self._models.get(request.model)
        # code_completion.prompt_template applies only to the model that serves TabbyML's completions.
        completing = self._settings.model or next((loaded.name for loaded in self._models.loaded()), "")
        layout = layout_of(model, self._settings.prompt_template if completing == model.name else None)
        if "{suffix}" not in layout.template:
            return request
        spans = fill(layout.template, prefix="".join(span.text for span in prompt.spans), suffix=prompt.suffix)
        tokens = stop_tokens(model, layout)
        return replace(
            request,
            prompt=replace(prompt, spans=tuple(escape_markers(model, spans)), suffix=""),
            # A remote engine sends text, in which SentencePiece's ▁ appears as a space.
            stop=(*request.stop, *(token.replace("▁<", " <") for token in tokens)),
            stop_token_ids=(*request.stop_token_ids, *(model.added_tokens[token].id for token in tokens)),
        )

"""Fills in code for OpenAI's and Ollama's APIs, whose clients send a `suffix` or write the markers themselves."""

from collections.abc import Mapping
from contextlib import suppress

from tabby_core.api import ApiError, GenerationRequest, HttpRequest, ModelInfo, RawPrompt, RequestFilter, Services
from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.code_completion.filling import Filler, Gap
from tabby_plugins.code_completion.layouts import has_markers, may_have_markers, with_stop_tokens
from tabby_plugins.code_completion.settings import CompletionSettings


class SuffixFilter(RequestFilter):
    """Rewrites a raw prompt that has a suffix into the model's fill-in-the-middle layout, on the event loop."""

    def __init__(self, services: Services, settings: CompletionSettings) -> None:
        self._models = services.models
        self._settings = settings
        self._filler = Filler(services)

    async def apply(self, request: GenerationRequest, caller: HttpRequest | None) -> GenerationRequest:
        prompt = request.prompt
        # A prompt that ends at the cursor is in the layout already, because `Filler` has built it.
        if not isinstance(prompt, RawPrompt) or prompt.ends_at_cursor:
            return request
        if not prompt.suffix:  # only in a trusted span does a marker become a control token
            return await self._with_stops(request, "".join(span.text for span in prompt.spans if span.trusted))
        if prompt.token_ids is not None:
            raise ApiError("suffix needs a prompt that is text, and not token ids", param="suffix")
        model = await self._models.describe(request.model, "generate")  # a later filter may still refuse it
        layout = self._settings.layout_for(model, self._models)
        if not layout.takes_suffix:  # the core refuses a suffix that no filter has placed
            return request
        cursor = Cursor.between("".join(span.text for span in prompt.spans), prompt.suffix)
        gap = Gap(cursor, model, layout, caller.cache_scope if caller else "")
        # The room is in tokens. After a context overflow, the core calls again with a smaller share of it.
        room = int(self._settings.code_room(model.context_length) * prompt.share_of_room)
        filled = await self._filler.builder(gap).build_after([], room)
        return self._filler.request(request, gap, filled.spans)

    def capabilities(self, model: ModelInfo) -> list[str]:
        return ["infill"] if self._fill_in_template(model) else []

    def notes(self, model: ModelInfo) -> Mapping[str, str]:
        template = self._fill_in_template(model)
        return {"fill-in": template.replace("\n", "\\n")} if template else {}

    def _fill_in_template(self, model: ModelInfo) -> str | None:
        with suppress(ApiError):  # a broken tabby.json fails the requests that need it, and not the list of models
            if "generate" in model.capabilities:
                layout = self._settings.layout_for(model, self._models)
                return layout.template if layout.takes_suffix else None
        return None

    async def _with_stops(self, request: GenerationRequest, text: str) -> GenerationRequest:
        """Add the layout's stops, if the client has written a fill-in prompt of its own."""
        if may_have_markers(text):
            with suppress(ApiError):  # a later filter may know a model's name that the server does not
                model = await self._models.describe(request.model, "generate")
                if has_markers(text, model, layout := self._settings.layout_for(model, self._models)):
                    return with_stop_tokens(request, model, layout)
        return request

"""The body of llama-server's `POST /infill`."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from tabby_core.api import GenerationRequest, RawPrompt
from tabby_plugins.code_completion.cursor import Cursor
from tabby_plugins.common.llama_fields import LlamaServerFields
from tabby_plugins.common.translation import token_limit

Count = Annotated[int, Meta(ge=-1, le=2**31 - 1)]


class ExtraChunk(Struct):
    """One entry of `input_extra`: a piece of a file that the user has recently seen."""

    text: str
    filename: str | None = None


class InfillRequest(LlamaServerFields, kw_only=True):
    """The request's body. Fields that steer llama-server's engine, such as `id_slot` and `samplers`, are ignored."""

    model: str | None = None
    input_prefix: str | None = None
    prompt: str | None = None  # the cursor's line up to the cursor
    input_suffix: str | None = None
    input_extra: list[ExtraChunk] | None = None  # oldest first

    n_predict: Count | None = None  # 0 only fills the cache with the prompt; -1 means no limit
    n_indent: Count | None = None  # the least indentation that a new line may have
    t_max_predict_ms: Annotated[float, Meta(le=1e15)] | None = None  # 0 or less means no limit
    n_cmpl: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None  # how many suggestions to make

    stream: bool | None = None
    response_fields: list[str] | None = None  # the paths to return, such as "timings/prompt_n"; none means all

    @property
    def only_warms_cache(self) -> bool:
        return self.n_predict == 0

    def cursor(self) -> Cursor:
        return Cursor.between((self.input_prefix or "") + (self.prompt or ""), self.input_suffix or "")

    def translate(self, usual_max_tokens: int) -> GenerationRequest:
        """Return the request with an empty prompt, which the handler builds once it knows the model."""
        request = self.generation_request(RawPrompt())
        max_tokens = (request.max_tokens or usual_max_tokens) if self.n_predict is None else token_limit(self.n_predict)
        return replace(request, max_tokens=max_tokens)

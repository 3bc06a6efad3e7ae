"""The fields with which a request allows an input that is too long to lose its end. Without one, that is refused."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tabby_core.api import ApiError, ContextOverflowError, Embeddings, JsonObject, Ranking

_Direction = Literal["NONE", "START", "END", "none", "start", "end"]
_Side = Literal["left", "right", "Left", "Right"]


class TruncationFields(Struct, kw_only=True):
    """A base class for the bodies of requests. Each field is some other server's way to say the same."""

    truncate: bool | _Direction | None = None  # Text Embeddings Inference, Jina, Cohere and NVIDIA
    truncation: bool | None = None  # Voyage
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # vLLM, where -1 means the model's length
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] | None = None  # Cohere
    truncation_direction: _Side | None = None  # Text Embeddings Inference
    truncation_side: _Side | None = None  # vLLM

    def check_truncation(self, result: Embeddings | Ranking, field: str) -> JsonObject:
        """Report what was cut, or raise if the request did not allow it. `field` has `{}` for an input's index."""
        limit = result.context_length
        lengths = {"truncate_prompt_tokens": self.truncate_prompt_tokens, "max_tokens_per_doc": self.max_tokens_per_doc}
        for name, length in lengths.items():
            # A length below the model's own cannot be honoured, and nor can any if the model's is not known.
            if length and length > 0 and (not limit or length < limit):
                message = f"{name}: this server cuts only at the model's own length, so send truncate: true instead"
                raise ApiError(message, param=name, code="unsupported_parameter")
        if not result.truncated:
            return {}
        if self._cuts_start():
            advice = "This server can cut only the end of an input, so shorten it."
            raise _too_long(result, field, advice)
        # A length of -1 also allows a cut, while 0 means that there is none.
        if not (self.truncate in (True, "end", "END") or self.truncation or any(lengths.values())):
            raise _too_long(result, field, "Split it, or send truncate: true to have its end left out.")
        return {"truncated": result.truncated}

    def _cuts_start(self) -> bool:
        sides = {self.truncate, self.truncation_direction, self.truncation_side}
        return not sides.isdisjoint({"start", "START", "left", "Left"})


def _too_long(result: Embeddings | Ranking, field: str, advice: str) -> ContextOverflowError:
    first, *others = result.truncated
    param = field.format(first)
    subject = f"{param} with the query" if isinstance(result, Ranking) else param
    more = f", like {len(others)} more" if others else ""
    return ContextOverflowError(None, result.context_length, f"{subject} is too long{more}. {advice}", param=param)

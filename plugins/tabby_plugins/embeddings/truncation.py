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
        first_field = field.format(result.truncated[0])
        other_count = len(result.truncated) - 1
        direction = str(self.truncate).lower()  # it is a bool, or the side to cut
        sides = (self.truncation_direction, self.truncation_side)
        if direction == "start" or "left" in sides or "Left" in sides:
            advice = "This server can cut only the end of an input, so shorten it."
        elif direction in ("true", "end") or self.truncation or any(lengths.values()):
            return {"truncated": result.truncated}
        else:
            advice = "Split it, or send truncate: true to have its end left out."
        subject = f"{first_field} with the query" if isinstance(result, Ranking) else first_field
        more = f", and so are {other_count} more" if other_count else ""
        detail = f"{subject} is longer{more}. {advice}"
        raise ContextOverflowError(prompt_tokens=None, limit=limit, detail=detail, param=first_field)

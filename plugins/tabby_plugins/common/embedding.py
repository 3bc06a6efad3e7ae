"""What the plugins that embed texts have in common."""

from collections.abc import Iterable

from tabby_core.api import ApiError, Embeddings

# The names that models give their prompts for these two purposes, in the order of preference.
QUERY_PROMPTS = ("query", "search_query")
DOCUMENT_PROMPTS = ("document", "passage", "corpus", "search_document")


def prompt_among(wanted: Iterable[str], prompt_names: Iterable[str]) -> str:
    """Return the model's name for the first of the wanted prompts that it has, in any case, or the empty string."""
    names = {name.lower(): name for name in sorted(prompt_names)}
    return next((names[name] for name in wanted if name in names), "")


def checked_width(result: Embeddings, dimensions: int | None) -> int:
    """Return how many numbers each of the model's vectors has, and refuse a request for more."""
    width = len(result.vectors[0])
    if dimensions and dimensions > width:
        raise ApiError(f"dimensions is {dimensions}, and '{result.model}' gives {width}", param="dimensions")
    return width

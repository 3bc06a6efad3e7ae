"""Helps to read a request. A `field` is a value's path in it, such as `messages[2].content[0]`, for error messages."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tabby_core.api import missing_field

T = TypeVar("T")


def with_fields(items: Iterable[T] | None, field: str) -> Iterator[tuple[T, str]]:
    """Yield each item of the list at `field` with its own path."""
    return ((item, f"{field}[{index}]") for index, item in enumerate(items or ()))


def required(value: T | None, field: str) -> T:
    if value is None:
        raise missing_field(field)
    return value


def paragraphs(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))

"""Helps to read a request. A `field` is a value's path in it, such as `messages[2].content[0]`, for error messages."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from tabby_core.api import missing_field, unsupported_field

T = TypeVar("T")

NO_COMPACTION = "this server does not compact a history, so shorten it in the client"


def with_fields(items: Iterable[T] | None, field: str) -> Iterator[tuple[T, str]]:
    """Yield each item of the list at `field` with its own path."""
    return ((item, f"{field}[{index}]") for index, item in enumerate(items or ()))


def required(value: T | None, field: str) -> T:
    if value is None:
        raise missing_field(field)
    return value


def refuse_fields(body: object, reasons: Mapping[str, str]) -> None:
    """Refuse a body that turns on one of these fields. `reasons` says, for each, what to do instead."""
    for field, reason in reasons.items():
        if getattr(body, field):
            raise unsupported_field(field, reason)


def paragraphs(texts: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, texts))

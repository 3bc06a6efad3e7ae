"""The event log's records. Users' own tools read them, so within one `VERSION` fields may only be added."""

import time

from msgspec import Struct, field

VERSION = 1


class LoggedCode(Struct, frozen=True):
    """The text of a completion's prompt and of its result."""

    prompt: str
    completion: str


class Record(Struct, frozen=True, kw_only=True):
    """The fields that every record has."""

    type: str
    version: int = VERSION
    time_ms: int = field(default_factory=lambda: time.time_ns() // 1_000_000)
    completion_id: str


class CompletionRecord(Record, frozen=True, kw_only=True):
    """The server made a completion."""

    type: str = "completion"
    language: str
    model: str
    user: str | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    snippets: int
    elapsed_ms: int
    code: LoggedCode | None  # None unless code_completion.log_code is set


class EditorRecord(Record, frozen=True, kw_only=True):
    """An editor reported what became of a completion. The `type` is that of its `EditorEvent`."""

    choice_index: int
    view_id: str | None
    elapsed_ms: int | None
    select_kind: str | None

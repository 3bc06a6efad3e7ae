"""The bodies of TabbyML's API. Unknown fields are ignored, because each release of an editor's extension adds some."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Label = Annotated[str, Meta(max_length=256)]  # limited in length because it is written to the event log


class Snippet(Struct, frozen=True):
    """A piece of code from another file, for the prompt."""

    filepath: str
    body: str
    score: float = 1.0


class Segments(Struct, frozen=True):
    """The code before and after the cursor, and the related code that the editor found."""

    prefix: str
    suffix: str | None = None
    filepath: str | None = None
    git_url: str | None = None
    declarations: list[Snippet] | None = None
    relevant_snippets_from_changed_files: list[Snippet] | None = None
    relevant_snippets_from_recently_opened_files: list[Snippet] | None = None


class DebugOptions(Struct, frozen=True):
    """A request's options for seeing or replacing the prompt."""

    raw_prompt: str | None = None
    return_snippets: bool = False
    return_prompt: bool = False
    disable_retrieval_augmented_code_completion: bool = False


class CompletionRequest(Struct, frozen=True):
    """The body of TabbyML's `POST /v1/completions`."""

    language: Label | None = None
    segments: Segments | None = None
    user: Label | None = None
    debug_options: DebugOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    seed: int | None = None
    mode: Literal["standard"] | None = None  # other modes, such as predicting the next edit, are refused

    @property
    def language_name(self) -> str:
        return (self.language or "unknown").lower()


class EditorEvent(Struct, frozen=True):
    """The body of `POST /v1/events`: an editor reports that a completion was shown, accepted or dismissed."""

    type: Literal["view", "select", "dismiss"]
    completion_id: Label
    choice_index: Annotated[int, Meta(ge=0, le=2**31 - 1)]
    view_id: Label | None = None
    # In milliseconds. It may be negative, because the editor's clock may have been set back.
    elapsed: Annotated[float, Meta(ge=-1e15, le=1e15)] | None = None
    select_kind: Label | None = None

"""The `code_completion` section of the config."""

from typing import Annotated

from msgspec import Meta, Struct

from tabby_plugins.code_completion.layouts import check_template


class CompletionSettings(Struct, frozen=True, kw_only=True):
    """The operator's settings for code completion."""

    model: str = ""  # "" means the first model
    prompt_template: str | None = None
    max_prompt_tokens: Annotated[int, Meta(ge=64)] = 1536
    max_tokens: Annotated[int, Meta(ge=1)] = 128
    snippet_tokens: Annotated[int, Meta(ge=0)] = 512  # the most of max_prompt_tokens that snippets may take
    timeout: Annotated[float, Meta(gt=0)] = 60  # seconds
    log_code: bool = False
    max_search_limit: Annotated[int, Meta(ge=1)] = 1000
    max_search_offset: Annotated[int, Meta(ge=0)] = 100_000

    def __post_init__(self) -> None:
        if self.prompt_template is not None:
            check_template(self.prompt_template)

"""Reads the many fields with which clients turn thinking on or off, and set its effort and its token budget."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, structs

from tabby_core.api.errors import read_field
from tabby_core.api.requests import Conversation, JsonObject

Budget = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 means no limit
T = TypeVar("T")

_OFF_WORDS = ("none", "no_think", "off", "disabled", "disable")
_ON_WORDS = ("on", "enabled", "adaptive")
_NO_CHOICE = ("", "default", "auto")


class ThinkingOptions(Struct, omit_defaults=True):
    """The object in a request's `thinking` or `reasoning` field. Each hosted API uses a few of these keys."""

    type: Literal["enabled", "disabled", "adaptive", "auto", "between_tools"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Budget | None = None
    token_budget: Budget | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None
    display: str | None = None
    summary: str | None = None
    generate_summary: str | None = None


class _GeminiOptions(Struct):
    thinking_level: str | None = None
    thinking_budget: Budget | None = None
    include_thoughts: bool | None = None


class ThinkingFields(Struct, kw_only=True):
    """The top-level fields of a request that control thinking. If two disagree, the one listed first here wins."""

    enable_thinking: bool | None = None
    thinking: bool | str | ThinkingOptions | None = None
    reasoning: bool | str | ThinkingOptions | None = None
    think: bool | str | None = None
    disable_reasoning: bool | None = None
    reasoning_effort: str | None = None

    reasoning_budget_tokens: Budget | None = None
    reasoning_budget: Budget | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    thinking_budget: Budget | None = None
    reasoning_budget_message: str | None = None
    include_reasoning: bool | None = None

    template_vars: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None
    documents: list[JsonObject] | None = None  # vLLM's and Cohere's
    extra_body: Any = None  # Gemini's clients put google.thinking_config in it

    def with_thinking(self, conversation: Conversation) -> Conversation:
        """Apply these fields to the conversation. Its own switch, effort and budget stay if no field sets them."""
        gemini = self._gemini_options()
        allows_reasoning = None if self.disable_reasoning is None else not self.disable_reasoning
        given = (self.thinking, self.reasoning, self.think, allows_reasoning, gemini.thinking_level)
        options = list(map(_as_options, given))

        effort_word = _first(self.reasoning_effort, *(option.effort for option in options))
        from_effort = _as_options(effort_word)  # a word for the effort may also mean on or off
        effort = "none" if from_effort.enabled is False else from_effort.effort

        switch = _first(*map(_switch_of, options), from_effort.enabled)
        if switch is None and from_effort.effort:
            switch = True

        budget = _first(
            self.reasoning_budget_tokens,
            self.reasoning_budget,
            self.thinking_token_budget,
            self.thinking_budget_tokens,
            self.thinking_budget,
            gemini.thinking_budget,
            *(_first(option.budget_tokens, option.token_budget, option.max_tokens) for option in options),
        )
        if switch is False and self.enable_thinking is not True:
            budget = 0  # a budget of 0 also stops a model whose template cannot turn thinking off

        is_excluded = any(option.exclude for option in options)
        return structs.replace(
            conversation,
            thinking=_first(self.enable_thinking, switch, conversation.thinking),
            reasoning_effort=effort or conversation.reasoning_effort,
            reasoning_budget=_first(budget, conversation.reasoning_budget),
            reasoning_budget_message=self.reasoning_budget_message,
            hide_reasoning=is_excluded or self.include_reasoning is False or gemini.include_thoughts is False,
            template_vars=(self.template_vars or {}) | (self.chat_template_kwargs or {}),
            documents=tuple(self.documents or conversation.documents),
        )

    def _gemini_options(self) -> _GeminiOptions:
        given = self.extra_body
        for key in ("google", "thinking_config"):
            given = given.get(key) if isinstance(given, dict) else None
        return read_field(given or {}, _GeminiOptions, "extra_body.google.thinking_config", strict=False)


def _as_options(given: bool | str | ThinkingOptions | None) -> ThinkingOptions:
    if isinstance(given, ThinkingOptions):
        return given
    if not isinstance(given, str):
        return ThinkingOptions(enabled=given)
    word = given.strip().lower()
    if word in _OFF_WORDS or word in _ON_WORDS:
        return ThinkingOptions(enabled=word in _ON_WORDS)
    return ThinkingOptions(effort=None if word in _NO_CHOICE else word)


def _switch_of(options: ThinkingOptions) -> bool | None:
    return options.enabled if options.type in (None, "auto") else options.type != "disabled"


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)

"""What a request requires of its reply, stated without regard to how the engine will be held to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from tabby_core.api import (
    ApiError,
    Constraint,
    Conversation,
    GenerationRequest,
    Messages,
    ReasoningExtractor,
    Start,
    Tool,
    ToolFormat,
)
from tabby_core.config.settings import Limits, ModelSettings
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.prompt.billing_line import without_billing_line
from tabby_core.prompt.builder import Rendered
from tabby_core.prompt.escaping import unescaped
from tabby_core.syntax.ids import IdIssuer
from tabby_core.syntax.literals import answer_opener, name_faults
from tabby_core.syntax.parser.reply import ParseOptions, Parser


@dataclass(frozen=True)
class NextTry:
    """A further try of a reply, after a strict or forced call was invalid."""

    conversation: Conversation
    masks_calls: bool = False  # `ReplyRequirements` explains this field and the next
    writes_opening: bool = False


@dataclass(frozen=True, kw_only=True)
class ReplyRequirements:
    """What one request's reply must satisfy. It is made on a worker thread, and then only read."""

    parse_options: ParseOptions
    reply_prefix: str = ""  # the start of the reply, which the client supplied and the prompt holds
    constraint: Constraint | None = None
    is_raw: bool = False  # the prompt is a raw one, without a chat template

    format: ToolFormat | None = None
    tools: tuple[Tool, ...] = ()  # those that may be called
    call_required: bool = False
    only_name: str | None = None  # the tool that the client has named for its forced call
    constrains_calls: bool = True  # a grammar holds the syntax of ordinary calls too
    masks_calls: bool = False  # calls are held to their schemas as they are written, which is the last resort
    writes_opening: bool = False  # the server begins a forced call itself, as an earlier try made none
    parallel: bool = True
    used_ids: Sequence[str] = ()  # of the conversation's calls. New ones get other ids, and may be numbered after them.

    extractor: ReasoningExtractor | None = None
    start: Start = "closed"  # whether the prompt leaves the model in its reasoning
    may_reason: bool = False  # the model may begin reasoning by itself
    opener: str = ""  # the text that begins reasoning
    closer: str = ""  # the text that ends it
    budget: int | None = None  # the most tokens of reasoning
    budget_message: str = ""  # added to the reasoning when the budget ends it

    @property
    def restricts_reply(self) -> bool:
        return bool(self.tools or self.constraint or self.budget is not None)

    @property
    def wants_grammar(self) -> bool:
        return bool(self.promised_tools or self.constraint or (self.tools and self.constrains_calls))

    @property
    def has_free_text(self) -> bool:
        """False if the reply must begin at once with a call or a constrained answer, as no reasoning can come first."""
        is_required = self.call_required or self.constraint
        return bool(not is_required or self.may_reason or self.start == "open" or self.reply_prefix)

    @property
    def answer_constraint(self) -> Constraint | None:
        """The constraint, unless a call must take the answer's place."""
        return None if self.call_required else self.constraint

    @property
    def messages(self) -> Messages | None:
        """The markers of a format in which a reply is a series of messages, such as Harmony."""
        return self.format.messages if self.format else None

    @cached_property
    def promised_tools(self) -> list[Tool]:
        """The tools whose calls the server checks against their schemas."""
        return [tool for tool in self.tools if tool.strict or self.call_required]

    def tool_named(self, name: str) -> Tool | None:
        return next((tool for tool in self.tools if tool.name == name), None)

    def promises(self, name: str) -> bool:
        """Return whether a call with this name must be valid."""
        return self.call_required or any(tool.name == name for tool in self.promised_tools)

    def new_parser(self, start: Start | None = None) -> Parser:
        """Return a parser that stands at the start of the reply, or at another `start`."""
        splitter = self.extractor.splitter(start or self.start) if self.extractor else None
        id_issuer = IdIssuer(self.format.ids if self.format else None, self.used_ids)
        return Parser(self.format, self.parse_options, splitter, id_issuer)

    def parser_within(self, *, reasoning: bool) -> Parser:
        """Return a parser that stands in the middle of the reply's reasoning, or of its answer."""
        parser = self.new_parser("open" if reasoning else self.start)
        if self.messages:
            header = self.messages.reasoning if reasoning else self.messages.content
            parser.feed(header + self.messages.body)
        elif self.start == "open" and not reasoning:
            parser.feed(self.closer)
        parser.feed("text")  # some markers count only before the first word
        return parser

    def end_of_reasoning(self, *, answer_next: bool) -> str:
        """Return the text with which the server ends reasoning. In a reply of messages, it begins the next one."""
        end = self.messages.end + self.messages.start if self.messages else self.closer
        return end + (answer_opener(self.format) if answer_next else "")


def chat_requirements(
    request: GenerationRequest,
    conversation: Conversation,
    rendered: Rendered,
    chat: ChatSetup,
    settings: ModelSettings,
    *,
    tokens_as_text: bool,
) -> ReplyRequirements:
    """Collect the requirements of a chat request. With `tokens_as_text`, special tokens show in the engine's output."""
    style, constraint = chat.style, request.constraint
    format_, extractor = style.format, style.extractor
    messages = format_.messages if format_ else None
    tools = tuple(
        structs.replace(tool, parameters=tool.enforced_parameters) if tool.enforced_parameters else tool
        for tool in _callable_tools(conversation, chat)
    )
    required = conversation.tool_choice == "required"
    only_some_allowed = 0 < len(tools) < len(conversation.tools)
    exact_content = chat.traits.exact_content  # whether the whitespace at the ends of the answer is kept
    if constraint:
        # Whitespace counts in a pattern or a grammar. But an engine that gives text takes no masks, so its model may
        # put blank lines after its reasoning, which are no part of the answer.
        exact_content = constraint.kind != "json_schema" and not (tokens_as_text and extractor)
    stop_tokens = chat.stop_tokens if tokens_as_text else ()
    options = ParseOptions(
        tools=tools,
        # A forced call to another tool is read as a call, so that the model can be told of its mistake.
        allowed_tools={tool.name for tool in tools} if only_some_allowed and not required else None,
        parallel_calls=conversation.parallel_calls,
        calls_in_reasoning=settings.tool_calls_in_reasoning,
        end_markers=(*format_.stop_strings, *stop_tokens) if format_ else stop_tokens,
        hidden_markers=chat.hidden_tokens if tokens_as_text else (),
        exact_reasoning=chat.traits.exact_reasoning,
        exact_content=exact_content,
        trace=request.trace,
    )
    start = chat.start(rendered)
    has_begun = rendered.answering or bool(rendered.reply_prefix.strip())
    reply_prefix = unescaped(rendered.reply_prefix)
    if rendered.answering:  # the prompt ends inside the answer, after any markup that opens it
        reply_prefix = answer_opener(format_) + reply_prefix
    closer = extractor.closer if extractor else ""
    if messages:
        closer = messages.end
    budget, budget_message = _reasoning_budget(conversation, settings, closer)
    names_one_tool = required and conversation.allowed_tools and len(tools) == 1
    return ReplyRequirements(
        parse_options=options,
        reply_prefix=reply_prefix,
        constraint=constraint,
        format=format_,
        tools=tools,
        call_required=required,
        only_name=tools[0].name if names_one_tool else None,
        constrains_calls=settings.constrain_tool_calls,
        parallel=conversation.parallel_calls,
        used_ids=[call.id for message in conversation.messages for call in message.calls],
        extractor=extractor,
        start=start,
        may_reason=style.template_reasons and not has_begun and (messages is not None or start == "undecided"),
        opener=extractor.opener if extractor else "",
        closer=closer,
        budget=budget,
        budget_message=budget_message,
    )


def _reasoning_budget(conversation: Conversation, settings: ModelSettings, closer: str) -> tuple[int | None, str]:
    """Return the most tokens of reasoning, or None for no limit, and the message to add when they are spent."""
    if not closer:  # the server has no way to end the reasoning
        return None, ""
    budget, message = conversation.reasoning_budget, conversation.reasoning_budget_message
    if budget is None:
        budget = settings.reasoning_budget_tokens
    if budget is not None and budget < 0:
        budget = None
    if message is None:
        message = settings.reasoning_budget_message
    return budget, message.replace(closer, "")  # a closer in the message would end the reasoning early


def validate_conversation(conversation: Conversation, limits: Limits) -> Conversation:
    """Refuse what cannot be served. Return the rest without a billing line, and without tools if none may be called."""
    conversation = structs.replace(conversation, messages=without_billing_line(conversation.messages))
    if not conversation.messages:
        raise ApiError("messages must not be empty", param="messages")
    for field, count, limit in (
        ("messages", len(conversation.messages), limits.max_messages),
        ("tools", len(conversation.tools), limits.max_tools),
    ):
        if count > limit:
            raise ApiError(f"there are {count} {field}, and the limit is {limit} (limits.max_{field})", param=field)
    if fault := next(name_faults(conversation.tools), None):
        raise ApiError(f"tools: {fault.message}", param="tools")
    names = {tool.name for tool in conversation.tools}
    for name in conversation.allowed_tools or ():
        if name not in names:
            raise ApiError(f"tool_choice names {name!r:.80}, which is not in tools", param="tool_choice")
    has_callable_tool = names and conversation.allowed_tools != ()
    if conversation.tool_choice == "required" and not has_callable_tool:
        raise ApiError("tool_choice requires a call, but there are no tools", param="tool_choice")
    if names and (conversation.tool_choice == "none" or not has_callable_tool):
        return structs.replace(conversation, tools=(), allowed_tools=None)
    return conversation


def _callable_tools(conversation: Conversation, chat: ChatSetup) -> tuple[Tool, ...]:
    if chat.style.format is None:
        if conversation.tool_choice == "required":
            message = "tool_choice cannot be enforced, as this model has no known tool format: set tool_format"
            raise ApiError(message, param="tool_choice")
        return ()
    allowed = conversation.allowed_tools
    return conversation.tools if allowed is None else tuple(tool for tool in conversation.tools if tool.name in allowed)

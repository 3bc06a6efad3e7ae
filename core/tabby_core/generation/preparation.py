"""Turns a request into its prompt, and chooses how its reply will be enforced. This blocks, so it runs on a worker."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import msgspec

from tabby_core.api import ApiError, Constraint, Conversation, GenerationRequest, Media, Message, Prompt, RawPrompt
from tabby_core.config.settings import Limits
from tabby_core.generation.decoder import text_of
from tabby_core.generation.enforce import Enforcer, choose_enforcer
from tabby_core.generation.enforce.healing import Healing
from tabby_core.generation.images.checks import CheckedImage
from tabby_core.generation.images.encoding import encode_prompt
from tabby_core.generation.requirements import NextTry, ReplyRequirements, chat_requirements, validate_conversation
from tabby_core.generation.sampling import check_token_ids
from tabby_core.models.chat_setup import ChatSetup
from tabby_core.models.model import Model
from tabby_core.models.token_tables import TokenTables
from tabby_core.prompt.escaping import ControlTokenEscaper, with_broken_tokens
from tabby_core.runtime.worker_task import grammar_time_limit
from tabby_core.syntax.parser.reply import ParseOptions
from tabby_core.syntax.stops import StopStrings


@dataclass(frozen=True)
class PreparedRequest:
    """A request that is ready to submit. All the sequences of the request share it."""

    prompt: Prompt
    needs: ReplyRequirements
    enforcer: Enforcer
    chat: ChatSetup | None  # None for a raw prompt
    token_tables: TokenTables | None  # None without a tokenizer
    conversation_key: str | None = None
    media: tuple[Media, ...] = ()
    preamble_length: int = 0
    turn_edges: tuple[int, ...] = ()
    stops: StopStrings | None = None


def prepare(
    request: GenerationRequest,
    model: Model,
    limits: Limits,
    images: Sequence[CheckedImage] = (),
    *,
    must_fit: bool = True,
    next_try: NextTry | None = None,
) -> PreparedRequest:
    """Without `must_fit`, the prompt is only to be shown or counted, and may exceed the context."""
    context_length = model.engine.context_length if must_fit else None
    if isinstance(request.prompt, RawPrompt):
        return _prepare_raw(request.prompt, request.constraint, model, limits, context_length)
    conversation = validate_conversation(request.prompt, limits)
    chat = model.chat_for(conversation.template)
    if conversation.documents:
        conversation = _with_documents(conversation, chat, model.name)
    if conversation.tools:
        model.warn_of_unparsed_calls(chat)
    # The prompt lists even the tools that may not be called, so that it stays the same when `allowed_tools` changes.
    rendered = chat.render(conversation, request.constraint)
    tokens_as_text = not model.engine.takes_controller
    needs = chat_requirements(request, conversation, rendered, chat, model.settings, tokens_as_text=tokens_as_text)
    if next_try:
        needs = replace(needs, masks_calls=next_try.masks_calls, writes_opening=next_try.writes_opening)
    token_tables = model.token_tables(chat) if model.tokenizer else None
    with grammar_time_limit(limits.max_grammar_seconds):
        enforcer = choose_enforcer(needs, model, chat, token_tables)
    text = rendered.head + rendered.reply_prefix + enforcer.opening  # the client and server may begin the reply
    prompt, media = encode_prompt(text, images, token_tables, context_length)
    # These tell the engine where later prompts are likely to branch off, so that it can keep its state there: after the
    # instructions and tools, and around the user's last message.
    preamble_length = 0
    turn_edges: tuple[int, ...] = ()
    ids = prompt.token_ids
    if token_tables and ids and must_fit:
        preamble_length = token_tables.landmarks.preamble_length(
            conversation, render=lambda bare: chat.render(bare, request.constraint).head, text=text, ids=ids
        )
        if model.engine.takes_turn_edges:
            turn_edges = token_tables.landmarks.turn_edges(conversation, text, len(ids))
    key = _conversation_key(conversation.messages)
    return PreparedRequest(prompt, needs, enforcer, chat, token_tables, key, media, preamble_length, turn_edges)


def with_healing(prepared: PreparedRequest, request: GenerationRequest, model: Model) -> PreparedRequest:
    """Have the model write the prompt's last tokens again, if that is asked for or the prompt ends at a cursor."""
    is_asked_for = model.spec.preset.apply("token_healing", request.sampling.token_healing)
    # Token healing rewrites the end of the prompt, while a grammar starts after the prompt.
    if prepared.needs.restricts_reply:
        if is_asked_for and request.sampling.token_healing:  # it is no error if only a preset asks for it
            message = "token_healing cannot be used with tools, a constraint or a reasoning budget"
            raise ApiError(message, param="token_healing", code="unsupported_parameter")
        return prepared
    is_wanted = is_asked_for or (isinstance(request.prompt, RawPrompt) and request.prompt.ends_at_cursor)
    if not (is_wanted and model.heals_tokens):
        return prepared
    tokens = model.token_tables().by_text
    after_images = max((media.start + media.length for media in prepared.media), default=0)
    stem = tokens.stem((prepared.prompt.token_ids or [])[after_images:])
    return replace(prepared, enforcer=Healing(stem, model.engine, tokens)) if stem.text else prepared


def _with_documents(conversation: Conversation, chat: ChatSetup, model: str) -> Conversation:
    """Put the documents into the variable in which transformers gives them to a template."""
    if chat.probe is None or "documents" not in chat.probe.template.variables:
        message = f"the chat template of '{model}' prints no documents: put their text in a message"
        raise ApiError(message, param="documents", code="unsupported_parameter")
    variables = conversation.template_vars | {"documents": list(conversation.documents)}
    return msgspec.structs.replace(conversation, template_vars=variables)


def _conversation_key(messages: list[Message]) -> str:
    """Hash the messages up to the first user message, which every later turn of a conversation repeats."""
    first_user = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
    return hashlib.blake2b(msgspec.json.encode(messages[: first_user + 1]), digest_size=16).hexdigest()


def _prepare_raw(
    prompt: RawPrompt, constraint: Constraint | None, model: Model, limits: Limits, context_length: int | None
) -> PreparedRequest:
    if prompt.suffix:  # a filter that knew the model's fill-in-the-middle layout would have moved it into the spans
        message = f"suffix cannot be used, as no layout for filling in is known for '{model.name}'"
        raise ApiError(message, param="suffix")
    token_tables = model.token_tables() if model.tokenizer else None
    needs = ReplyRequirements(parse_options=ParseOptions(exact_content=True), constraint=constraint, is_raw=True)
    with grammar_time_limit(limits.max_grammar_seconds):
        enforcer = choose_enforcer(needs, model, model.chat, token_tables)
    return PreparedRequest(raw_prompt(prompt, model, context_length), needs, enforcer, None, token_tables)


def raw_prompt(prompt: RawPrompt, model: Model, context_length: int | None = None) -> Prompt:
    """Encode a raw prompt. Only in a trusted span does a control token's text, such as `</s>`, become that token."""
    tokenizer = model.tokenizer
    if prompt.token_ids is not None:
        check_token_ids(prompt.token_ids, model, "prompt")
        text = text_of(prompt.token_ids, model.token_tables().tokenizer.pieces)
        return Prompt(text, list(prompt.token_ids))
    bos_token = model.facts.named_tokens.get("bos_token", "")
    groups = groupby(prompt.spans, lambda span: span.trusted)
    runs = [(trusted, "".join(span.text for span in spans)) for trusted, spans in groups]
    if tokenizer is None:  # the engine encodes the text, so an invisible character breaks up untrusted control tokens
        escape = ControlTokenEscaper(model.chat.control_tokens).text
        text = "".join(run if trusted else with_broken_tokens(escape(run)) for trusted, run in runs)
        if prompt.add_bos and not text.startswith(bos_token):
            text = bos_token + text
        return Prompt(text, token_ids=None)
    text = "".join(span.text for span in prompt.spans)
    token_tables = model.token_tables()
    escaped = "".join(run if trusted else token_tables.escaper.text(run) for trusted, run in runs)
    ids = token_tables.encode(escaped, context_length)
    if prompt.add_bos is not False and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
        ids.insert(0, tokenizer.bos_id)
    return Prompt(text, ids)

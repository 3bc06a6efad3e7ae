"""Routes that encode text or a chat to token ids, and decode ids. Front ends use them to measure their prompts."""

from msgspec import Struct

from tabby_core.api import (
    ApiError,
    Conversation,
    ExtraFields,
    GenerationRequest,
    HttpRequest,
    JsonObject,
    RawPrompt,
    Services,
    Span,
)
from tabby_plugins.common.chat_messages import ChatMessage, ChatRole, read_messages
from tabby_plugins.common.chat_tools import DeclaredTool, read_tools


class CountedMessage(ChatMessage):
    """One message of a chat that is to be encoded. As in TabbyAPI, it needs no role."""

    role: ChatRole = "user"


class EncodeRequest(ExtraFields, kw_only=True):
    """The body of `POST /v1/token/encode`. `text` is a text, or a list of messages with the other fields of a chat."""

    text: str | list[CountedMessage]
    model: str | None = None
    add_bos_token: bool = True
    encode_special_tokens: bool = True
    tools: list[DeclaredTool] | None = None


class DecodeRequest(Struct):
    """The body of `POST /v1/token/decode`."""

    tokens: list[int]
    model: str | None = None
    decode_special_tokens: bool = True


async def encode(services: Services, request: HttpRequest) -> JsonObject:
    body: EncodeRequest = request.body
    if isinstance(body.text, str):
        if body.tools or body.documents:
            field = "tools" if body.tools else "documents"
            raise ApiError(f"{field} need a chat template: send text as a list of messages", param=field)
        prompt = RawPrompt((Span(body.text, trusted=body.encode_special_tokens),), add_bos=body.add_bos_token)
        tokens = await services.tokenize(prompt, body.model or "")
    else:
        tokens = await _encode_chat(services, body.text, body)
    return {"tokens": tokens, "length": len(tokens)}


async def decode(services: Services, request: HttpRequest) -> JsonObject:
    body: DecodeRequest = request.body
    return {"text": await services.detokenize(body.tokens, body.model or "", special_tokens=body.decode_special_tokens)}


async def _encode_chat(services: Services, messages: list[CountedMessage], body: EncodeRequest) -> list[int]:
    """Return the token ids of these messages as a chat prompt, without the header that starts the reply."""
    model = body.model or ""
    # An empty prompt gives just the BOS token, if there is one. This also fails for a model without a tokenizer.
    bos = await services.tokenize(RawPrompt(add_bos=True), model)
    history = read_messages(messages, "text")
    conversation = Conversation(messages=history, tools=await read_tools(body.tools or []), add_generation_prompt=False)
    request = GenerationRequest(prompt=body.with_thinking(conversation), model=model, constraint=body.constraint())
    tokens = (await services.prompt(request)).token_ids or []
    return tokens[1:] if tokens[:1] == bos and not body.add_bos_token else tokens

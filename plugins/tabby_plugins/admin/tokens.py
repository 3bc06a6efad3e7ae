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
    Route,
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


class TokenRoutes:
    """The handlers that encode and decode tokens. `tabby_routes` makes one, and it runs on the event loop."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/token/encode", self.encode, "user", EncodeRequest),
            Route("POST", "/v1/token/decode", self.decode, "user", DecodeRequest),
        ]

    async def encode(self, request: HttpRequest) -> JsonObject:
        body: EncodeRequest = request.body
        if isinstance(body.text, str):
            if body.tools or body.documents:
                field = "tools" if body.tools else "documents"
                raise ApiError(f"{field} need a chat template: send text as a list of messages", param=field)
            # In a trusted span, the text of a special token such as </s> is encoded as that token.
            prompt = RawPrompt((Span(body.text, trusted=body.encode_special_tokens),), add_bos=body.add_bos_token)
            tokens = await self._services.tokenize(prompt, body.model or "")
        else:
            tokens = await self._encode_chat(body.text, body)
        return {"tokens": tokens, "length": len(tokens)}

    async def decode(self, request: HttpRequest) -> JsonObject:
        body: DecodeRequest = request.body
        text = await self._services.detokenize(body.tokens, body.model or "", special_tokens=body.decode_special_tokens)
        return {"text": text}

    async def _encode_chat(self, messages: list[CountedMessage], body: EncodeRequest) -> list[int]:
        """Return the token ids of these messages as a chat prompt, without the header that starts the reply."""
        model = body.model or ""
        # An empty prompt gives just the BOS token, if there is one. This also fails for a model without a tokenizer.
        bos = await self._services.tokenize(RawPrompt(add_bos=True), model)
        conversation = Conversation(
            messages=read_messages(messages, "text"),
            tools=await read_tools(body.tools or []),
            add_generation_prompt=False,
        )
        request = GenerationRequest(prompt=body.with_thinking(conversation), model=model, constraint=body.constraint())
        tokens = (await self._services.prompt(request)).token_ids or []
        starts_with_bos = tokens[:1] == bos
        if starts_with_bos and not body.add_bos_token:
            return tokens[len(bos) :]
        return tokens

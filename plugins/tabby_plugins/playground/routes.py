"""The routes that the playground page calls. They send the core's own events, which no other API shows in full."""

from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from tabby_core.api import (
    ApiError,
    Conversation,
    Event,
    EventStream,
    Generation,
    GenerationRequest,
    HttpRequest,
    JsonObject,
    Message,
    ModelInfo,
    Route,
    Sampling,
    Services,
    Tool,
    sse,
)


class PastedTool(Struct):
    """A tool in the shape of any of the chat protocols, because users paste tools from their own requests."""

    function: "PastedTool | None" = None
    name: str = ""
    description: str | None = None
    parameters: JsonObject | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None


class PlaygroundChatRequest(Struct, kw_only=True):
    """The body of `POST /playground/chat`."""

    messages: list[Message]
    model: str = ""
    tools: list[PastedTool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    thinking: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None


class PastedOutput(Struct, kw_only=True):
    """The body of `POST /playground/parse`: model output that the user pasted, and the tools to parse it with."""

    output: str
    model: str = ""
    tools: list[PastedTool] = []


class PlaygroundRoutes:
    """The handlers of the playground's API. `tabby_routes` makes one, and it runs on the event loop."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/playground/models", self.models, "user"),
            Route("POST", "/playground/chat", self.chat, "user", PlaygroundChatRequest),
            Route("POST", "/playground/parse", self.parse, "user", PastedOutput),
        ]

    async def models(self, _request: HttpRequest) -> JsonObject:
        models = self._services.models
        return {"starting": models.starting, "models": list(map(_findings, models.loaded()))}

    async def chat(self, request: HttpRequest) -> EventStream:
        turn: PlaygroundChatRequest = request.body
        conversation = Conversation(
            messages=turn.messages, tools=_tools(turn.tools), tool_choice=turn.tool_choice, thinking=turn.thinking
        )
        generation = await self._services.generate(
            GenerationRequest(
                prompt=conversation,
                model=turn.model,
                max_tokens=turn.max_tokens,
                sampling=Sampling(temperature=turn.temperature),
                trace=True,
            )
        )
        return EventStream(_frames(generation))

    async def parse(self, request: HttpRequest) -> list[JsonObject]:
        pasted: PastedOutput = request.body
        return list(map(_tagged, await self._services.parse(pasted.output, _tools(pasted.tools), pasted.model)))


async def _frames(generation: Generation) -> AsyncGenerator[bytes, None]:
    ids = generation.prompt.token_ids
    yield sse({"type": "Prompt", "text": generation.prompt.text, "tokens": None if ids is None else len(ids)})
    async for events in generation:
        yield b"".join(sse(_tagged(event)) for event in events)


def _tagged(event: Event) -> JsonObject:
    return {"type": type(event).__name__, **structs.asdict(event)}


def _tools(pasted: list[PastedTool]) -> tuple[Tool, ...]:
    tools = [tool.function or tool for tool in pasted]
    for index, tool in enumerate(tools):
        if not tool.name:
            raise ApiError(f"tools[{index}] has no name", param=f"tools[{index}].name")
    return tuple(
        Tool(tool.name, tool.description or "", tool.parameters or tool.input_schema, bool(tool.strict))
        for tool in tools
    )


def _findings(model: ModelInfo) -> JsonObject:
    shown = ("name", "backend", "device", "context_length", "tool_format", "reasoning", "evidence", "template_name")
    return {key: getattr(model, key) for key in shown} | {"has_template": model.template is not None}

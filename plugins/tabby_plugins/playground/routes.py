"""The routes that the playground page calls. They send the core's own events, which no other API shows in full."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from tabby_core.api import (
    Conversation,
    Event,
    EventStream,
    Generation,
    GenerationRequest,
    HttpRequest,
    JsonObject,
    Message,
    ModelInfo,
    NewTry,
    Prompt,
    Route,
    Sampling,
    Services,
    missing_field,
    sse,
)
from tabby_plugins.common.translation import with_forced_call
from tabby_plugins.playground.tool_list import PastedTool, ToolList, read_tool_list


class PlaygroundChatRequest(Struct, kw_only=True):
    """The body of `POST /playground/chat`."""

    messages: list[Message]
    model: str = ""
    tools: list[PastedTool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    thinking: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    forced_tool: str | None = None  # the reply must be one call of this tool, whatever `tool_choice` says
    parallel_calls: bool = True

    def generation_request(self) -> GenerationRequest:
        tools = tuple(entry.tool() for entry in self.tools)
        for index, tool in enumerate(tools):
            if not tool.name:
                raise missing_field(f"tools[{index}].name")
        conversation = Conversation(
            messages=self.messages,
            tools=tools,
            tool_choice=self.tool_choice,
            parallel_calls=self.parallel_calls,
            thinking=self.thinking,
        )
        return GenerationRequest(
            prompt=with_forced_call(conversation, self.forced_tool) if self.forced_tool else conversation,
            model=self.model,
            max_tokens=self.max_tokens,
            sampling=Sampling(temperature=self.temperature),
            trace=True,
            raw_output=True,
        )


class DiagnosisRequest(PlaygroundChatRequest, kw_only=True):
    """The body of `POST /playground/diagnose`: a chat request, and the raw output to read as its reply."""

    output: str
    cut_off: bool = False


class TypedTools(Struct):
    """The body of `POST /playground/tools`: what the user has typed as the list of tools."""

    text: str


def api_routes(services: Services) -> list[Route]:
    return [
        Route("GET", "/playground/models", partial(_models, services), "user"),
        Route("POST", "/playground/chat", partial(_chat, services), "user", PlaygroundChatRequest),
        Route("POST", "/playground/diagnose", partial(_diagnose, services), "user", DiagnosisRequest),
        Route("POST", "/playground/tools", partial(_tools, services), "user", TypedTools),
    ]


async def _models(services: Services, _request: HttpRequest) -> JsonObject:
    starting = services.models.starting  # read first, so that the page asks again if a load ends meanwhile
    chat_models = [model for model in await services.models.describe_all() if "generate" in model.capabilities]
    return {"starting": starting, "models": list(map(_findings, chat_models))}


async def _chat(services: Services, request: HttpRequest) -> EventStream:
    turn: PlaygroundChatRequest = request.body
    generation = await services.generate(turn.generation_request())
    return EventStream(_frames(services, generation, await _shown(services, generation.prompt, generation.model)))


async def _diagnose(services: Services, request: HttpRequest) -> JsonObject:
    asked: DiagnosisRequest = request.body
    diagnosis = await services.diagnose(asked.output, asked.generation_request(), cut_off=asked.cut_off)
    return structs.asdict(diagnosis) | {"events": list(map(_tagged, diagnosis.events))}


async def _tools(services: Services, request: HttpRequest) -> ToolList:
    typed: TypedTools = request.body
    return await read_tool_list(typed.text, services)


async def _frames(services: Services, generation: Generation, prompt: JsonObject) -> AsyncGenerator[bytes, None]:
    """Yield the prompt, and then each event. A new try, which follows an invalid call, has its own prompt."""
    yield sse({"type": "Prompt", "model": generation.model} | prompt)
    async for events in generation:
        frames = list(map(_tagged, events))
        for event, frame in zip(events, frames, strict=True):
            if isinstance(event, NewTry) and event.prompt:
                frame["prompt"] = await _shown(services, event.prompt, generation.model)
        yield b"".join(map(sse, frames))


async def _shown(services: Services, prompt: Prompt, model: str) -> JsonObject:
    tokens = None if prompt.token_ids is None else len(prompt.token_ids)
    return {"text": prompt.text, "tokens": tokens, "marks": await services.mark_prompt(prompt, model)}


def _tagged(event: Event) -> JsonObject:
    return {"type": type(event).__name__, **structs.asdict(event)}


def _findings(model: ModelInfo) -> JsonObject:
    shown = ("name", "backend", "device", "context_length", "tool_format", "reasoning", "evidence", "template_name")
    return {key: getattr(model, key) for key in shown} | {
        "has_template": model.template is not None,
        "loaded": model.loaded,
        "reasons": "reasoning" in model.capabilities,
        "has_vision": "vision" in model.capabilities,
    }

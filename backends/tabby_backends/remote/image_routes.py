"""Sends a prompt with images to each kind of engine. None takes them at /v1/completions, so each has its own route."""

import asyncio
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from msgspec import Struct

from tabby_backends.remote.client import Client
from tabby_backends.remote.failures import RemoteError
from tabby_backends.remote.image_files import ImageFile, read_image_file
from tabby_backends.remote.prompt_text import PromptWriter, between_images
from tabby_backends.remote.stream_events import (
    EventDecoder,
    SglangEventDecoder,
    decode_event,
    decode_llama_server_event,
)
from tabby_core.api import ApiError, Attachment, Job, JsonObject, ModelFacts

# The fields of /v1/completions that do not go into another route's `sampling_params`.
_NOT_SAMPLING = frozenset(
    {"model", "prompt", "stream", "stream_options", "add_special_tokens", "response_format", "cache_salt"}
)
_NO_PLACEHOLDER = "its chat template prints nothing for an image"


class Call(NamedTuple):
    """A streamed request, and the decoder of its events."""

    path: str
    body: JsonObject
    decode: EventDecoder = decode_event


class Vision(Struct, frozen=True):
    """What an engine can do with images."""

    why_not: str = ""  # empty if it reads them
    route: "type[ImageRoute] | None" = None  # a llama-server that reads only audio needs it too, for text


@dataclass
class ImageRoute(ABC):
    """One engine's route for images."""

    serves_every_job: ClassVar[bool] = False

    client: Client
    facts: ModelFacts
    writer: PromptWriter

    @classmethod
    @abstractmethod
    async def examine(cls, client: Client, facts: ModelFacts) -> Vision:
        """Ask the engine whether it reads images."""

    @abstractmethod
    async def call(self, job: Job, body: JsonObject) -> Call:
        """Return the request that does what `body` would do at /v1/completions, with the job's images."""

    async def count(self, attachment: Attachment, model: str) -> int:
        """Return how many tokens an image takes, or 1 if the engine tells that only with its reply."""
        return 1

    async def _text(self, job: Job, marker: str) -> str:
        return await asyncio.to_thread(self.writer.text, job, marker)


class _Props(Struct):
    modalities: dict[str, bool] = {}
    media_marker: str = "<__media__>"  # newer builds choose a random one at each start


class _Count(Struct):
    input_tokens: int


class LlamaServerImages(ImageRoute):
    """llama-server's /completion."""

    serves_every_job = True  # with a projector, its /v1/completions refuses token ids

    @classmethod
    async def examine(cls, client: Client, facts: ModelFacts) -> Vision:
        props = await client.fetch(f"{client.root}/props", _Props) or _Props()
        why_not = "" if props.modalities.get("vision") else "its llama-server was started without --mmproj"
        return Vision(why_not, cls if any(props.modalities.values()) else None)

    async def call(self, job: Job, body: JsonObject) -> Call:
        if job.media:  # a job without images comes here too, and keeps its prompt as it is
            props = await self.client.fetch(f"{self.client.root}/props", _Props) or _Props()
            text = await self._text(job, props.media_marker)
            # llama-server adds a BOS token to such a prompt if it adds one to an empty text, so ours would be a second.
            if await self.client.tokenize({"content": "", "add_special": True}):
                text = text.removeprefix(self.facts.named_tokens.get("bos_token", ""))
            images = [file.data for file in await _files(job)]
            body = body | {"prompt": {"prompt_string": text, "multimodal_data": images}}
        route_fields = {"n_predict": body["max_tokens"], "n_probs": body.get("logprobs", 0)}
        return Call(f"{self.client.root}/completion", body | route_fields, decode_llama_server_event)

    async def count(self, attachment: Attachment, model: str) -> int:
        """Return the tokens that the image adds to a short message, or 1 if the engine cannot tell."""
        file = await read_image_file(attachment)
        image = {"type": "image_url", "image_url": {"url": file.url}}
        words = {"type": "text", "text": "a"}
        counts = []
        for content in ([words, image], [words]):
            body = {"model": model, "messages": [{"role": "user", "content": content}]}
            try:
                answer = await self.client.fetch(f"{self.client.api}/chat/completions/input_tokens", _Count, body)
            except ApiError:  # The engine's own chat template may fail, and the request itself does not need it.
                return 1
            counts.append(answer.input_tokens if answer else 0)  # An older build lacks the route.
        with_image, without_image = counts
        return max(1, with_image - without_image)


class VllmImages(ImageRoute):
    """vLLM's /inference/v1/generate, which takes token ids and expands the model's placeholder for each image."""

    _PATH = "/inference/v1/generate"

    @classmethod
    async def examine(cls, client: Client, facts: ModelFacts) -> Vision:
        if not facts.image_placeholder:
            return Vision(_NO_PLACEHOLDER)
        async with client.request(client.root + cls._PATH) as response:
            if response.status == 405:  # the route is there, and wants a POST
                return Vision(route=cls)
        return Vision("vLLM takes images with a raw prompt only if it is started with --enable-scale-out")

    async def call(self, job: Job, body: JsonObject) -> Call:
        sampling = {key: value for key, value in body.items() if key not in _NOT_SAMPLING}
        if "response_format" in body:
            sampling["structured_outputs"] = {"json": _schema(body)}
        route_fields = {
            "token_ids": await self._ids(job, body),
            "content_parts": [{"type": "image_url", "url": file.url} for file in await _files(job)],
            "sampling_params": sampling,
            "output_mode": "text",
        }
        kept = {key: body[key] for key in ("model", "stream", "stream_options", "cache_salt") if key in body}
        return Call(self.client.root + self._PATH, kept | route_fields)

    async def _ids(self, job: Job, body: JsonObject) -> list[int]:
        """Return the prompt's token ids, with the model's placeholder once in each image's place."""
        if isinstance(job.prompt, str):
            text = await self._text(job, self.facts.image_placeholder)
            fields = {"model": body["model"], "prompt": text, "add_special_tokens": body["add_special_tokens"]}
            if ids := await self.client.tokenize(fields):
                return ids
            raise RemoteError("The remote engine has no /tokenize, so images need the model's tokenizer.json.")
        placeholder = await asyncio.to_thread(self.writer.encode, self.facts.image_placeholder)
        prompt, *after_each_image = between_images(job.prompt, job.media)
        for part in after_each_image:
            prompt += placeholder + part
        return prompt


class _ModelInfo(Struct):
    has_image_understanding: bool = False


class _ServerInfo(Struct):
    incremental_streaming_output: bool = False


class SglangImages(ImageRoute):
    """SGLang's /generate. It takes token ids too, but with images it turns them into text and encodes that again."""

    @classmethod
    async def examine(cls, client: Client, facts: ModelFacts) -> Vision:
        if not facts.image_placeholder:
            return Vision(_NO_PLACEHOLDER)
        info = await client.fetch(f"{client.root}/model_info", _ModelInfo) or _ModelInfo()
        return Vision(route=cls) if info.has_image_understanding else Vision("its SGLang says that it reads no images")

    async def call(self, job: Job, body: JsonObject) -> Call:
        info = await self.client.fetch(f"{self.client.root}/server_info", _ServerInfo) or _ServerInfo()
        renamed = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
        left_out = _NOT_SAMPLING | {"logprobs"}
        sampling = {renamed.get(key, key): value for key, value in body.items() if key not in left_out}
        if "response_format" in body:
            sampling["json_schema"] = json.dumps(_schema(body))
        route_fields = {
            "text": await self._text(job, self.facts.image_placeholder),
            "image_data": [file.url for file in await _files(job)],
            "sampling_params": sampling,
            "stream": True,
        }
        if job.cache_scope:  # older releases know only the second name on this route
            route_fields |= {"cache_salt": job.cache_scope, "extra_key": job.cache_scope}
        if job.logprobs is not None:
            route_fields |= {"return_logprob": True, "return_text_in_logprobs": True, "top_logprobs_num": job.logprobs}
        decode = SglangEventDecoder(repeats=not info.incremental_streaming_output)
        return Call(f"{self.client.root}/generate", route_fields, decode)


IMAGE_ROUTES: dict[str, type[ImageRoute]] = {
    "llama-server": LlamaServerImages,
    "vllm": VllmImages,
    "sglang": SglangImages,
}


async def _files(job: Job) -> list[ImageFile]:
    return [await read_image_file(media.attachment) for media in job.media]


def _schema(body: JsonObject) -> object:
    return body["response_format"]["json_schema"]["schema"]

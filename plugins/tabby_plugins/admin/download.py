"""`POST /v1/download`, which copies a repository of the Hugging Face hub into `model_dir` or `lora_dir`."""

import asyncio
import logging
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tabby_core.api import ApiError, HttpRequest, JsonObject, Services

logger = logging.getLogger(__name__)


class DownloadRequest(Struct):
    """The body of `POST /v1/download`. `include` and `exclude` are patterns for the files' names."""

    repo_id: str
    repo_type: Literal["model", "lora", ""] | None = None
    folder_name: str | None = None
    revision: str | None = None
    token: str | None = None
    include: list[str] | None = None
    exclude: list[str] | None = None
    chunk_limit: Annotated[float, Meta(ge=0, le=1024)] | None = None  # the most megabytes to hold in memory
    timeout: Annotated[float, Meta(ge=0)] | None = None  # in seconds, for the whole download


async def download(services: Services, request: HttpRequest) -> JsonObject:
    body: DownloadRequest = request.body
    try:
        async with asyncio.timeout(body.timeout or None):
            target = await services.models.download(
                body.repo_id,
                services.config.lora_dir if body.repo_type == "lora" else services.config.model_dir,
                folder_name=body.folder_name or "",
                revision=body.revision or None,
                token=body.token or None,
                include=[pattern for pattern in body.include or () if pattern],
                exclude=body.exclude or (),
                chunk_bytes=int((body.chunk_limit or 0) * 2**20),
            )
    except TimeoutError:
        message = f"the download of {body.repo_id!r:.100} timed out; the same request continues it"
        raise ApiError(message, code="download_failed") from None
    logger.info("Downloaded %s to %s", body.repo_id, target)
    return {"download_path": str(target)}
